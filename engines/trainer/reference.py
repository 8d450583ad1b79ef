"""The reference pass of preference tuning: each example's log-probabilities under the reference, computed once.

The pass runs on the run's own layout, before the first step, and only for the examples that the run will read. So no
second model is held during training, and a resume takes the values from its checkpoint.
"""

import bisect
import gc
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engines.backends.base import Backend
from engines.checkpoint.resuming import Checkpoint
from engines.config import precision
from engines.data.batch import Collator
from engines.data.dataset import Data, digest
from engines.data.loader import Loader
from engines.data.parts import parts_of
from engines.data.sampler import Position, Sampler
from engines.distributed.interrupts import Interrupts
from engines.errors import TrainingFailed, TrainingStopped, UsageError
from engines.models import rope_config
from engines.models.loading import handle_of
from engines.models.source import ModelHandle, make_read_only
from engines.objectives.preference.collator import PreferenceCollator
from engines.objectives.preference.data import PreferenceData
from engines.objectives.preference.objective import Preference
from engines.reporting.display import PassDisplay
from engines.storage import reference_file
from engines.storage.reference_file import ReferenceFile
from engines.storage.run_folder import RunFolder
from engines.system import atomic
from engines.trainer.evaluator import Evaluator, Predictions
from engines.trainer.resume import ResumePoint
from engines.trainer.task import evaluation_loaders

logger = logging.getLogger(__name__)

_SAVE_SECONDS = 60
# Training changes nearly every value of a tensor, so its first few tell one model from another.
_VALUES_HASHED = 4096


@dataclass(frozen=True)
class _Selection(Sampler):
    """One batch of the given examples."""

    indices: tuple[int, ...] = ()

    def examples_at(self, position: Position) -> list[int]:
        return list(self.indices)


