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
from engines.trainer.changes import Change
from engines.trainer.final_record import FinalRecord, find_damage, restore_records
from engines.trainer.microbatch_size import MicroBatchSizer
from engines.trainer.setup import Setup

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResumePoint:
    setup: Setup
    sampler: Sampler
    state: TrainState
    checkpoint: Checkpoint | None = None
    changes: tuple[str, ...] = ()
    """How the run differs from the one that saved the checkpoint."""
    final_record: FinalRecord | None = None
    """Set if only the final model and the results are left to do. The checkpoint then has that model's weights."""
    damaged_files: tuple[str, ...] = ()
    """The damaged files of the final model that the run wrote earlier."""

    def make_optimizer(self, model: nn.Module) -> Optimizer:
        optimizer = self.setup.task.make_optimizer(model, self.setup.run_config)
        saved = self.checkpoint.manifest.optimizer if self.checkpoint else None
        # State that cannot be resharded goes back into the groups that it was saved in.
        if not saved or saved["portable"] or saved.get("split_groups") or self._optimizer_mismatch(optimizer):
            size_limit.limit_sizes(optimizer, model, self.setup.run_config)
        return optimizer

    def load(self, backend: Backend, schedule: Schedule, *, has_initial_weights: bool) -> None:
        """Collective. Load the backend's weights and its optimizer state."""
        setup, checkpoint, world, settings = self.setup, self.checkpoint, backend.world, self.setup.run_config.settings
        needs_initial_weights = checkpoint is None or len(backend.checkpoint_format.names) < len(setup.handle.names)
        if needs_initial_weights and not has_initial_weights:
            backend.load(setup.handle.tensors(world))
        if checkpoint is None:
            setup.restorer.start_from(None, backend, 0, with_optimizer=False)
            return
        with world.together():
            reason = self._optimizer_mismatch(backend.optimizer)
            if not self.state.is_done:
                schedule(self.state.step - 1)
                was, now = self.state.learning_rate, float(backend.optimizer.param_groups[0]["lr"])
                if not math.isclose(was, now, rel_tol=1e-9):
                    changes.accept(settings, checkpoint.path, [changes.of_learning_rate(was, now)])
                if reason is not None:
                    changes.accept(settings, checkpoint.path, [Change.of("optim", reason)], " with a new optimizer")
            with_optimizer = reason is None and self.final_record is None
            setup.restorer.start_from(checkpoint, backend, self.state.step, with_optimizer=with_optimizer)
        saved = checkpoint.manifest
        logger.info("Resuming from %s, step %d, saved with %s.", checkpoint.path, saved.step, saved.layout)

    def sizer(self, backend: Backend) -> MicroBatchSizer:
        """Collective. After a change to the run, such as longer examples, the checkpoint's size may no longer fit."""
        setup, checkpoint, optimizer = self.setup, self.checkpoint, type(backend.optimizer).__name__
        saved = checkpoint.manifest.micro_batch if checkpoint and not self.changes else None
        forgotten_updates = 0
        if self._optimizer_mismatch(backend.optimizer):
            forgotten_updates = self.state.step - self.state.skipped_steps
        return MicroBatchSizer(
            setup.loader(self.sampler),
            setup.run_config,
            setup.layout,
            backend.model,
            optimizer,
            saved,
            forgotten_updates,
        )

    def branch_point(self, run: RunFolder) -> str | None:
        """The checkpoint, if it is another run's. `auto` goes back to it until this run has one of its own."""
        path = self.checkpoint.path.resolve() if self.checkpoint else None
        return str(path) if path and path.parent != run.path.resolve() else None

    def rewind(self, run: RunFolder) -> None:
        """Collective. Put the output folder back as it was at the starting step."""
        state = self.state
        source = self.checkpoint.path if self.checkpoint else None
        evaluated = state.evaluated_step == state.step
        keeps_model = self.final_record is not None and self.final_record.model_files is not None
        best = state.best_step
        with run.on_main():
            if run.world.is_main:
                run.start_from(
                    state.step,
                    source,
                    evaluated=evaluated,
                    best_step=best,
                    keeps_model=keeps_model,
                    damaged_files=self.damaged_files,
                )
        if self.final_record is None and best is not None and not run.world.gather(run.checkpoint(best).is_dir())[0]:
            logger.warning(
                "The best checkpoint so far, of step %d, is gone. The search for the best starts anew.", best
            )
            state.best_step = state.best_metric = None

    def _optimizer_mismatch(self, optimizer: Optimizer) -> str | None:
        if self.checkpoint is None:
            return None
        reason = self.checkpoint.optimizer_mismatch(type(optimizer).__name__, self.setup.layout)
        saved = self.checkpoint.manifest.optimizer
        if reason is None and saved is not None:
            return size_limit.overflow_in(saved, optimizer, self.setup.run_config)
        return reason


