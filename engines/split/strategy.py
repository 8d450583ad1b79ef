"""The strategy of a split run's edge, which runs the usual training loop with a part of its model on a cloud."""

import dataclasses
from pathlib import Path
from typing import Any

from engines.backends import checks
from engines.backends.base import Backend, MakeOptimizer
from engines.backends.pipeline.strategy import StageStrategy, buffered_lengths_of
from engines.backends.strategy import MakeBackend
from engines.config import precision
from engines.config.run_config import RunConfig
from engines.data.loader import Loader
from engines.data.microbatches import MicroBatchLimits
from engines.errors import UsageError
from engines.models import bottleneck
from engines.models.formats import named_tensors
from engines.models.pretrained import Pretrained
from engines.models.source import ModelHandle, ModelSource, freeze
from engines.objectives.base import Objective
from engines.objectives.classification.objective import Classification
from engines.split.calibration import starting_factors
from engines.split.edge_backend import EdgeBackend
from engines.split.halves import HalfFormat, SplitPoint, model_identity
from engines.split.protocol import LAYOUT, SHARED_SETTINGS, Handshake, release
from engines.split.remote import Connector, RemoteCloud

_MIN_MICRO_BATCHES = 4
_ADAPTER_OPTIONS = ("r", "lora_alpha", "lora_dropout", "use_dora", "use_rslora", "target_modules", "modules_to_save")


class SplitStrategy(StageStrategy):
    """`model` is `base` with the split point's bottleneck, and perhaps with adapters. `is_frozen` is --freeze_edge."""

    remote_side: RemoteCloud

    def __init__(
        self, base: Pretrained, model: ModelSource, split_point: SplitPoint, connector: Connector, *, is_frozen: bool
    ) -> None:
        self._base, self._model, self._split_point, self._is_frozen = base, model, split_point, is_frozen
        self.remote_side = RemoteCloud(connector)

    def prepare_model(self, handle: ModelHandle, run_config: RunConfig) -> None:
        if run_config.deepspeed is not None:
            raise UsageError(
                "a side of a split run is one device, so there is nothing for ZeRO. Leave --deepspeed out."
            )
        resumed = run_config.settings.resume_from_checkpoint or "auto"
        if resumed != "auto" and Path(resumed).resolve().parent != self.remote_side.run_folder:
            raise UsageError(
                f"{resumed} is not in --output_dir, and a split run resumes only in its own two folders. To branch "
                "off, copy the folder of each side, and resume the copies."
            )
        checks.check_link_settings(run_config.settings, has_link=True)
        self._part, self._cloud_part = self._split_point.parts(handle)
        if self._is_frozen:
            tensors, names = named_tensors(handle.model), self._part.parameter_names(handle)
            freeze(handle, (tensors[name] for name in names if not bottleneck.factor_name(name)), "--freeze_edge")

    def micro_batch_limits(self, limits: MicroBatchLimits, run_config: RunConfig) -> MicroBatchLimits:
        return dataclasses.replace(limits, min_micro_batches=_MIN_MICRO_BATCHES)

    def backend_factory(self, handle: ModelHandle, run_config: RunConfig, loader: Loader | None) -> MakeBackend:
        assert loader is not None
        cloud, config, split_point = self.remote_side, self._part.structure.model.config, self._split_point
        buffered_lengths, lora = buffered_lengths_of(loader), getattr(self._model, "lora", None)
        handshake = Handshake(
            channels=split_point.rank or config.hidden_size,
            classes=config.num_labels,
            dtype=precision.NAMES[run_config.dtype],
            returns_gradients=bool(HalfFormat(handle, self._part).names),
        )
        cloud.hello = {
            "release": release(),
            "model": model_identity(handle, self._cloud_part),
            "problem_type": config.problem_type,
            "division": dataclasses.asdict(split_point),
            "adapter": None if lora is None else {name: getattr(lora, name) for name in _ADAPTER_OPTIONS},
            "bits": getattr(self._model, "bits", None),
            "terms": dataclasses.asdict(handshake),
            "settings": {name: getattr(run_config.settings, name) for name in SHARED_SETTINGS},
            "resumes": run_config.settings.resume_from_checkpoint is not None,
            "lengths": None if buffered_lengths is None else list(buffered_lengths.values()),
        }

        def make(objective: Objective, optimizer: MakeOptimizer | None) -> Backend:
            assert isinstance(objective, Classification)
            assert optimizer is not None
            backend = EdgeBackend(
                handle, self._part, objective, run_config, optimizer, cloud, handshake, buffered_lengths
            )
            if split_point.rank:
                cloud.calibrate = lambda: backend.take_factors(
                    starting_factors(split_point, self._base, backend, loader)
                )
            return backend

        return make

    def layout(self, run_config: RunConfig) -> str:
        return LAYOUT

    def identity(self) -> dict[str, Any]:
        layer, rank, method = dataclasses.astuple(self._split_point)
        return {"split_layer": layer, "split_rank": rank, "split_method": method if rank else None}
