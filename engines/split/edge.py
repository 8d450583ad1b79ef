"""The edge's side of a split run: the one loop, placed half here and half on a cloud."""

import dataclasses
import functools
import logging
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from engines.backends import model_parallel
from engines.backends.base import Backend, MakeOptimizer
from engines.backends.choice import MakeBackend
from engines.batching.feed import Feed, MicroBatch
from engines.batching.order import Position
from engines.checkpoint.counterpart import Counterpart
from engines.checkpoint.manifest import Manifest
from engines.config import precision
from engines.config.recipe import Recipe
from engines.errors import TrainingStopped, UsageError
from engines.grid import Grid
from engines.links.wire import Farewell, Wire
from engines.models import cut
from engines.models.formats import FolderFormat, named_tensors
from engines.models.pretrained import Pretrained
from engines.models.source import Blueprint, ModelSource, freeze
from engines.objectives.base import Objective
from engines.objectives.classification.objective import Classification
from engines.placement import Placement
from engines.reporting.recording import shifted
from engines.run_folder import STATUS_FILE, RunFolder
from engines.split.edge_backend import EdgeBackend
from engines.split.halves import Division, HalfFormat, model_identity
from engines.split.protocol import SHARED_SETTINGS, Dialogue, Terms, release

logger = logging.getLogger(__name__)

Reach = Callable[[Path], AbstractContextManager[Callable[[], Wire]]]
"""Given the run's folder, and held for the length of the run: a way to connect to the cloud."""

_CALIBRATION_TOKENS = 4096
_PASSES = 4
_OF_AN_ADAPTER = ("r", "lora_alpha", "lora_dropout", "use_dora", "use_rslora", "target_modules", "modules_to_save")