def find_resume_point(setup: Setup, run: RunFolder) -> ResumePoint | None:
    """Collective. None if `auto` meets a run that has finished, and whose outputs are all in place."""
    settings = setup.run_config.settings
    with run.world.together():
        changes.check_names(settings, setup.identity(setup.sampler(1)))
        status = run.read_json(STATUS_FILE) if run.world.is_main else None
    status = run.world.gather(status)[0]
    is_auto = settings.resume_from_checkpoint == "auto" and status is not None
    has_finished = is_auto and status.get("is_trained")
    final_record = FinalRecord.in_status(status) if is_auto else None
    sampler = _recorded_sampler(setup, run, status) if has_finished or final_record else None
    if sampler is not None:
        if changed := setup.changes_since(status["identity"], sampler):
            changes.refuse_unless_allowed(settings, run.path, list(changed.values()))
        elif has_finished:
            return _repair(setup, run, sampler, final_record)
        elif final_record and (resume_point := _finish(setup, run, sampler, final_record)):
            return resume_point
    checkpoint = _find(setup, settings.resume_from_checkpoint)
    if checkpoint is None and settings.resume_from_checkpoint and status is not None:
        checkpoint = _find(setup, status.get("branched_from"))
    if checkpoint is not None:
        return _resumed(setup, checkpoint)
    if has_finished:
        raise UsageError(f"{run.path} has finished and kept no checkpoint. Train its model in another --output_dir.")
    sampler = setup.sampler(setup.run_config.global_batch_size())
    scale = LossScale(setup.run_config.loss_scaling.initial)
    state = TrainState(setup.total_steps(sampler, 0, Position()), loss_scale=scale)
    setup.data.start(state)
    return ResumePoint(setup, sampler, state)


def _recorded_sampler(setup: Setup, run: RunFolder, status: Mapping[str, Any]) -> Sampler | None:
    """None if run.json lacks a key. That of an earlier release has no checksum, so such damage shows only here."""
    try:
        return _sampler_for(setup, status["settings"], status["identity"])
    except KeyError as error:
        logger.warning("%s is damaged: it has no %s.", run.path / STATUS_FILE, error)
        return None


def _find(setup: Setup, wanted: str | None) -> Checkpoint | None:
    def is_last(manifest: Manifest) -> bool:
        if not TrainState.from_record(manifest.progress).is_done:
            return False
        return not setup.changes_since(manifest.identity, _sampler_for(setup, manifest.settings, manifest.identity))

    return setup.restorer.find(wanted, is_last)


def _repair(setup: Setup, run: RunFolder, sampler: Sampler, final_record: FinalRecord | None) -> ResumePoint | None:
    """For a run that has finished. None if its outputs are intact, or can be repaired without a checkpoint."""
    damage = find_damage(run, final_record, setup.handle.format.stem)
    if not damage:
        restore_records(run, final_record)
        return None
    error = next(iter(damage.values()))
    if final_record is None:
        checkpoint = _find(setup, "auto")
    else:
        step = final_record.state.step_of_final_model(setup.run_config.settings)
        checkpoint = setup.restorer.find_for_step(step)
    if checkpoint is None:
        raise UsageError(
            f"{run.path} has finished, but {error}, and no checkpoint is left from which to rebuild it. Restore it "
            "from a backup, or train again in another --output_dir."
        )
    logger.warning("%s has finished, but %s. Rebuilding it from %s.", run.path, error, checkpoint.path.name)
    if final_record is None or checkpoint.manifest.step < step:
        return replace(_resumed(setup, checkpoint), damaged_files=tuple(damage))
    return _at_the_end(setup, sampler, checkpoint, final_record, damage)


def _finish(setup: Setup, run: RunFolder, sampler: Sampler, final_record: FinalRecord) -> ResumePoint | None:
    """For a run that ended between its last step and its results. None if it has to resume like any other."""
    step = final_record.state.step_of_final_model(setup.run_config.settings)
    checkpoint = setup.restorer.find_for_step(step)
    if checkpoint is None or checkpoint.manifest.step < step:
        return None
    return _at_the_end(
        setup, sampler, checkpoint, final_record, find_damage(run, final_record, setup.handle.format.stem)
    )


def _at_the_end(
    setup: Setup, sampler: Sampler, checkpoint: Checkpoint, final_record: FinalRecord, damage: Collection[str]
) -> ResumePoint:
    if damage:
        final_record.model_files = None
    return ResumePoint(
        setup, sampler, final_record.state, checkpoint, final_record=final_record, damaged_files=tuple(damage)
    )


def _resumed(setup: Setup, checkpoint: Checkpoint) -> ResumePoint:
    manifest, run_config = checkpoint.manifest, setup.run_config
    sampler = _sampler_for(setup, manifest.settings, manifest.identity)
    state = TrainState.from_record(manifest.progress)
    changed = setup.changes_since(manifest.identity, sampler)
    if change := setup.data.check_resume(checkpoint, state, sampler, changed):
        changed[changes.DATA] = change
    if changed:
        changes.accept(run_config.settings, checkpoint.path, list(changed.values()))
    setup.data.resume(state, changed)
    if changed:
        if changed.keys() & {changes.VALIDATION_DATA, changes.BEST_RULE}:
            state.best_step = state.best_metric = None
        state.position = sampler.advanced(state.position, 0)
        state.total_steps = setup.total_steps(sampler, state.step, state.position)
        state.ended_early, state.evaluations_without_gain = False, 0
        if state.total_steps < state.step:
            raise UsageError(f"{checkpoint.path} is past the run's end, step {state.total_steps}. Raise --max_steps.")
    if manifest.precision != (now := precision.NAMES[run_config.dtype]):
        logger.warning("%s was trained in %s; the run continues in %s.", checkpoint.path, manifest.precision, now)
        state.loss_scale = LossScale(run_config.loss_scaling.initial)
    return ResumePoint(setup, sampler, state, checkpoint, tuple(change.description for change in changed.values()))


def _sampler_for(setup: Setup, settings: Mapping[str, Any], identity: Mapping[str, Any]) -> Sampler:
    return setup.sampler(setup.run_config.global_batch_size(settings, identity["global_batch_size"]))
