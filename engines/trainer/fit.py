"""One run from start to end: lock the output folder, set up, load, train, and write the final model."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from engines.backends.base import Backend
from engines.backends.optimizer_layout import bind_optimizer
from engines.backends.selection import strategy_for
from engines.backends.strategy import Strategy
from engines.callbacks import Callback
from engines.checkpoint import disk_space, resuming, stand_in
from engines.checkpoint.background import BackgroundSaver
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
from engines.models.tokenizer_files import TokenizerFiles
from engines.optim.schedules import Schedule
from engines.reporting.display import Display
from engines.reporting.metrics_logger import MetricsLogger
from engines.reporting.profile import Profiler
from engines.reporting.report.page import leave_report
from engines.reporting.sources import SOURCES_KEY
from engines.reporting.trackers import Trackers
from engines.settings import Settings, as_record, in_steps, job_flags
from engines.storage import locking
from engines.storage.manifest import DamagedCheckpoint
from engines.storage.run_folder import RESULTS_FILE, RunFolder
from engines.system import atomic
from engines.system.seeds import keeping_generators
from engines.trainer import out_of_memory
from engines.trainer.evaluator import Evaluator
from engines.trainer.final_record import STATUS_KEY, FinalRecord
from engines.trainer.loop import Loop
from engines.trainer.reference import ReferencePass
from engines.trainer.result import Result, training_metrics
from engines.trainer.resume import ResumePoint, find_resume_point
from engines.trainer.setup import Setup
from engines.trainer.task import Task
from engines.trainer.unset_flags import warn_of_unset_flags

logger = logging.getLogger(__name__)


def fit(
    task: Task, settings: Settings, world: World, *, strategy: Strategy | None = None, default_json: str | None = None
) -> Result:
    """Collective. Train to the end, from step 0 or from a checkpoint.

    `strategy` defaults to the one that the settings ask for. `default_json` names the DeepSpeed config to use if
    neither the settings nor the launcher give one.
    """
    strategy = strategy or strategy_for(settings)
    interrupts = Interrupts(settings, world, strategy.remote_side.stop_signal)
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
            strategy.remote_side.opened(run),
        ):
            setup = Setup(task, strategy, train, run_config, run)
            resume_point = find_resume_point(setup, run)
            if resume_point is None:
                logger.info("%s has finished; there is nothing to do.", run.path)
                return Result(run.path, run.read_json(RESULTS_FILE) or {}, setup.handle.finished_earlier(run.path))
            return _Run(resume_point, run, interrupts).complete()


class _Run:
    """Trains from a resume point, and writes all that the run leaves in its folder."""

    def __init__(self, resume_point: ResumePoint, run: RunFolder, interrupts: Interrupts) -> None:
        self._resume_point, self._run, self._interrupts = resume_point, run, interrupts
        self._setup, self._state, self._world = resume_point.setup, resume_point.state, run.world
        self._settings = in_steps(resume_point.setup.run_config.settings, self._state.total_steps)
        self._final_record = resume_point.final_record
        self._trained: dict[str, Tensor] | None = None
        self._reference = ReferencePass(resume_point, run, interrupts, self._stoppable_before_training)

    def complete(self) -> Result:
        setup, task = self._setup, self._setup.task
        try:
            with setup.data.reading(
                self._state, self._resume_point.sampler, setup.collator, self._interrupts.has_signal
            ):
                self._reference.run_other_model()
                backend = setup.make_backend(task.objective, self._resume_point.make_optimizer)
                with closing(backend):
                    metrics = self._train(backend)
        finally:
            model: Callable[[], nn.Module] = setup.handle.release(self._trained, self._run.path)
        return Result(self._run.path, metrics, model)

    def _train(self, backend: Backend) -> dict[str, Any]:
        setup, task, resume_point, settings = self._setup, self._setup.task, self._resume_point, self._settings
        bind_optimizer(backend)
        schedule = task.make_schedule(backend.optimizer, setup.run_config, self._state.total_steps)
        shard_bytes = int(settings.max_shard_megabytes * 1e6)
        tokenizer = None if task.tokenizer is None else TokenizerFiles(task.tokenizer)
        writer = ModelWriter(backend, setup.handle, backend.checkpoint_format, tokenizer, shard_bytes)
        remote_side = setup.strategy.remote_side
        extra_files = [self._reference.files, lambda: setup.data.files(self._state)]
        saver = Saver(self._run, writer, settings, self._describe_checkpoint, remote_side, extra_files)
        profiler = Profiler(settings, self._run, backend.timeline, remote_side, backend.rank_name)
        saver.check(disk_space.saves_to_come(settings, self._state, resume_point.sampler.steps_per_epoch))
        self._background_saver = BackgroundSaver(saver)
        if settings.save_in_background and not self._state.is_done:
            self._background_saver.enable()
        resume_point.load(backend, schedule, has_initial_weights=self._reference.run_initial_model(backend))
        self._make_room()
        if resume_point.final_record is None:
            setup.announce(resume_point.sampler, self._state)
        if not self._state.step:
            warn_of_unset_flags(setup, resume_point.sampler, self._state.total_steps, backend.parameter_count)
        self._sizer = resume_point.sizer(backend)
        # Until now there was nothing to save, and a signal could end a long download at once.
        with self._interrupts.listening():
            with self._keeping_status(), self._metrics_logger() as metrics_logger:
                try:
                    with self._display() as display, closing(profiler):
                        loop = self._make_loop(backend, schedule, saver, metrics_logger, profiler, display)
                        if resume_point.final_record is None:
                            loop.run()
                    metrics = self._finish(loop)
                except TrainingStopped:
                    self._gather_for_caller(backend)
                    raise
                self._gather_for_caller(backend)
                metrics_logger.finish(metrics)
            # The caller may go on to other work, which such a signal was meant to prevent.
            if number := self._interrupts.poll(check_deadline=False).stop_signal:
                message = f"The run was stopped by {signal.Signals(number).name} just as it had finished."
                raise TrainingStopped(message, number, self._run.path, loop.resumable)
        return metrics

    def _make_room(self) -> None:
        task = self._setup.task
        inputs = getattr(task.model, "adapter_folder", None), getattr(task.tokenizer, "name_or_path", None)
        self._run.make_room([self._setup.base_model.get("name_or_path"), *inputs])

    @contextmanager
    def _stoppable_before_training(self) -> Iterator[None]:
        """Listen for signals. A run that stops in the block records where it started, so that `auto` starts there."""
        with self._interrupts.listening():
            try:
                yield
            except TrainingStopped:
                self._make_room()
                with self._keeping_status():
                    self._resume_point.rewind(self._run)
                    raise

    def _make_loop(
        self,
        backend: Backend,
        schedule: Schedule,
        saver: Saver,
        metrics_logger: MetricsLogger,
        profiler: Profiler,
        display: list[Callback],
    ) -> Loop:
        setup, checkpoint = self._setup, self._resume_point.checkpoint
        return Loop(
            settings=self._settings,
            state=self._state,
            objective=setup.task.objective,
            backend=backend,
            data=setup.data,
            sizer=self._sizer,
            eval_loaders=setup.eval_loaders,
            schedule=schedule,
            loss_scaling=setup.run_config.loss_scaling,
            best_rule=setup.best_rule,
            callbacks=[*display, *setup.task.callbacks],
            run_folder=self._run,
            metrics_logger=metrics_logger,
            saver=saver,
            background_saver=self._background_saver,
            interrupts=self._interrupts,
            profiler=profiler,
            resumable=checkpoint.path if checkpoint else None,
        )

    def _finish(self, loop: Loop) -> dict[str, Any]:
        """Write the final model and the results, unless an earlier process of this run has done so."""
        state = self._state
        if self._final_record is None:
            if state.step < state.total_steps:
                logger.info("Finishing early, at step %d of %d.", state.step, state.total_steps)
            if state.step_of_final_model(self._settings) != state.step:
                # The last step's weights can no longer be saved, and the run can be finished without them.
                loop.resumable = self._load_best(loop.backend) or loop.resumable
            self._final_record = FinalRecord(state)
        final_record = self._final_record
        loop.stop_if_signalled()
        if final_record.model_files is None:
            final_record.model_files = loop.saver.final_model()
        if final_record.results is None:
            final_record.results = self._results(loop)
        with self._run.on_main(RESULTS_FILE):
            if self._world.is_main:
                atomic.write_json(self._run.path / RESULTS_FILE, final_record.results)
        return final_record.results

    def _results(self, loop: Loop) -> dict[str, Any]:
        state, setup = self._state, self._setup
        evaluator = Evaluator(loop.backend, setup.task.objective)
        evaluation = state.evaluation
        if state.step_of_final_model(self._settings) != state.step:
            evaluation = evaluator.run(setup.eval_loaders, loop.stop_if_signalled)
        evaluation = evaluation | evaluator.run(setup.test_loaders, loop.stop_if_signalled)
        metrics = training_metrics(state, self._resume_point.sampler, loop.backend) | self._sources() | evaluation
        if state.best_step is not None:
            metrics |= {"best_step": state.best_step, "best_metric": state.best_metric}
        return metrics

    def _load_best(self, backend: Backend) -> Path | None:
        """Load the best checkpoint's weights. Returns its path, or None if it is damaged."""
        state = self._state
        assert state.best_step is not None
        try:
            best = self._setup.restorer.load_weights(backend, state.best_step)
        except DamagedCheckpoint as error:
            logger.warning("The best checkpoint is damaged (%s), so the final model is the last one.", error)
            state.best_step = state.best_metric = None
            return None
        logger.info("The final model is the best one, from step %d.", state.best_step)
        return best

    def _gather_for_caller(self, backend: Backend) -> None:
        if self._setup.handle.wants_weights_back:
            backend.sync_buffers()
            # A frozen parameter keeps the caller's own values, unless a checkpoint gave it others.
            frozen = {name for name, p in backend.parameters.items() if not p.requires_grad}
            restored = self._setup.handle.format.names if self._resume_point.checkpoint else ()
            names = [name for name in backend.shapes if name not in frozen.difference(restored)]
            gatherer = backend.gatherer(names)
            self._trained = {name: gatherer.to_all(name) for name in names}

    def _describe_checkpoint(self, state: TrainState) -> dict[str, Any]:
        setup, sampler = self._setup, self._resume_point.sampler
        upcoming = setup.data.upcoming_examples(sampler, state.position)
        return {**self._describe_run(), "upcoming_examples": upcoming, "micro_batch": self._sizer.as_record()}

    def _sources(self) -> dict[str, Any]:
        trained = self._setup.data.trained_sources(self._state)
        return {SOURCES_KEY: trained} if trained else {}

    def _describe_run(self) -> dict[str, Any]:
        return {
            "layout": self._setup.layout,
            "precision": precision.NAMES[self._setup.run_config.dtype],
            "base_model": self._setup.base_model,
            "settings": as_record(self._setup.run_config.settings),
            "identity": self._setup.identity(self._resume_point.sampler),
        }

    @contextmanager
    def _keeping_status(self) -> Iterator[None]:
        """However the run ends, write its status and its report."""
        fixed = {
            "branched_from": self._resume_point.branch_point(self._run),
            **self._setup.strategy.remote_side.status(),
        }
        fixed |= {"command": self._settings.command, "directory": str(Path.cwd())} | job_flags(self._settings)

        def details() -> dict[str, Any]:
            final_record = {STATUS_KEY: self._final_record.as_record()} if self._final_record else {}
            return {"step": self._state.step} | fixed | self._describe_run() | self._sources() | final_record

        try:
            with self._run.keeping_status(details), lost_ranks.explained(self._where_to_resume):
                yield
        finally:
            leave_report(self._run)

    def _where_to_resume(self) -> tuple[Path, Path | None]:
        run, checkpoint = self._run, self._resume_point.checkpoint
        return run.path, resuming.newest_with_optimizer(run) or (checkpoint.path if checkpoint else None)

    @contextmanager
    def _metrics_logger(self) -> Iterator[MetricsLogger]:
        """Opens the run's history, truncated to the step at which this process starts."""
        setup, step = self._setup, self._state.step
        self._resume_point.rewind(self._run)
        with Trackers(self._run, self._settings, setup.identity(self._resume_point.sampler)) as trackers:
            metrics_logger = MetricsLogger(self._run, trackers)
            if step:
                metrics_logger.event("resume", step, layout=setup.layout, changes="; ".join(self._resume_point.changes))
            yield metrics_logger

    @contextmanager
    def _display(self) -> Iterator[list[Callback]]:
        if not self._world.is_main:
            yield []
            return
        with closing(Display(self._state.step, self._state.total_steps, self._settings.logging_steps)) as display:
            yield [display]
