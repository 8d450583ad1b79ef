"""How a model's tensors and other files are stored in a folder, so that its own library can load them."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from engines.errors import UsageError
from engines.models import bottleneck, config_file, transformers_adapter
from engines.models.quantised import is_packed
from engines.models.weight_files import WeightFiles


class FolderFormat:
    """The format of any torch module: its state dict, with tied tensors stored once.

    `safetensors.torch.load_model` reads it.
    """

    stem = "model"
    may_shard = True

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.names = unique_names(model)
        """The model's names of the tensors that the folder holds."""

    def identity(self) -> dict[str, Any]:
        """Return what, besides their shapes, decides the meaning of a checkpoint's tensors."""
        return {}

    def reference(self) -> dict[str, Any]:
        """Describe the base model, which supplies the tensors that the folder leaves out."""
        return {}

    def for_model(self, model: nn.Module) -> "FolderFormat":
        """Return the same format for a modified copy of the model."""
        return type(self)(model)

    def keep_unchanged(self, names: Iterable[str]) -> None:
        """Mark tensors as frozen. A format that has the base model's files writes their original, unrounded values."""

    @functools.cached_property
    def own_dtypes(self) -> dict[str, torch.dtype]:
        """The dtypes of the tensors that were loaded in another dtype than the rest of the model, and keep it."""
        return {}

    def groups(self) -> list[list[str]]:
        """Split `names` into the groups that must be passed to `to_stored` together."""
        return [[name] for name in self.names]

    def to_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(tensors)

    def from_stored(self, files: WeightFiles) -> Iterator[tuple[str, Tensor]]:
        stored = set(files.keys())
        return ((name, files.read(name)) for name in self.names if name in stored)

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        """Write every file but the weights. `dtype` is the dtype of those weights."""

    def read(self, folder: Path) -> Iterator[tuple[str, Tensor]]:
        """Yield every tensor of `names` from a folder in this format."""
        files = WeightFiles.in_folder(folder, f"{self.stem}.safetensors")
        missing = dict.fromkeys(self.names, True)
        if files is not None:
            for name, tensor in self.from_stored(files):
                if missing.pop(name, False):
                    yield name, tensor
        if missing:
            raise UsageError(f"{folder} lacks {len(missing)} of the model's tensors, such as {next(iter(missing))}.")


class TransformersFormat(FolderFormat):
    """The format that `save_pretrained` writes. `base_config` is the content of the base model's config.json."""

    model: Any

    def __init__(self, model: nn.Module, base_config: Mapping[str, Any] | None = None) -> None:
        super().__init__(model)
        self._base_config = base_config
        self.stem = bottleneck.stem_for(self.model.config, self.stem)
        self._translator = transformers_adapter.StoredNames(model)

    def for_model(self, model: nn.Module) -> "TransformersFormat":
        return TransformersFormat(model, self._base_config)

    def groups(self) -> list[list[str]]:
        return self._translator.groups(self.names)

    def to_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._translator.to_stored(tensors)

    def from_stored(self, files: WeightFiles) -> Iterator[tuple[str, Tensor]]:
        return self._translator.from_stored(files.keys(), files.read)

    def names_in(self, files: WeightFiles) -> set[str]:
        """Return the names of the model's tensors in the files. For one that is split on loading, the first."""
        return self._translator.names_in(files.keys())

    def stored_shapes(self, files: WeightFiles) -> dict[str, torch.Size]:
        """Return the shapes that `from_stored` would yield, without reading any values."""
        tensors = self._translator.from_stored(files.keys(), files.read_meta)
        return {name: tensor.shape for name, tensor in tensors}

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        config = copy.deepcopy(self.model.config)
        config.architectures = [type(self.model).__name__]
        for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
            if part is not None:
                part.dtype = dtype
        transformers_adapter.save_custom_code(self.model, config, folder)
        config_file.write(config, self._base_config, folder)
        if self.model.can_generate():
            # `save_pretrained` refuses settings that many published models have, and that load without complaint.
            self.model.generation_config.to_json_file(folder / "generation_config.json")


