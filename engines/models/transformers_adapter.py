"""All uses of transformers' private names. tests/engines/test_private_names.py fails if one changes."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.dynamic_module_utils import custom_object_save
from transformers.modeling_layers import GradientCheckpointingLayer

from engines.models.overriding import overriding


def inner_model(model: Any) -> Any:
    """Return the transformers model that `model` is or wraps with PEFT, or None."""
    if not isinstance(model, PreTrainedModel) and hasattr(model, "get_base_model"):
        model = model.get_base_model()
    return model if isinstance(model, PreTrainedModel) else None


def input_embeddings(model: Any) -> nn.Module | None:
    """Return the table of token embeddings. None if the model names none, as CANINE and Perceiver do not."""
    try:
        embeddings = model.get_input_embeddings()
    except NotImplementedError:
        return None
    return embeddings if isinstance(embeddings, nn.Module) else None


def attention_of(model: Any) -> str:
    return model.config.get_text_config()._attn_implementation or ""


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation = name


def use_portable_kernels(config: Any) -> None:
    """Select attention and expert implementations that run on a CPU, with weights of any size and stride."""
    config._experts_implementation = "eager"
    if config.get_text_config()._attn_implementation != "sdpa":
        set_attention(config, "eager")


@contextmanager
def using_attention(model: Any, name: str) -> Iterator[None]:
    config, own = model.config.get_text_config(), attention_of(model)
    set_attention(config, name)
    try:
        yield
    finally:
        set_attention(config, own)


def enable_activation_checkpointing(model: Any) -> None:
    # The method was renamed within the versions that we support.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def checkpoint_function(layer: Any) -> Callable[..., Any] | None:
    """Return the layer's activation checkpointing function, or None if it does not recompute its activations."""
    if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
        return layer._gradient_checkpointing_func
    return None


def checkpointing_modules(model: nn.Module) -> list[nn.Module]:
    """Return the modules that have a checkpointing function: the layers, or in older code the model that calls them."""
    return [module for module in model.modules() if "_gradient_checkpointing_func" in vars(module)]


def wrapping_checkpoints(module: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Within the block, `wrapper` is called in place of the module's checkpointing function, and is given it first."""
    return overriding(module, _gradient_checkpointing_func=partial(wrapper, module._gradient_checkpointing_func))


def initialise(model: Any, module: nn.Module) -> None:
    """Initialise a module as `model`'s class initialises a new one."""
    model._init_weights(module)


def tied_copies(model: Any) -> set[str]:
    """Return the names that `save_pretrained` leaves out because their tensors are tied to others."""
    return set(model.all_tied_weights_keys) if isinstance(model, PreTrainedModel) else set()


def save_custom_code(model: Any, config: Any, folder: Path) -> None:
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)


class StoredNames:
    """Translates between a model's tensors and those in its files, a few at a time.

    The two differ for many architectures: a file has a matrix for each expert, say, and the model one for all.
    """

    def __init__(self, model: Any) -> None:
        self._names = _names_of_same_tensor(model)
        self._keys_of: dict[str, list[str]] = {}
        converters = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightConverter)]
        self._splits_tensors = any(len(converter.target_patterns) > 1 for converter in converters)
        self._model = model
        if converters:
            # Converters look at the shapes of parameters, which ZeRO-3 empties.
            with torch.device("meta"):
                self._model = type(model)(copy.deepcopy(model.config))
            self._model._weight_conversions = getattr(model, "_weight_conversions", None)

    def groups(self, names: Iterable[str]) -> list[list[str]]:
        """Group the names that must be stored together because a file may fuse them, such as a layer's q, k and v."""
        groups = defaultdict(list)
        for name in names:
            groups[name.rsplit(".", 2)[0] if self._splits_tensors else name].append(name)
        return list(groups.values())

    def to_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stored: dict[str, Tensor] = {}
        others = {}
        for name, tensor in tensors.items():
            if keys := [key for alias in self._names[name] for key in self._keys_of.get(alias, ())]:
                # A file cannot hold the same memory twice.
                stored |= {keys[0]: tensor} | {key: tensor.clone() for key in keys[1:]}
            else:
                others[name] = tensor
        return stored | revert_weight_conversion(self._model, others)

    def follow(self, keys: Iterable[str]) -> dict[str, str]:
        """Make `to_stored` use these keys in place of the class's usual ones. Return the model's name for each key."""
        mapping = get_model_conversion_mapping(self._model)
        matches = list(self._matches(keys, mapping))
        for key, name, pattern in matches:
            if pattern is None:
                self._keys_of.setdefault(name, []).append(key)
        # As after `from_pretrained`: only the conversions that were applied to the files are reverted.
        self._model._weight_conversions = [conversion for conversion in mapping if conversion.was_used()]
        return {key: name for key, name, _ in matches}

    def names_in(self, keys: Iterable[str]) -> set[str]:
        return {name for _, name, _ in self._matches(keys, get_model_conversion_mapping(self._model))}

    def from_stored(self, keys: Iterable[str], read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yield the model's tensors from a folder's. Keys that the model does not use are never read."""
        mapping = get_model_conversion_mapping(self._model)
        converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
        parts = defaultdict(list)
        for key, name, pattern in self._matches(keys, mapping):
            if pattern is None:
                yield name, read(key)
            else:
                parts[name].append((key, pattern))
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for name, sources in parts.items():
            converter = copy.deepcopy(by_pattern[sources[0][1]])
            for key, pattern in sources:
                converter.add_tensor(name, key, pattern, read(key))
            for target, tensor in converter.convert(name, model=self._model, config=self._model.config).items():
                yield target, tensor[0] if isinstance(tensor, list) else tensor

    def _matches(self, keys: Iterable[str], mapping: list[Any]) -> Iterator[tuple[str, str, str | None]]:
        """Yield each key that the model uses, with the model's name for it and the pattern of its converter."""
        renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
        prefix = self._model.base_model_prefix
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, self._names)
            if name not in self._names and key in self._names:
                name, pattern = key, None
            if name in self._names:
                yield key, name, pattern


def _names_of_same_tensor(model: nn.Module) -> dict[str, list[str]]:
    tensors, names = model.state_dict(keep_vars=True), defaultdict(list)
    for name, tensor in tensors.items():
        names[id(tensor)].append(name)
    return {name: names[id(tensor)] for name, tensor in tensors.items()}
