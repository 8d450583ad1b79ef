"""All that depends on how peft nests and names its modules. The adapters' tests fail if that changes."""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from peft.peft_model import CLASSIFIER_MODULE_NAMES
from peft.tuners.lora import Linear, LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer, _check_lora_target_modules_mamba
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from torch import Tensor, nn

from engines.models.overriding import overriding

_PREFIX = "base_model.model."
_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.default|token_adapter)(?=\.|$)")
_ADDED = re.compile(r"(.+)\.(lora_\w+|trainable_tokens_delta)\.default(\.\w+)?")


class PlainLora(NamedTuple):
    base: nn.Linear
    down: nn.Linear
    up: nn.Linear
    scale: float


class LoraParts(NamedTuple):
    """The modules of a LoRA layer, with one entry for each of its adapters."""

    base: nn.Module
    downs: list[nn.Module]
    ups: list[nn.Module]
    magnitudes: list[nn.Module]


def base_name(name: str) -> str:
    """Return a tensor's or module's name from before peft wrapped it. A trainable copy gets its original's name."""
    return _WRAPPING.sub("", name.removeprefix(_PREFIX))


def added_tensor(name: str) -> tuple[str, str] | None:
    """Return the layer's name and the role, such as `lora_A`, of a tensor that peft added. None for other tensors."""
    found = _ADDED.fullmatch(name)
    return (found[1], found[2]) if found else None


def wrappers(model: nn.Module) -> dict[str, Any]:
    """Return the outermost modules that peft put in place of the model's own."""
    found: dict[str, Any] = {}
    last = "."
    for name, module in model.named_modules():
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) and not name.startswith(last):
            found[name], last = module, f"{name}."
    return found


def refuses(model: nn.Module, name: str) -> bool:
    """Whether peft will not adapt a layer, because a fused kernel reads its weight, as Mamba's do."""
    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, name.rpartition(".")[2])
    except ValueError:
        return True
    return False


def lost_on_loading(model: nn.Module, names: Collection[str]) -> list[str]:
    """Return the layers whose saved adapters peft would not load.

    peft renames a file's keys by transformers' rules for older checkpoints. For a few families, such as Laguna, a rule
    also matches the present name, and garbles it.
    """
    keys = {f"{_PREFIX}{name}.lora_A.weight": name for name in names}
    stored = dict.fromkeys(keys, torch.empty(1, 1))
    loaded = convert_peft_adapter_state_dict_for_transformers(model, LoraConfig(), stored)
    return [name for key, name in keys.items() if key not in loaded]


def stored_tensors(model: Any, save_embedding_layers: bool | str) -> dict[str, Tensor]:
    """Return the model's own tensor objects, by the keys that PEFT would store them under."""
    return get_peft_model_state_dict(
        model, model.state_dict(keep_vars=True), model.active_adapter, save_embedding_layers=save_embedding_layers
    )


