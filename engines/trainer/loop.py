"""The one training loop. It knows an objective and a backend, and nothing of what is behind them.

In a step with no evaluation, save or stop, it waits for the device once and for the other ranks twice.
"""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from engines.backends.base import Backend, Scored, Step
from engines.callbacks import Callback
from engines.checkpoint.background import BackgroundSaver
from engines.checkpoint.saving import SavedCheckpoint, Saver
from engines.checkpoint.state import BestModelRule, TrainState
from engines.data.loader import Loader
from engines.distributed.exchanges import DeferredError, in_own_slot, sum_each
from engines.distributed.interrupts import Interrupts
from engines.errors import DamagedData, MetricsFailed, TrainingFailed, TrainingStopped
from engines.objectives.base import Objective
from engines.optim.loss_scale import LossScaling
from engines.optim.schedules import Schedule
from engines.reporting.metrics_logger import MetricsLogger, StepStats
from engines.reporting.profile import Profiler
from engines.settings import Settings
from engines.storage.metrics_file import finite
from engines.storage.run_folder import RunFolder
from engines.system.memory import peak_memory_bytes
from engines.trainer.evaluator import Evaluator, Totals, in_step_order
from engines.trainer.microbatch_size import MicroBatchSizer
from engines.trainer.prefetching import Prefetcher
from engines.trainer.training_data import TrainingData

logger = logging.getLogger(__name__)


