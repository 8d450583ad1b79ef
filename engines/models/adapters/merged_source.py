"""A saved adapter, merged into its base model as that is read, so that all the weights can train."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from engines.distributed.world import World
from engines.models.adapters.merging import merged_tensors
from engines.models.adapters.new_head import adapter_for
from engines.models.adapters.source import AdaptedHandle
from engines.models.source import EarlierRun, ModelHandle, ModelSource


@dataclass(frozen=True)
class Merged(ModelSource):
    source: ModelSource
    """It names the adapter."""

    def continuing(self, earlier: EarlierRun) -> "Merged":
        return replace(self, source=self.source.continuing(earlier))

    def handle(self, seed: int) -> ModelHandle:
        assert self.source.adapter_folder is not None
        # The merge has a model of its own, since a backend empties or shards the modules of the one that trains.
        base = self.source.handle(seed)
        saved = adapter_for(self.source.adapter_folder, base)
        return _MergedHandle(self.source.handle(seed), AdaptedHandle.with_saved(base, saved), saved.fingerprint())


class _MergedHandle(ModelHandle):
    def __init__(self, base: ModelHandle, adapted: AdaptedHandle, fingerprint: str) -> None:
        super().__init__(base.model, base.format, base.dtype)
        self._base, self._adapted, self._fingerprint = base, adapted, fingerprint

    def tensors(self, world: World) -> Iterator[tuple[str, Tensor]]:
        names = set(self.names)
        return ((name, tensor) for name, tensor in merged_tensors(self._adapted, torch.float32) if name in names)

    def release(self, trained: Mapping[str, Tensor] | None, folder: Path | None) -> Callable[[], nn.Module]:
        return self._base.release(trained, folder)

    def dtype_of(self, name: str) -> torch.dtype:
        return self._base.dtype_of(name)

    def identity(self) -> dict[str, Any]:
        return self._base.identity() | {"the merged adapter's weights": self._fingerprint}

    def reference(self) -> dict[str, Any]:
        return self._base.reference()
