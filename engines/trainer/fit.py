"""One run from end to end: claim the folder, plan, load, loop, and leave the final model."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from engines.backends.base import Backend
from engines.callbacks import Callback
from engines.checkpoint import resuming, stand_in
from engines.checkpoint.saving import Saver
from engines.checkpoint.state import TrainState
from engines.checkpoint.weights import ModelWriter
from engines.config import precision
from engines.config.run_config import resolve
from engines.distributed import lost_ranks
from engines.distributed.interrupts import Interrupts
from engines.distributed.world import World, sharing_cores
from engines.errors import TrainingStopped
from engines.models.source import ModelSource
from engines.optim.schedules import Schedule
from engines.reporting.display import Display
from engines.reporting.metrics_logger import MetricsLogger
from engines.reporting.profile import Profiler
from engines.reporting.report.page import leave_report
from engines.reporting.trackers import Trackers
from engines.settings import Settings, as_record
from engines.storage import locking
from engines.storage.manifest import DamagedCheckpoint, read_verified
from engines.storage.run_folder import RESULTS_FILE, RunFolder
from engines.system import atomic
from engines.system.seeds import keeping_generators
from engines.trainer import out_of_memory
from engines.trainer.earlier_run import find_earlier_run
from engines.trainer.evaluator import Evaluator
from engines.trainer.final_record import STATUS_KEY, FinalRecord
from engines.trainer.loop import Loop
from engines.trainer.result import Result, training_metrics
from engines.trainer.resume import ResumePoint, find_start
from engines.trainer.setup import Setup
from engines.trainer.task import Task

logger = logging.getLogger(__name__)


def fit(task: Task, settings: Settings, world: World, *, default_json: str | None = None) -> Result:
    interrupts = Interrupts(settings, world, task.placement.remote_side.stop_signal)
    with (
        lost_ranks.explained(),
        sharing_cores(world),
        keeping_generators(world.device),
        precision.matmul_precision(settings, world.device),
    ):
        if isinstance(task.model, ModelSource):
            task = replace(task, model=task.model.relocated(lambda name: stand_in.find(name, settings)))
        train = task.training_set()
        run_config = resolve(settings, world, train.loader_settings, default_json=default_json)
        with (
            out_of_memory.explained(run_config),
            locking.lock_run_folder(run_config.settings, world) as run,
            task.placement.opened(run),
        ):
            plan = Setup(task, train, run_config, find_earlier_run(run, run_config.settings.resume_from_checkpoint))
            start = find_start(plan, run)
            if start is None:
                logger.info("%s has finished; there is nothing to do.", run.path)
                return Result(run.path, run.read_json(RESULTS_FILE) or {}, plan.handle.finished_earlier(run.path))
            return _Session(start, run, interrupts).complete()


class _Session:
    def __init__(self, start: ResumePoint, run: RunFolder, interrupts: Interrupts) -> None:
        self._start, self._run, self._interrupts = start, run, interrupts
        self._plan, self._progress, self._world = start.plan, start.progress, run.world
        self._settings = start.plan.run_config.settings
        self._completion = start.completion
        self._trained: dict[str, Tensor] | None = None

    def complete(self) -> Result:
        plan, task = self._plan, self._plan.task
        try:
            backend = plan.make_backend(task.objective, self._start.make_optimizer)
            with closing(backend):
                figures = self._train(backend)
        finally:
            model: Callable[[], nn.Module] = plan.handle.release(self._trained, self._run.path)
        return Result(self._run.path, figures, model)

    def _train(self, backend: Backend) -> dict[str, Any]:
        plan, task, start, settings = self._plan, self._plan.task, self._start, self._settings
        schedule = task.make_schedule(backend.optimizer, plan.run_config, self._progress.total_steps)
        shard_bytes, name = int(settings.max_shard_megabytes * 1e6), task.placement.name_of_rank(backend.mesh)
        writer = ModelWriter(backend, plan.handle, plan.checkpoint_format, task.tokenizer, shard_bytes)
        saver = Saver(self._run, writer, settings, self._describe_checkpoint, plan.remote_side)
        profiler = Profiler(settings, self._run, backend.timeline, plan.remote_side, name)
        saver.check()
        start.load(backend, schedule)
        inputs = getattr(task.model, "adapter_folder", None), getattr(task.tokenizer, "name_or_path", None)
        self._run.make_room([plan.base_model.get("name_or_path"), *inputs])
        if start.completion is None:
            plan.announce(start.order, self._progress)
        self._sizer = start.sizer(backend)
        # Until now there was nothing to save, and a signal could end a long download at once.
        with self._interrupts.listening():
            with self._keeping_status(), self._metrics_logger() as metrics_logger:
                try:
                    with self._display() as display, closing(profiler):
                        loop = self._make_loop(backend, schedule, saver, metrics_logger, profiler, display)
                        if start.completion is None:
                            loop.run()
                    figures = self._finish(loop)
                except TrainingStopped:
                    self._gather_for_caller(backend)
                    raise
                self._gather_for_caller(backend)
                metrics_logger.finish(figures)
            # The caller may go on to other work, which such a signal was meant to prevent.
            if number := self._interrupts.poll(check_deadline=False).stop_signal:
                message = f"The run was stopped by {signal.Signals(number).name} just as it had finished."
                raise TrainingStopped(message, number, self._run.path, loop.resumable)
        return figures

    def _make_loop(
        self,
        backend: Backend,
        schedule: Schedule,
        saver: Saver,
        metrics_logger: MetricsLogger,
        profiler: Profiler,
        display: list[Callback],
    ) -> Loop:
        plan, checkpoint = self._plan, self._start.checkpoint
        return Loop(
            settings=self._settings,
            progress=self._progress,
            objective=plan.task.objective,
            backend=backend,
            sizer=self._sizer,
            eval_loaders=plan.eval_loaders,
            schedule=schedule,
            loss_scaling=plan.run_config.loss_scaling,
            best_rule=plan.best_rule,
            callbacks=[*display, *plan.task.callbacks],
            run_folder=self._run,
            metrics_logger=metrics_logger,
            saver=saver,
            interrupts=self._interrupts,
            profiler=profiler,
            resumable=checkpoint.path if checkpoint else None,
        )

    def _finish(self, loop: Loop) -> dict[str, Any]:
        """Write the final model and the results. What an earlier start has made of them is kept."""
        progress = self._progress
        if self._completion is None:
            if progress.step < progress.total_steps:
                logger.info("Finishing early, at step %d of %d.", progress.step, progress.total_steps)
            if progress.step_of_final_model(self._settings) != progress.step:
                # The last step's weights can no longer be saved, and the run can be finished without them.
                loop.resumable = self._load_best(loop.backend) or loop.resumable
            self._completion = FinalRecord(progress)
        completion = self._completion
        loop.heed_signals()
        if completion.model_files is None:
            completion.model_files = loop.saver.final_model()
        if completion.results is None:
            completion.results = self._results(loop)
        with self._run.on_main(RESULTS_FILE):
            if self._world.is_main:
                atomic.write_json(self._run.path / RESULTS_FILE, completion.results)
        return completion.results

    def _results(self, loop: Loop) -> dict[str, Any]:
        progress, plan = self._progress, self._plan
        evaluator = Evaluator(loop.backend, plan.task.objective)
        scores = progress.evaluation
        if progress.step_of_final_model(self._settings) != progress.step:
            scores = evaluator.run(plan.eval_loaders, loop.heed_signals)
        scores = scores | evaluator.run(plan.test_loaders, loop.heed_signals)
        figures = training_metrics(progress, self._start.order, loop.backend) | scores
        if progress.best_step is not None:
            figures |= {"best_step": progress.best_step, "best_metric": progress.best_metric}
        return figures

    def _load_best(self, backend: Backend) -> Path | None:
        """Gives the checkpoint, unless it is damaged."""
        progress, remote_side = self._progress, self._plan.remote_side
        assert progress.best_step is not None
        best = self._run.checkpoint(progress.best_step)
        try:
            manifest = read_verified(best, self._world)
            if obstacle := remote_side.obstacle(manifest):
                raise DamagedCheckpoint(obstacle)
        except DamagedCheckpoint as error:
            logger.warning("The best checkpoint is damaged (%s), so the final model is the last one.", error)
            progress.best_step = progress.best_metric = None
            return None
        with self._world.together():
            backend.load(self._plan.checkpoint_format.read(best))
            remote_side.load_weights(manifest)
        logger.info("The final model is the best one, from step %d.", progress.best_step)
        return best

    def _gather_for_caller(self, backend: Backend) -> None:
        if self._plan.handle.wants_weights_back:
            backend.agree_on_buffers()
            # A frozen parameter keeps the caller's own values, unless a checkpoint gave it others.
            frozen = {name for name, p in backend.parameters.items() if not p.requires_grad}
            restored = self._plan.handle.format.names if self._start.checkpoint else ()
            names = [name for name in backend.shapes if name not in frozen.difference(restored)]
            gatherer = backend.gatherer(names)
            self._trained = {name: gatherer.to_all(name) for name in names}

    def _describe_checkpoint(self, progress: TrainState) -> dict[str, Any]:
        plan, order = self._plan, self._start.order
        upcoming = plan.upcoming_examples(order, progress.position)
        return {**self._describe_run(), "upcoming_examples": upcoming, "micro_batch": self._sizer.as_record()}

    def _describe_run(self) -> dict[str, Any]:
        return {
            "layout": self._plan.layout,
            "precision": precision.NAMES[self._plan.run_config.dtype],
            "base_model": self._plan.base_model,
            "settings": as_record(self._settings),
            "identity": self._plan.identity(self._start.order),
        }

    @contextmanager
    def _keeping_status(self) -> Iterator[None]:
        """However the run ends, its folder says so, and has a report."""
        fixed = {"branched_from": self._start.branch_point(self._run), **self._plan.task.placement.status()}
        fixed |= {"command": self._settings.command, "directory": str(Path.cwd())}

        def details() -> dict[str, Any]:
            completion = {STATUS_KEY: self._completion.as_record()} if self._completion else {}
            return {"step": self._progress.step} | fixed | self._describe_run() | completion

        try:
            with self._run.keeping_status(details), lost_ranks.explained(self._resume_point):
                yield
        finally:
            leave_report(self._run)

    def _resume_point(self) -> tuple[Path, Path | None]:
        run, start = self._run, self._start.checkpoint
        return run.path, resuming.newest_with_optimizer(run) or (start.path if start else None)

    @contextmanager
    def _metrics_logger(self) -> Iterator[MetricsLogger]:
        """The run's history, cut back to where it starts."""
        plan, step = self._plan, self._progress.step
        self._start.rewind(self._run)
        with Trackers(self._run, self._settings, plan.identity(self._start.order)) as trackers:
            metrics_logger = MetricsLogger(self._run, trackers)
            if step:
                metrics_logger.event("resume", step, layout=plan.layout, changes="; ".join(self._start.changes))
            yield metrics_logger

    @contextmanager
    def _display(self) -> Iterator[list[Callback]]:
        with ExitStack() as stack:
            shown = self._progress.step, self._progress.total_steps, self._settings.logging_steps
            yield [stack.enter_context(closing(Display(*shown)))] if self._world.is_main else []