class Edge(Placement, Counterpart):
    """`model` is `base` with the division's cut, and perhaps adapters. As a counterpart, this stands for the cloud."""

    def __init__(
        self, base: Pretrained, model: ModelSource, division: Division, reach: Reach, *, is_frozen: bool
    ) -> None:
        self.counterpart = self
        self._base, self._model, self._division, self._reach, self._is_frozen = base, model, division, reach, is_frozen
        self._wire: Wire | None = None
        self._backend: EdgeBackend | None = None
        self._pair = secrets.token_hex(8)

    @contextmanager
    def opened(self, run: RunFolder) -> Iterator[None]:
        self._folder, self._token = (
            run.path,
            (run.read_json(STATUS_FILE) or {}).get("split_run") or secrets.token_hex(8),
        )
        with self._reach(run.path) as self._connect:
            # An error's message may quote the data, so the cloud is told only that there was one.
            words: dict[str, Any] = {"status": "failed"}
            try:
                yield
                words = {"status": "finished"}
            except TrainingStopped as stop:
                words = {"status": "stopped", "signal": int(stop.signal)}
                raise
            except Farewell as farewell:
                if farewell.words.get("status") == "refused":
                    raise UsageError(str(farewell)) from None
                raise
            finally:
                if self._wire is not None:
                    self._wire.close(words)

    def prepare(self, blueprint: Blueprint, recipe: Recipe) -> None:
        if recipe.deepspeed is not None:
            raise UsageError(
                "each side of a split run is one device, so there is nothing for ZeRO. Leave --deepspeed out."
            )
        resumed = recipe.settings.resume_from_checkpoint
        if resumed not in (None, "auto") and Path(str(resumed)).resolve().parent != self._folder.resolve():
            raise UsageError(
                f"{resumed} is not in --output_dir, and a split run goes on only in its own two folders. To branch "
                "off, copy the folder of each side, and resume the copies."
            )
        model_parallel.check_link_settings(recipe.settings, has_link=True)
        self._part, self._clouds_part = self._division.parts(blueprint)
        if self._is_frozen:
            tensors, names = named_tensors(blueprint.model), self._part.parameter_names(blueprint)
            freeze(blueprint, (tensors[name] for name in names if not cut.factor_name(name)), "--freeze_edge")

    def choose_backend(self, recipe: Recipe, blueprint: Blueprint, feed: Feed) -> MakeBackend:
        self._feed, config = feed, self._part.anatomy.model.config
        remembered = model_parallel.remembered_lengths(feed)
        trains = bool(self.checkpoint_format(blueprint).names)
        terms = Terms(
            self._division.rank or config.hidden_size, config.num_labels, precision.NAMES[recipe.dtype], trains
        )
        lora = getattr(self._model, "lora", None)
        self._hello = {
            "release": release(),
            "model": model_identity(blueprint, self._clouds_part),
            "problem_type": config.problem_type,
            "division": dataclasses.asdict(self._division),
            "adapter": lora and {name: getattr(lora, name) for name in _OF_AN_ADAPTER},
            "bits": getattr(self._model, "bits", None),
            "terms": dataclasses.asdict(terms),
            "settings": {name: getattr(recipe.settings, name) for name in SHARED_SETTINGS},
            "resumes": recipe.settings.resume_from_checkpoint is not None,
            "lengths": remembered and list(remembered.values()),
        }

        def make(objective: Objective, optimizer: MakeOptimizer | None) -> Backend:
            assert isinstance(objective, Classification)
            assert optimizer is not None
            self._backend = EdgeBackend(
                blueprint, self._part, objective, recipe, optimizer, self._cloud, terms, remembered
            )
            return self._backend

        return make

    def identity(self) -> dict[str, Any]:
        division = self._division
        return {"split_layer": division.layer, "split_rank": division.rank} | (
            {"split_method": division.method} if division.rank else {}
        )

    def status(self) -> dict[str, Any]:
        return {"split_run": self._token}

    def least_passes(self, grid: Grid) -> int:
        return _PASSES

    def layout(self, recipe: Recipe) -> str:
        return "an edge and a cloud"

    def name_of_rank(self, grid: Grid) -> str:
        return "edge"

    def stop_signal(self) -> int:
        return self._backend.clouds_signal if self._backend else 0

    def checkpoint_format(self, blueprint: Blueprint) -> FolderFormat:
        return HalfFormat(blueprint, self._part)

    def obstacle(self, manifest: Manifest) -> str | None:
        if manifest.half is None or manifest.half["side"] != "edge":
            return "it is not the edge's half of a split run"
        return self._ask(do="find", step=manifest.step, pair=manifest.half["pair"])["obstacle"]

    def start_from(self, manifest: Manifest | None, *, with_optimizer: bool) -> None:
        assert self._backend is not None
        if manifest is not None and manifest.half is not None:
            self._token = manifest.half["run"]
        self._cloud.say(
            do="start", run=self._token, step=manifest.step if manifest else 0, with_optimizer=with_optimizer
        )
        if manifest is None and self._division.rank:
            # A singular vector's sign differs from one machine to another, so only one side computes them.
            theirs = self._backend.take_factors(self._factors(self._backend))
            self._cloud.say(do="take", names=list(theirs))
            self._cloud.send_tensors(theirs.values())
        self._cloud.hear()

    def load_weights(self, manifest: Manifest) -> None:
        self._ask(do="load", step=manifest.step)

    def save(self, step: int, *, with_optimizer: bool) -> dict[str, Any]:
        self._ask(do="save", step=step, pair=self._pair, with_optimizer=with_optimizer)
        return {"side": "edge", "run": self._token, "pair": self._pair}

    def forget(self, steps: Sequence[int]) -> None:
        if steps:
            self._cloud.say(do="forget", steps=steps)

    def start_recording(self, *, is_full: bool) -> None:
        self._ask(do="record", is_full=is_full)

    def finish_recording(self) -> dict[str, Any]:
        recorded, trials = self._ask(do="report"), []
        for _ in range(3):
            asked, theirs, answered = time.perf_counter(), self._ask(do="clock")["time"], time.perf_counter()
            trials.append((answered - asked, (asked + answered) / 2 - theirs))
        return {"cloud": shifted(recorded, min(trials)[1])}

    @functools.cached_property
    def _cloud(self) -> Dialogue:
        """Reached when it is first needed: a run that has finished, or is refused, does not wait for it."""
        self._wire = self._connect()
        cloud = Dialogue(self._wire)
        cloud.say(**self._hello)
        cloud.hear()
        return cloud

    def _ask(self, **words: Any) -> dict[str, Any]:
        self._cloud.say(**words)
        return self._cloud.hear()

    def _factors(self, backend: EdgeBackend) -> dict[str, Tensor]:
        if self._division.method == "pca":
            return cut.pca_factors(backend.activations(self._first_batches()), self._division.rank)
        uncut = self._base.blueprint(seed=0)
        matrix = cut.first_matrix(uncut.model, self._division.layer)
        wanted = {
            name
            for name, tensor in named_tensors(uncut.model).items()
            if tensor is matrix.weight or tensor is matrix.bias
        }
        found = (tensor for name, tensor in uncut.tensors(backend.world) if name in wanted)
        bias, weight = sorted((next(found), next(found)), key=Tensor.dim)
        return cut.svd_factors(weight, bias, self._division.rank)

    def _first_batches(self) -> Iterator[MicroBatch]:
        order, tokens = self._feed.order, 0
        for number in range(order.steps_per_epoch):
            for micro in self._feed.step_at(order.advanced(Position(), number)):
                tokens += micro.batch.tokens
                yield micro
            if tokens >= _CALIBRATION_TOKENS:
                return