class MultimodalFormat(TransformersFormat):
    """A multimodal model's folder, which keeps the base model's tensor names, dtypes and processor files.

    `weights` and `processor_files` fetch the base model's files, and are not called until those are needed.
    """

    def __init__(
        self,
        model: nn.Module,
        base_config: Mapping[str, Any] | None,
        weights: Callable[[], WeightFiles],
        processor_files: Callable[[], dict[str, bytes]],
    ) -> None:
        super().__init__(model, base_config)
        self._weights, self._processor_files = weights, functools.cache(processor_files)
        self._unchanged: set[str] = set()
        self._buffers = {name for name, _ in model.named_buffers()}

    def for_model(self, model: nn.Module) -> "MultimodalFormat":
        return MultimodalFormat(model, self._base_config, self._weights, self._processor_files)

    def keep_unchanged(self, names: Iterable[str]) -> None:
        self._unchanged = set(names)

    def reference(self) -> dict[str, Any]:
        dtypes = {key: str(dtype).removeprefix("torch.") for key, dtype in self._unusual_dtypes.items()}
        return {"tensor_dtypes": dtypes}

    def stand_in_for(self, reference: Mapping[str, Any]) -> None:
        """Take the dtypes from `reference`, because the files are a checkpoint's and do not have the base model's."""
        self._unusual_dtypes = {key: getattr(torch, name) for key, name in reference.get("tensor_dtypes", {}).items()}

    @functools.cached_property
    def own_dtypes(self) -> dict[str, torch.dtype]:
        return {self._name_of[key]: dtype for key, dtype in self._unusual_dtypes.items() if key in self._name_of}

    def to_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        name_of, stored = self._name_of, super().to_stored(tensors)
        for key in stored.keys() & name_of.keys():
            if self._is_unchanged(key, stored[key]):
                stored[key] = self._base[key]
        is_same_class = type(self.model).__name__ in (self.model.config.architectures or ())
        if is_same_class and self.names[-1] in tensors:
            # transformers has no use for these, but a server may: Qwen3.5's layers for multi-token prediction.
            stored |= {key: self._base[key] for key in self._base if key not in name_of}
        return stored

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        super().write_files(folder, dtype)
        for name, content in self._processor_files().items():
            (folder / name).write_bytes(content)

    def _is_unchanged(self, key: str, tensor: Tensor) -> bool:
        name = self._name_of[key]
        if name in self._unchanged:
            return tensor.shape == self._base[key].shape
        return name in self._buffers and torch.equal(tensor, self._base[key].to(tensor))

    @functools.cached_property
    def _base(self) -> Mapping[str, Tensor]:
        """The base model's tensors. Being memory-mapped, they take no memory and survive the removal of their files."""
        return self._weights().read_all()

    @functools.cached_property
    def _name_of(self) -> dict[str, str]:
        """The model's name for each of the base's tensors that it has."""
        return self._translator.follow(self._base)

    @functools.cached_property
    def _unusual_dtypes(self) -> dict[str, torch.dtype]:
        """The dtypes that differ from the most common one, by stored name.

        A bf16 model may keep its decay rates, or an entire tower, in fp32.
        """
        floats = {key: tensor.to("meta") for key, tensor in self._base.items() if tensor.is_floating_point()}
        values: Counter[torch.dtype] = Counter()
        for tensor in floats.values():
            values[tensor.dtype] += tensor.numel()
        usual = max(values, key=values.__getitem__, default=None)
        return {key: tensor.dtype for key, tensor in floats.items() if tensor.dtype != usual}


def is_peft(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


def format_of(model: nn.Module) -> FolderFormat:
    return TransformersFormat(model) if transformers_adapter.inner_model(model) is model else FolderFormat(model)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers, a tied one under each of its names."""
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def unique_names(model: nn.Module) -> list[str]:
    """Return one name for each parameter and persistent buffer: for a tied one, the name that `save_pretrained` keeps.

    Weights that the caller has quantised are left out, since they are never changed or moved.
    """
    tensors = named_tensors(model)
    copies = transformers_adapter.tied_copies(model)
    names: dict[int, str] = {}
    for name in sorted(model.state_dict(), key=lambda name: name in copies):
        if name in tensors and not is_packed(tensors[name]):
            names.setdefault(id(tensors[name]), name)
    return list(names.values())
