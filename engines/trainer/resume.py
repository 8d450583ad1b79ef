"""Where a run starts: at step 0, at a checkpoint, after its last step, or nowhere because it has finished."""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from engines.backends import size_limit
from engines.backends.base import Backend
from engines.checkpoint import resuming
from engines.checkpoint.resuming import Checkpoint
from engines.checkpoint.state import TrainState
from engines.config import precision
from engines.data.sampler import Position, Sampler
from engines.errors import UsageError
from engines.optim.loss_scale import LossScale
from engines.optim.schedules import Schedule
from engines.storage.manifest import Manifest
from engines.storage.run_folder import STATUS_FILE, RunFolder
from engines.trainer import changes
from engines.trainer import setup as keys
from engines.trainer.changes import Change
from engines.trainer.final_record import FinalRecord, find_damage, restore_records
from engines.trainer.microbatch_size import MicroBatchSizer
from engines.trainer.setup import Setup

logger = logging.getLogger(__name__)

_OF_THE_ORDER = ("global_batch_size", "seed", "shuffle", "dataloader_drop_last")


@dataclass(frozen=True)
class ResumePoint:
    plan: Setup
    order: Sampler
    progress: TrainState
    checkpoint: Checkpoint | None = None
    changes: tuple[str, ...] = ()
    """How the run differs from the one that saved the checkpoint."""
    completion: FinalRecord | None = None
    """Set if only the final model and the results are left to do. The checkpoint then has that model's weights."""
    damaged_files: tuple[str, ...] = ()
    """Of the final model that the run wrote earlier."""

    def make_optimizer(self, model: nn.Module) -> Optimizer:
        optimizer = self.plan.task.make_optimizer(model, self.plan.run_config)
        saved = self.checkpoint.manifest.optimizer if self.checkpoint else None
        # State that cannot be laid out anew goes back into the groups that it was saved in.
        if not saved or saved["portable"] or saved.get("split_groups") or self._optimizer_obstacle(optimizer):
            size_limit.limit_sizes(optimizer, model, self.plan.run_config)
        return optimizer

    def load(self, backend: Backend, schedule: Schedule) -> None:
        """Collective. Give the backend its weights, and its optimizer's state."""
        plan, checkpoint, world, settings = self.plan, self.checkpoint, backend.world, self.plan.run_config.settings
        if checkpoint is None or len(plan.checkpoint_format.names) < len(plan.handle.names):
            backend.load(plan.handle.tensors(world))
        if checkpoint is None:
            plan.remote_side.start_from(None, 0, with_optimizer=False)
            return
        with world.together():
            obstacle = self._optimizer_obstacle(backend.optimizer)
            if not self.progress.is_done:
                schedule(self.progress.step - 1)
                was, now = self.progress.learning_rate, float(backend.optimizer.param_groups[0]["lr"])
                if not math.isclose(was, now, rel_tol=1e-9):
                    changes.accept(settings, checkpoint.path, [changes.of_learning_rate(was, now)])
                if obstacle is not None:
                    changes.accept(settings, checkpoint.path, [Change.of("optim", obstacle)], " with a new optimizer")
            with_optimizer = obstacle is None and self.completion is None
            checkpoint.restore(backend, plan.checkpoint_format, with_optimizer=with_optimizer)
            plan.remote_side.start_from(checkpoint.manifest, self.progress.step, with_optimizer=with_optimizer)
        saved = checkpoint.manifest
        logger.info("Resuming from %s, step %d, saved with %s.", checkpoint.path, saved.step, saved.layout)

    def sizer(self, backend: Backend) -> MicroBatchSizer:
        """Collective. After a change to the run, such as longer examples, the checkpoint's size may no longer fit."""
        plan, checkpoint, optimizer = self.plan, self.checkpoint, type(backend.optimizer).__name__
        saved = checkpoint.manifest.micro_batch if checkpoint and not self.changes else None
        forgotten_updates = 0
        if self._optimizer_obstacle(backend.optimizer):
            forgotten_updates = self.progress.step - self.progress.skipped_steps
        return MicroBatchSizer(
            plan.loader(self.order), plan.run_config, backend.model, optimizer, saved, forgotten_updates
        )

    def branch_point(self, run: RunFolder) -> str | None:
        """The checkpoint, if it is another run's. `auto` goes back to it until this run has one of its own."""
        path = self.checkpoint.path.resolve() if self.checkpoint else None
        return str(path) if path and path.parent != run.path.resolve() else None

    def rewind(self, run: RunFolder) -> None:
        """Collective. Make the output folder as it was at the starting step."""
        progress = self.progress
        source = self.checkpoint.path if self.checkpoint else None
        evaluated = progress.evaluated_step == progress.step
        keeps_model = self.completion is not None and self.completion.model_files is not None
        best = progress.best_step
        with run.on_main():
            if run.world.is_main:
                run.start_from(
                    progress.step,
                    source,
                    evaluated=evaluated,
                    best_step=best,
                    keeps_model=keeps_model,
                    damaged_files=self.damaged_files,
                )
        if self.completion is None and best is not None and not run.world.gather(run.checkpoint(best).is_dir())[0]:
            logger.warning(
                "The best checkpoint so far, of step %d, is gone. The search for the best starts anew.", best
            )
            progress.best_step = progress.best_metric = None

    def _optimizer_obstacle(self, optimizer: Optimizer) -> str | None:
        if self.checkpoint is None:
            return None
        obstacle = self.checkpoint.optimizer_obstacle(type(optimizer).__name__, self.plan.layout)
        saved = self.checkpoint.manifest.optimizer
        if obstacle is None and saved is not None:
            return size_limit.overflow_in(saved, optimizer, self.plan.run_config)
        return obstacle


