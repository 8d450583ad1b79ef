"""All that depends on how peft nests and names its modules. The tests in tests/adapters fail if that changes."""

import re
from typing import Any, NamedTuple

from peft.tuners.lora import Linear, LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import nn

_PREFIX = "base_model.model."
_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.default|token_adapter)(?=\.|$)")
_ADDED = re.compile(r"(.+)\.(lora_\w+|trainable_tokens_delta)\.default(\.\w+)?")


class PlainLora(NamedTuple):
    base: nn.Linear
    down: nn.Linear
    up: nn.Linear
    scale: float


def base_name(name: str) -> str:
    """The name that a tensor or a module had before peft wrapped it. A trainable copy has its original's."""
    return _WRAPPING.sub("", name.removeprefix(_PREFIX))


def added_tensor(name: str) -> tuple[str, str] | None:
    """For a tensor that peft added: its layer's name, and its role there, such as `lora_A`."""
    found = _ADDED.fullmatch(name)
    return (found[1], found[2]) if found else None


def wrappers(model: nn.Module) -> dict[str, Any]:
    """The outermost modules that peft put in place of the model's own."""
    found: dict[str, Any] = {}
    last = "."
    for name, module in model.named_modules():
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) and not name.startswith(last):
            found[name], last = module, f"{name}."
    return found


def is_lora(wrapper: nn.Module) -> bool:
    """As opposed to a wrapper that trains a whole module, or some rows of one."""
    return isinstance(wrapper, LoraLayer)


def plain_lora(wrapper: Any) -> PlainLora | None:
    """A layer's parts, if it now computes `base(x) + scale * up(down(x))` and no more, with `base` frozen."""
    if type(wrapper) is not Linear or wrapper.disable_adapters or wrapper.merged or wrapper.lora_variant:
        return None
    name, *others = wrapper.active_adapters or [""]
    if others or name not in wrapper.lora_A or type(wrapper.lora_dropout[name]) is not nn.Identity:
        return None
    parts = PlainLora(wrapper.base_layer, wrapper.lora_A[name], wrapper.lora_B[name], wrapper.scaling[name])
    if any(type(part) is not nn.Linear for part in parts[:3]) or parts.up.bias is not None:
        return None
    return None if any(parameter.requires_grad for parameter in parts.base.parameters()) else parts


def is_whole_copy(wrapper: nn.Module) -> bool:
    return isinstance(wrapper, ModulesToSaveWrapper)


def has_outputs_in_columns(dora_layer: Any) -> bool:
    return bool(dora_layer.lora_magnitude_vector["default"].fan_in_fan_out)


def token_ids(rows_layer: Any) -> list[int]:
    return list(rows_layer.token_indices["default"])


def merged(wrapper: Any) -> nn.Module:
    """The model's own kind of module, with what the wrapper learned in its weights. The wrapper is used up."""
    if hasattr(type(wrapper), "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    wrapper.merge()
    return wrapper.get_base_layer()