def as_peft_would_load(model: Any, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename a file's tensors as peft does on loading, which also converts those saved with an older transformers."""
    loaded: dict[str, Tensor] = {}
    with overriding(model, load_state_dict=lambda tensors, **_: loaded.update(tensors)):
        set_peft_model_state_dict(model, dict(stored))
    return loaded


def is_replaced(name: str) -> bool:
    """Whether a tensor belongs to the unused original of a fully trained module."""
    return ".original_module." in name


def is_in_classifier(name: str) -> bool:
    """Whether a tensor of the base model's is in a head that peft saves with any adapter for its task."""
    return name.partition(".")[0] in (*CLASSIFIER_MODULE_NAMES, "qa_outputs") and ".lora_" not in name


def adapted_parameters(wrapper: nn.Module) -> list[str]:
    """Return the names of the base layer's parameters that a wrapper adapts directly, through `target_parameters`."""
    return [layer.parameter_name for layer in _nested(wrapper)]


def low_rank_factors(wrapper: nn.Module) -> Iterator[tuple[str, Tensor, Tensor, float]]:
    """Yield each adapted 3D weight's name, and the `left`, `right` and `scale` of its current LoRA update."""
    for layer in _nested(wrapper):
        if layer.disable_adapters and layer.merged:
            layer.unmerge()
        if not layer.disable_adapters and not layer.merged:
            active = [name for name in layer.active_adapters if name in layer.lora_A]
            yield from ((layer.parameter_name, *layer.get_delta_factors(name)) for name in active)


def _nested(wrapper: Any) -> Iterator[Any]:
    while isinstance(wrapper, ParamWrapper):
        yield wrapper
        wrapper = wrapper.base_layer


def is_lora(wrapper: nn.Module) -> bool:
    """Whether it is a LoRA layer, and not a wrapper that trains an entire module or some of its rows."""
    return isinstance(wrapper, LoraLayer)


def plain_lora(wrapper: Any) -> PlainLora | None:
    """Return a layer's parts if it now computes exactly `base(x) + scale * up(down(x))`, with `base` frozen."""
    if type(wrapper) is not Linear or wrapper.disable_adapters or wrapper.merged or wrapper.lora_variant:
        return None
    name, *others = wrapper.active_adapters or [""]
    if others or name not in wrapper.lora_A or type(wrapper.lora_dropout[name]) is not nn.Identity:
        return None
    parts = PlainLora(wrapper.base_layer, wrapper.lora_A[name], wrapper.lora_B[name], wrapper.scaling[name])
    if any(type(part) is not nn.Linear for part in parts[:3]) or parts.up.bias is not None:
        return None
    return None if any(parameter.requires_grad for parameter in parts.base.parameters()) else parts


def lora_parts(wrapper: Any) -> LoraParts | None:
    """Return the parts of peft's LoRA layer for a Linear. None for any other module."""
    if type(wrapper) is not Linear:
        return None
    tables = wrapper.lora_A, wrapper.lora_B, wrapper.lora_magnitude_vector
    return LoraParts(wrapper.base_layer, *(list(table.values()) for table in tables))


def lora_dropouts(wrapper: Any) -> list[nn.Module]:
    """Return the modules that drop values from the input of a layer's adapters."""
    return [each for each in wrapper.lora_dropout.values() if type(each) is nn.Dropout] if is_lora(wrapper) else []


def other_method(wrapper: Any) -> str | None:
    """Name what a wrapper computes, unless that is LoRA or DoRA on a layer, or it trains a module or some rows."""
    if isinstance(wrapper, AuxiliaryTrainingWrapper):
        return None
    if isinstance(wrapper, ParamWrapper):
        return "LoRA on target_parameters"
    if not is_lora(wrapper):
        return type(wrapper).__module__.split(".")[-2]
    variants = (type(variant).__name__ for variant in wrapper.lora_variant.values())
    return next((name for name in variants if not name.startswith("Dora")), None)


def passing_norms(magnitude: Any, through: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """Within the block, the norms of the rows of a DoRA layer's weight pass `through` a function."""
    norms_of = magnitude.get_weight_norm
    return overriding(magnitude, get_weight_norm=lambda *args, **kwargs: through(norms_of(*args, **kwargs)))


def multiply_through_base(magnitude: Any) -> None:
    """Make a DoRA layer with dropout call its base layer, where it would multiply by that layer's weight itself.

    Autograd would keep that weight until the backward pass, dequantised.
    """
    vars(magnitude)["forward"] = functools.partial(_dora_through_base, magnitude)


def _dora_through_base(magnitude: Any, x: Tensor, *, base_layer: Any, base_result: Any = None, **kwargs: Any) -> Tensor:
    forward = functools.partial(type(magnitude).forward, magnitude, x, base_layer=base_layer, **kwargs)
    if base_result is not None:
        return forward(base_result=base_result)
    with overriding(base_layer, bias=None):
        return forward(base_result=type(base_layer).forward(base_layer, x))


def copies_in(wrapper: Any) -> list[nn.Module]:
    """Return the frozen original and the trained copies of a module that trains in full."""
    return [wrapper.original_module, *wrapper.modules_to_save.values()]


def is_summed(wrapper: nn.Module) -> bool:
    """Whether merging it computes new weights, as opposed to putting trained ones in place."""
    return not isinstance(wrapper, AuxiliaryTrainingWrapper)


def is_full_copy(wrapper: nn.Module) -> bool:
    return isinstance(wrapper, ModulesToSaveWrapper)


def has_outputs_in_columns(dora_layer: Any) -> bool:
    return bool(dora_layer.lora_magnitude_vector["default"].fan_in_fan_out)


def token_ids(rows_layer: Any) -> list[int]:
    return list(rows_layer.token_indices["default"])


def check_merge(model: Any) -> None:
    """Raise peft's own error if this adapter cannot be merged."""
    model.base_model._check_merge_allowed()


def merged(wrapper: Any) -> nn.Module:
    """Return the unwrapped module, with the adapter merged into its weights. The wrapper cannot be used afterwards."""
    if hasattr(type(wrapper), "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    wrapper.merge()
    return wrapper.get_base_layer()