def find_start(plan: Setup, run: RunFolder) -> ResumePoint | None:
    """Collective. None if `auto` meets a run that has finished, and whose outputs are all in place."""
    settings = plan.run_config.settings
    with run.world.together():
        changes.check_names(settings, plan.identity(plan.order(1)))
        status = run.read_json(STATUS_FILE) if run.world.is_main else None
    status = run.world.gather(status)[0]
    is_auto = settings.resume_from_checkpoint == "auto" and status is not None
    has_finished = is_auto and status.get("is_trained")
    completion = FinalRecord.in_status(status) if is_auto else None
    if has_finished or completion:
        order = _order(plan, status["settings"], status["identity"])
        if changed := changes.between(status["identity"], plan.identity(order)):
            changes.refuse_unless_allowed(settings, run.path, list(changed.values()))
        elif has_finished:
            return _repair(plan, run, order, completion)
        elif completion and (start := _finish(plan, run, order, completion)):
            return start
    checkpoint = _find(plan, run, settings.resume_from_checkpoint)
    if checkpoint is None and settings.resume_from_checkpoint and status is not None:
        checkpoint = _find(plan, run, status.get("branched_from"))
    if checkpoint is not None:
        return _resumed(plan, checkpoint)
    if has_finished:
        raise UsageError(f"{run.path} has finished and kept no checkpoint. Train its model in another --output_dir.")
    order = plan.order(plan.run_config.global_batch_size())
    scale = LossScale(plan.run_config.loss_scaling.initial)
    return ResumePoint(plan, order, TrainState(plan.total_steps(order, 0, Position()), loss_scale=scale))


def _find(plan: Setup, run: RunFolder, wanted: str | None) -> Checkpoint | None:
    def is_last(manifest: Manifest) -> bool:
        if not TrainState.from_record(manifest.progress).is_done:
            return False
        return not changes.between(manifest.identity, plan.identity(_order(plan, manifest.settings, manifest.identity)))

    return resuming.find(run, wanted, plan.remote_side.obstacle, is_last)