@dataclass
class Loop:
    settings: Settings
    state: TrainState
    objective: Objective
    backend: Backend
    data: TrainingData
    sizer: MicroBatchSizer
    eval_loaders: Mapping[str, Loader]
    schedule: Schedule
    loss_scaling: LossScaling
    best_rule: BestModelRule | None
    callbacks: Sequence[Callback]
    run_folder: RunFolder
    metrics_logger: MetricsLogger
    saver: Saver
    background_saver: BackgroundSaver
    interrupts: Interrupts
    profiler: Profiler
    resumable: Path | None = None
    """The checkpoint from which the current step can be resumed, if there is one."""

    def __post_init__(self) -> None:
        self._first_step, self._sampler = self.state.step, self.sizer.loader.sampler
        self._has_deferred_save = False

    def run(self) -> None:
        """Collective. Train to the end, or raise `TrainingStopped` after saving."""
        self.interrupts.start(self.saver.checkpoint_bytes())
        with (
            closing(self.background_saver),
            closing(Prefetcher(self.sizer.loader, self.state, self.backend.mesh)) as steps,
            self._saving_on_data_error(),
        ):
            # A run that was stopped just before an evaluation, or during one, evaluates first.
            self._evaluate_and_save()
            while not self.state.is_done:
                record, stats = self._train_step(steps)
                may_be_due = self._report(record, stats)
                # Before a save, so that the checkpoint records the micro-batch size of the steps that follow.
                if self.sizer.after_step(self.state, steps.max_tokens, stats.peak_memory_bytes):
                    steps.restart(self.sizer.loader, self.state)
                if may_be_due:
                    self._evaluate_and_save()
            self._finish_background_save()
        self.profiler.finish()

    @contextmanager
    def _saving_on_data_error(self) -> Iterator[None]:
        """Save before a data error ends the run. Examples are read between steps, where all ranks learn of it."""
        try:
            yield
        except DamagedData:
            # A stream that is waiting for its first step gives up on a signal, and that is a stop like any other.
            self._handle_interrupts()
            if self.state.step > self._first_step:
                self._make_resumable()
            raise

    def stop_if_signalled(self) -> None:
        """Collective, after the last step. If a signal has arrived, save and raise `TrainingStopped`.

        The deadline is ignored: this work starts anew in each job, which would be requeued for ever.
        """
        if number := self.interrupts.poll(check_deadline=False).stop_signal:
            self._make_resumable()
            message = f"The run was stopped by {signal.Signals(number).name} after its last step, before it finished."
            raise TrainingStopped(message, number, self.run_folder.path, self.resumable)

    def _train_step(self, steps: Prefetcher) -> tuple[dict[str, Any], StepStats]:
        """Run one optimizer step. Returns its line of metrics.jsonl, and its time and memory."""
        state, backend, world, timeline = self.state, self.backend, self.backend.world, self.backend.timeline
        objective = self.objective
        with self.profiler.step(state.step + 1, is_last=state.step + 1 == state.total_steps):
            started = time.perf_counter()
            with timeline.span("data", "take the step"):
                micro_batches, targets = steps.take()
            self.schedule(state.step)
            learning_rate = float(backend.optimizer.param_groups[0]["lr"])
            scale = state.loss_scale.value

            if objective.noise is not None:
                micro_batches = objective.noise.drawn(micro_batches, state.step)
            prepared = objective.begin_step(micro_batches, Evaluator(backend, objective).infer, backend.mesh)
            step = Step(prepared, scale / targets, state.step, state.position.epoch, self.settings.seed)
            backend.model.train()
            with objective.active(backend.model):
                scored = backend.accumulate(step)
                totals = Totals(scored)
            with timeline.span("data", "read and collate the next step"):
                upcoming = steps.read_ahead()
            with timeline.span("wait", "wait for the other ranks"):
                peaks = in_own_slot(world, peak_memory_bytes(world.device))
                messages = totals.read(), upcoming, peaks, self._predictions(scored), self.data.count(micro_batches)
                (loss_sum, count, tokens, examples), upcoming, peaks, predictions, sources = sum_each(world, *messages)
            steps.receive(upcoming)
            with timeline.span("compute", "update"):
                # A caller's loss may count something other than the targets, which is known only now.
                norm = backend.update(scale * (count / targets if count else 1))
            seconds = time.perf_counter() - started

        loss = loss_sum / count if count else loss_sum
        state.step += 1
        state.seconds += seconds
        state.position = self._sampler.advanced(state.position, 1)
        state.learning_rate = learning_rate
        state.tokens += int(tokens)
        state.examples += int(examples)
        self.data.add(state, sources)
        self.resumable = None
        record = {**self._step_and_epoch(), "loss": loss, "grad_norm": norm, "learning_rate": learning_rate}
        if predictions:
            rows = torch.tensor(predictions, dtype=torch.float64).view(-1, objective.step_columns)
            record |= objective.step_metrics(rows)
        record = finite(record) | {"tokens": int(tokens), **backend.traffic()} | self._update_loss_scale(loss, norm)
        return record, StepStats(seconds, int(examples), int(max(peaks)))

    def _predictions(self, scored: Sequence[Scored]) -> list[float]:
        """This rank's part of what the objective's `step_metrics` is given."""
        if not self.objective.step_columns:
            return []
        return in_step_order(scored, len(self._sampler.examples_at(self.state.position)), self.objective.step_columns)

    def _step_and_epoch(self) -> dict[str, Any]:
        return {"step": self.state.step, "epoch": round(self._sampler.epochs_at(self.state.position), 6)}

    def _report(self, record: dict[str, Any], stats: StepStats) -> bool:
        """Log the step and call the callbacks. Returns whether any rank has cause to evaluate, save or stop."""
        state, world, error = self.state, self.backend.world, DeferredError()
        with error.catching():
            self.metrics_logger.step(record, stats, is_last=state.is_done)
        # Also after a failed write: a callback may call a collective, in which the other ranks would wait.
        asks_to_finish = False
        with error.catching():
            asks_to_finish = self._call_callbacks(lambda callback: callback.on_step(dict(record), self.backend.model))
        is_interrupted = self.interrupts.is_pending()
        is_due = is_interrupted or self._evaluation_is_due() or self._regular_save_is_due()
        news = [error.has_occurred, asks_to_finish, is_due, self.background_saver.has_ended]
        has_failed, asks_to_finish, is_due, save_has_ended = map(bool, world.sum(news))
        if has_failed:
            error.raise_on_all(world)
        if save_has_ended:
            self._finish_background_save()
        if asks_to_finish:
            state.ended_early = True
        if state.skipped_in_a_row >= self.settings.max_skipped_steps:
            raise TrainingFailed(
                f"the loss or its gradient was not finite for {state.skipped_in_a_row} steps in a row, up to step "
                f"{state.step}. Lower --learning_rate, use bf16 in place of fp16, or look for bad examples."
            )
        return is_due or asks_to_finish

    def _update_loss_scale(self, loss: float, norm: float) -> dict[str, Any]:
        """Count a skipped step and adjust the loss scale. Returns the fields that this adds to the step's record."""
        state, scale = self.state, self.state.loss_scale
        is_skipped = not math.isfinite(norm)
        state.loss_scale = self.loss_scaling.after(scale, overflowed=is_skipped)
        fields: dict[str, Any] = {"loss_scale": scale.value} if self.loss_scaling.is_dynamic else {}
        if not is_skipped:
            state.loss_sum += loss
            state.skipped_in_a_row = 0
            return fields
        state.skipped_steps += 1
        if math.isfinite(loss) and self.loss_scaling.can_fall(scale):
            logger.info("Step %d is skipped: its gradient overflowed at the loss scale %g.", state.step, scale.value)
        else:
            state.skipped_in_a_row += 1
            logger.warning("Step %d is skipped: its loss or gradient is not finite.", state.step)
        return fields | {"skipped": True}

    def _evaluate_and_save(self) -> None:
        """Collective. Stop, evaluate and save, as far as each is due."""
        state, settings = self.state, self.settings
        timed_save_is_due = self._handle_interrupts()
        if self._evaluation_is_due():
            metrics = self._evaluate()
            state.evaluation, state.evaluated_step = metrics, state.step
            # The initial model has no checkpoint, so it cannot be the best one, and cannot end the run.
            if self.best_rule is not None and state.step:
                self.best_rule.update(state)
            # Tables, such as a confusion matrix, are kept for all_results.json.
            numbers = {name: value for name, value in metrics.items() if not isinstance(value, dict | list | str)}
            record = self._step_and_epoch() | numbers
            self.metrics_logger.evaluation(record)
            if self._call_on_all_ranks(lambda callback: callback.on_evaluate(dict(record), self.backend.model)):
                state.ended_early = state.step > 0
        is_regular = self._regular_save_is_due()
        # The weights of a skipped step may have diverged, and `auto` would resume them. The next good step is saved.
        may_have_diverged = state.skipped_in_a_row > 0 and not state.is_done
        self._has_deferred_save = may_have_diverged and is_regular and self.resumable is None
        if may_have_diverged:
            is_regular = timed_save_is_due = False
        is_due = (is_regular or timed_save_is_due) and state.step > 0 and self.resumable is None
        is_best = state.best_step == state.step and not self.run_folder.checkpoint(state.step).exists()
        # The ranks may not yet see the same folders, so rank 0 decides.
        if self.backend.world.sum([(is_due or is_best) and self.backend.world.is_main])[0]:
            save = self._start_background_save if self.background_saver.is_enabled and not state.is_done else self._save
            save(is_temporary=not is_regular, with_optimizer=timed_save_is_due or not settings.save_only_model)
            self._handle_interrupts()

    def _evaluate(self) -> dict[str, Any]:
        """An error in the caller's metrics shows only now, so the steps so far are saved before it is raised."""
        try:
            metrics = Evaluator(self.backend, self.objective).run(self.eval_loaders, self._handle_interrupts)
            if self.best_rule is not None:
                self.best_rule.check(metrics)
        except MetricsFailed as error:
            if self.state.step:
                self._make_resumable()
                error.add_note(f"Step {self.state.step} is saved in {self.resumable}.")
            raise
        return metrics

    def _evaluation_is_due(self) -> bool:
        state, settings = self.state, self.settings
        if not self.eval_loaders or state.evaluated_step == state.step:
            return False
        if not state.step:
            return settings.eval_on_start
        if state.is_done or (settings.eval_strategy == "epoch" and state.position.offset == 0):
            return True
        if settings.eval_strategy == "no" or settings.eval_steps is None:
            return False
        return state.step % settings.eval_steps == 0

    def _regular_save_is_due(self) -> bool:
        state, settings = self.state, self.settings
        if self._has_deferred_save:
            return True
        if settings.save_strategy == "epoch":
            return state.position.offset == 0 or state.is_done
        if settings.save_strategy == "no" or settings.save_steps <= 0:
            return False
        return state.step % settings.save_steps == 0 or state.is_done

    def _handle_interrupts(self) -> bool:
        """Save and raise if the run must stop. Otherwise, return whether `save_minutes` calls for a checkpoint."""
        step, interrupts = self.state.step, self.interrupts
        # A job that stopped before its first step would be requeued for ever.
        decision = interrupts.poll(check_deadline=step > self._first_step)
        if not decision.stop_signal:
            return decision.save_is_due
        if step and self.resumable is None:
            was_estimated = not interrupts.has_timed_a_save
            self._make_resumable()
            # The deadline's margin rested on an estimate of a save's duration, which is now measured.
            if was_estimated and not interrupts.poll().stop_signal:
                return False
        self.profiler.finish()
        where = f"after step {step}, which {self.resumable} holds" if step else "before its first step"
        message = f"The run was stopped by {decision.cause} {where}."
        raise TrainingStopped(message, decision.stop_signal, self.run_folder.path, self.resumable)

    def _make_resumable(self) -> None:
        """Save this step with its optimizer state, unless a checkpoint has it already."""
        self._finish_background_save()
        if self.resumable is None:
            self._save(is_temporary=False, with_optimizer=True)

    def _save(self, *, is_temporary: bool, with_optimizer: bool) -> None:
        self._finish_background_save()
        saved = self.saver.checkpoint(self.state, is_temporary=is_temporary, with_optimizer=with_optimizer)
        self.metrics_logger.event("checkpoint", self.state.step)
        self._after_save(saved)

    def _start_background_save(self, *, is_temporary: bool, with_optimizer: bool) -> None:
        self._finish_background_save()
        self.background_saver.start(self.state, is_temporary=is_temporary, with_optimizer=with_optimizer)
        self.interrupts.began_saving(is_complete=with_optimizer)
        # Now, since a resume rewinds the events from the end and needs them in the order of their steps.
        self.metrics_logger.event("checkpoint", self.state.step)

    def _finish_background_save(self) -> None:
        if saved := self.background_saver.finish():
            self._after_save(saved)

    def _after_save(self, saved: SavedCheckpoint) -> None:
        self.interrupts.saved(saved.seconds, is_complete=saved.has_optimizer)
        if saved.step == self.state.step:
            self.resumable = saved.path if saved.has_optimizer else None
        self._call_on_all_ranks(lambda callback: callback.on_save(saved.path))

    def _call_on_all_ranks(self, call: Callable[[Callback], object]) -> bool:
        """Collective. Call every rank's callbacks. Returns whether any of them asks to finish."""
        with self.backend.world.together():
            asks_to_finish = self._call_callbacks(call)
        return bool(self.backend.world.sum([asks_to_finish])[0])

    def _call_callbacks(self, call: Callable[[Callback], object]) -> bool:
        """Call every callback of this rank. Returns whether any of them asks to finish."""
        results = [call(callback) is True for callback in self.callbacks]
        return any(results)
