"""A multimodal model's folder, with all that came in: the tensors' names and dtypes, and the processor's files."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from engines.models.formats import TransformersFormat
from engines.models.weight_files import WeightFiles


class MultimodalFormat(TransformersFormat):
    """The two functions fetch the base model's files, and are not called before the files are needed."""

    def __init__(
        self, model: nn.Module, weights: Callable[[], WeightFiles], processor_files: Callable[[], dict[str, bytes]]
    ) -> None:
        super().__init__(model)
        self._weights, self._processor_files = weights, functools.cache(processor_files)
        self._unchanged: set[str] = set()
        self._buffers = {name for name, _ in model.named_buffers()}

    def for_model(self, model: nn.Module) -> "MultimodalFormat":
        return MultimodalFormat(model, self._weights, self._processor_files)

    def keep_unchanged(self, names: Iterable[str]) -> None:
        self._unchanged = set(names)

    def reference(self) -> dict[str, Any]:
        dtypes = {key: str(dtype).removeprefix("torch.") for key, dtype in self._unusual_dtypes.items()}
        return {"tensor_dtypes": dtypes}

    def stand_in_for(self, reference: Mapping[str, Any]) -> None:
        """The files are a checkpoint's, whose dtypes are not those of the base that `reference` describes."""
        self._unusual_dtypes = {key: getattr(torch, name) for key, name in reference.get("tensor_dtypes", {}).items()}

    @functools.cached_property
    def own_dtypes(self) -> dict[str, torch.dtype]:
        return {self._name_of[key]: dtype for key, dtype in self._unusual_dtypes.items() if key in self._name_of}

    def to_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        name_of, stored = self._name_of, super().to_stored(tensors)
        for key in stored.keys() & name_of.keys():
            if self._is_unchanged(name_of[key], stored[key], self._base[key]):
                stored[key] = self._base[key]
        is_same_class = type(self.model).__name__ in (self.model.config.architectures or ())
        if is_same_class and self.names[-1] in tensors:
            # transformers has no use for these, but a server may: Qwen3.5's layers for multi-token prediction.
            stored |= {key: tensor for key, tensor in self._base.items() if key not in name_of}
        return stored

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        super().write_files(folder, dtype)
        for name, content in self._processor_files().items():
            (folder / name).write_bytes(content)

    def _is_unchanged(self, name: str, tensor: Tensor, original: Tensor) -> bool:
        if name in self._unchanged:
            return tensor.shape == original.shape
        return name in self._buffers and torch.equal(tensor, original.to(tensor))

    @functools.cached_property
    def _base(self) -> dict[str, Tensor]:
        """Mapped, so they take no memory, and outlast files that are removed during the run."""
        return self._weights().read_all()

    @functools.cached_property
    def _name_of(self) -> dict[str, str]:
        """The model's name for each of the base's tensors that it has."""
        return self._translator.follow(self._base)

    @functools.cached_property
    def _unusual_dtypes(self) -> dict[str, torch.dtype]:
        """By stored name. A bf16 model may keep its decay rates, or a whole tower, in fp32."""
        floats = {key: tensor for key, tensor in self._base.items() if tensor.is_floating_point()}
        values: Counter[torch.dtype] = Counter()
        for tensor in floats.values():
            values[tensor.dtype] += tensor.numel()
        usual = max(values, key=values.__getitem__, default=None)
        return {key: tensor.dtype for key, tensor in floats.items() if tensor.dtype != usual}