def _repair(plan: Setup, run: RunFolder, order: Sampler, completion: FinalRecord | None) -> ResumePoint | None:
    """For a run that has finished. None if no checkpoint is needed to put its outputs right."""
    damage = find_damage(run, completion, plan.handle.format.stem)
    if not damage:
        restore_records(run, completion)
        return None
    fault = next(iter(damage.values()))
    if completion is None:
        checkpoint = _find(plan, run, "auto")
    else:
        step = completion.progress.step_of_final_model(plan.run_config.settings)
        checkpoint = resuming.find_for_step(run, step, plan.remote_side.obstacle)
    if checkpoint is None:
        raise UsageError(
            f"{run.path} has finished, but {fault}, and no checkpoint is left from which to rebuild it. Restore it "
            "from a backup, or train again in another --output_dir."
        )
    logger.warning("%s has finished, but %s. Rebuilding it from %s.", run.path, fault, checkpoint.path.name)
    if completion is None or checkpoint.manifest.step < step:
        return replace(_resumed(plan, checkpoint), damaged_files=tuple(damage))
    return _at_the_end(plan, order, checkpoint, completion, damage)


def _finish(plan: Setup, run: RunFolder, order: Sampler, completion: FinalRecord) -> ResumePoint | None:
    """For a run that ended between its last step and its results. None if it has to resume like any other."""
    step = completion.progress.step_of_final_model(plan.run_config.settings)
    checkpoint = resuming.find_for_step(run, step, plan.remote_side.obstacle)
    if checkpoint is None or checkpoint.manifest.step < step:
        return None
    return _at_the_end(plan, order, checkpoint, completion, find_damage(run, completion, plan.handle.format.stem))


def _at_the_end(
    plan: Setup, order: Sampler, checkpoint: Checkpoint, completion: FinalRecord, damage: Collection[str]
) -> ResumePoint:
    if damage:
        completion.model_files = None
    return ResumePoint(plan, order, completion.progress, checkpoint, completion=completion, damaged_files=tuple(damage))


def _resumed(plan: Setup, checkpoint: Checkpoint) -> ResumePoint:
    manifest, run_config = checkpoint.manifest, plan.run_config
    order = _order(plan, manifest.settings, manifest.identity)
    progress = TrainState.from_record(manifest.progress)
    changed = changes.between(manifest.identity, plan.identity(order))
    # Another batch or order has other examples next, whatever the data.
    is_comparable = not changed.keys() & {keys.DATA, keys.DATA_SIZE, *_OF_THE_ORDER}
    if is_comparable and manifest.upcoming_examples != plan.upcoming_examples(order, progress.position):
        changed[keys.DATA] = Change.of(keys.DATA)
    if changed:
        changes.accept(run_config.settings, checkpoint.path, list(changed.values()))
        if changed.keys() & {keys.DATA, keys.DATA_SIZE, "seed", "shuffle"}:
            logger.warning("The examples' order is no longer the checkpoint's, so the epoch starts again.")
            progress.position = Position(progress.position.epoch)
        if changed.keys() & {keys.VALIDATION_DATA, keys.BEST_RULE}:
            progress.best_step = progress.best_metric = None
        progress.position = order.advanced(progress.position, 0)
        progress.total_steps = plan.total_steps(order, progress.step, progress.position)
        progress.ended_early, progress.evaluations_without_gain = False, 0
        if progress.total_steps < progress.step:
            raise UsageError(
                f"{checkpoint.path} is past the run's end, step {progress.total_steps}. Raise --max_steps."
            )
    if manifest.precision != (now := precision.NAMES[run_config.dtype]):
        logger.warning("%s was trained in %s; the run goes on in %s.", checkpoint.path, manifest.precision, now)
        progress.loss_scale = LossScale(run_config.loss_scaling.initial)
    return ResumePoint(plan, order, progress, checkpoint, tuple(change.description for change in changed.values()))


def _order(plan: Setup, settings: Mapping[str, Any], identity: Mapping[str, Any]) -> Sampler:
    return plan.order(plan.run_config.global_batch_size(settings, identity["global_batch_size"]))