class ReferencePass:
    """Fills in the `reference_logps` of the run's datasets. If they have none, it does nothing. All is collective.

    Examples are scored within `stoppable()`, which must listen for the signals that `interrupts` reports.
    """

    def __init__(
        self,
        resume_point: ResumePoint,
        run: RunFolder,
        interrupts: Interrupts,
        stoppable: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._resume_point, self._setup, self._run = resume_point, resume_point.setup, run
        self._interrupts, self._stoppable = interrupts, stoppable
        setup = self._setup
        sets = [setup.train, *(loader.data for loader in (setup.eval_loaders | setup.test_loaders).values())]
        self._tables = [
            (data, data.reference_logps)
            for data in sets
            if isinstance(data, PreferenceData) and data.reference_logps is not None
        ]
        self._model = setup.task.reference_model
        self._origin: dict[str, str | None] = {"name": self._model.name if self._model else None}
        if self._tables and resume_point.checkpoint is not None:
            self._restore(resume_point.checkpoint)
        self._is_due = any(len(self._missing(data, table)) for data, table in self._tables)

    def run_other_model(self) -> None:
        """Run the pass if the reference is another model. Call it before the trained model is allocated."""
        if self._is_due and self._model is not None:
            self._load_and_run(self._model.load)
            gc.collect()
            torch.cuda.empty_cache()

    def run_initial_model(self, backend: Backend) -> bool:
        """Run the pass if the reference is the model at step 0. Returns whether `backend` now has those weights."""
        if not self._is_due or self._model is not None:
            return False
        self._run_on(backend, self._setup.handle, self._objective, self._setup.collator)
        return True

    def files(self) -> dict[str, bytes]:
        """The contents of the file with the values so far, by its name. This is not collective."""
        if not self._tables:
            return {}
        saved = ReferenceFile(self._origin, {self._key(data): table for data, table in self._tables})
        return {reference_file.FILE_NAME: saved.to_bytes()}

    @property
    def _objective(self) -> Preference:
        assert isinstance(self._setup.task.objective, Preference)
        return self._setup.task.objective

    def _load_and_run(self, load: Callable[[], Any]) -> None:
        setup, world = self._setup, self._run.world
        settings, objective = setup.run_config.settings, Preference(self._objective.options)
        with world.together():
            handle = handle_of(load(), settings.seed)
            make_read_only(handle)
            collator = objective.prepare(handle.model, settings, world.device, has_collator=False)
        assert isinstance(collator, PreferenceCollator)
        assert isinstance(setup.collator, PreferenceCollator)
        # Both models must score the same tokens of KTO's partners.
        collator = replace(collator, length_limits=setup.collator.length_limits)
        try:
            with closing(setup.strategy.backend_factory(handle, setup.run_config, None)(objective, None)) as backend:
                self._run_on(backend, handle, objective, collator)
        finally:
            handle.release(None, None)

    def _run_on(self, backend: Backend, handle: ModelHandle, objective: Preference, collator: Collator) -> None:
        self._check_weights(_load(backend, handle))
        self._origin["rope"] = str(handle.identity().get(rope_config.IDENTITY_KEY))
        self._take_up_unfinished_pass()
        world, evaluator = self._run.world, Evaluator(backend, objective)
        missing = [self._missing(data, table) for data, table in self._tables]
        display = PassDisplay("reference", sum(map(len, missing)), is_shown=world.is_main)
        with self._stoppable(), closing(display):
            self._interrupts.start(sum(table.nbytes for _, table in self._tables))
            saved_at = time.monotonic()
            for (data, table), indices in zip(self._tables, missing, strict=True):
                for examples, loader in self._batches(data, indices, collator):
                    table[examples] = _checked(evaluator.predictions(loader), examples, data)
                    display.advance(len(examples))
                    self._stop_if_interrupted()
                    if world.max([time.monotonic() - saved_at])[0] > _SAVE_SECONDS:
                        saved_at = self._save_in_run_folder()
            self._save_in_run_folder()

    def _batches(self, data: Data, indices: np.ndarray, collator: Collator) -> Iterator[tuple[list[int], Loader]]:
        """Divide the examples into an evaluation's batches, and yield each with a loader of that batch alone."""
        (loader,) = evaluation_loaders({"": data}, collator, self._setup.run_config, self._setup.strategy).values()
        ends = [part.stop for part in parts_of(data.dataset).values()]
        for part in np.split(indices, [bisect.bisect_left(indices, end) for end in ends]):
            for start in range(0, len(part), loader.sampler.batch_size):
                examples = part[start : start + loader.sampler.batch_size].tolist()
                selection = _Selection(len(examples), len(examples), loader.sampler.seed, indices=tuple(examples))
                yield examples, replace(loader, sampler=selection, workers=0)

    def _stop_if_interrupted(self) -> None:
        request, checkpoint = self._interrupts.poll(), self._resume_point.checkpoint
        if request.stop_signal:
            self._save_in_run_folder()
            message = f"The run was stopped by {request.cause} in its reference pass, whose values so far are saved."
            raise TrainingStopped(message, request.stop_signal, self._run.path, checkpoint.path if checkpoint else None)

    def _missing(self, data: PreferenceData, table: np.ndarray) -> np.ndarray:
        """Return the examples that the run will read, and that have no values yet."""
        is_missing, state, sampler = np.isnan(table[:, 0]), self._resume_point.state, self._resume_point.sampler
        steps = 0 if state.is_done else state.total_steps - state.step
        if data is not self._setup.train or steps >= sampler.steps_per_epoch or not is_missing.any():
            return np.flatnonzero(is_missing)
        is_read = np.zeros_like(is_missing)
        for step in range(steps):
            is_read[sampler.examples_at(sampler.advanced(state.position, step))] = True
        return np.flatnonzero(is_missing & is_read)

    def _check_weights(self, weights: str) -> None:
        """A resumed run may add to its checkpoint's values only with the model that gave those."""
        if self._origin.setdefault("weights", weights) != weights:
            raise UsageError(
                "this run now reads examples that have no reference log-probabilities yet, but the weights of "
                f"{self._origin['name'] or 'the model that it starts from'} are not those of its reference. Give it "
                "the model that it first had, or keep its data and its length as they were."
            )
        self._origin["precision"] = precision.NAMES[self._setup.run_config.dtype]

    def _restore(self, checkpoint: Checkpoint) -> None:
        if reference_file.FILE_NAME in checkpoint.manifest.files:
            with self._run.world.together():
                saved = ReferenceFile.read(checkpoint.path)
            if saved.origin["name"] == self._origin["name"]:
                self._origin = saved.origin
                self._take(saved)

    def _take_up_unfinished_pass(self) -> None:
        """Take what an earlier process of this run computed after its last checkpoint, or before its first."""
        world, saved, error = self._run.world, ReferenceFile(), None
        is_resumed = self._setup.run_config.settings.resume_from_checkpoint is not None
        if not is_resumed or not world.gather((self._run.path / reference_file.FILE_NAME).exists())[0]:
            return
        try:
            saved = ReferenceFile.read(self._run.path)
        except UsageError as damage:
            error = str(damage)
        if errors := list(filter(None, world.gather(error))):
            logger.warning("%s, so its values are computed again.", errors[0])
        elif saved.origin == self._origin:
            self._take(saved)

    def _take(self, saved: ReferenceFile) -> None:
        for data, table in self._tables:
            if (values := saved.tables.get(self._key(data))) is not None:
                np.copyto(table, values, where=np.isnan(table))

    def _save_in_run_folder(self) -> float:
        with self._run.on_main(reference_file.FILE_NAME):
            if self._run.world.is_main:
                for name, content in self.files().items():
                    atomic.write_bytes(self._run.path / name, content)
        return time.monotonic()

    def _key(self, data: PreferenceData) -> str:
        """The seed chooses KTO's partners."""
        seed = self._setup.run_config.settings.seed if data.is_unpaired else None
        return digest([f"{len(data)} {data.fingerprint()} {seed}"])


def _load(backend: Backend, handle: ModelHandle) -> str:
    """Load the handle's weights into the backend, and return a digest of them."""
    # Quantised weights go straight to their layers, and are known by their files and their bits.
    parts = [str(handle.reference().get("fingerprint")), str(handle.identity().get("the frozen weights' bits"))]

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in handle.tensors(backend.world):
            parts.append(digest([tensor.reshape(-1)[:_VALUES_HASHED]]))
            yield name, tensor

    backend.load(tensors())
    return backend.world.gather(digest(sorted(parts)))[0]


def _checked(rows: Predictions | None, examples: list[int], data: PreferenceData) -> np.ndarray:
    assert isinstance(rows, Tensor)
    values = rows[:, :2].numpy()
    if len(bad := np.flatnonzero(~np.isfinite(values).all(axis=1))):
        raise TrainingFailed(
            f"{data.name}, example {examples[bad[0]]}: the reference model's log-probability is not finite. "
            "Check that model's weights, and use bf16 in place of fp16."
        )
    return values
