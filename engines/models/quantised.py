"""Replaces a model's frozen linear layers and experts with ones in 4 or 8 bits."""

import functools
import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engines.errors import UsageError
from engines.models.experts import expert_weights, make_weights_on_use
from engines.models.quantised_linear import FourBitFormat, FourBitLinear, Int8Linear, QuantisedLinear
from engines.models.weight_readers import bypassed_children

logger = logging.getLogger(__name__)

_VALUES_BETWEEN_TRIMS = 2**24
# bitsandbytes' kernels count values in 32 bits, and quantising takes an fp32 copy.
_MAX_VALUES_PER_MATRIX = 2**29


class QuantisedStack(nn.Module):
    """Holds one projection of all of a layer's experts, as the rows of one tall matrix or of a few."""

    def __init__(self, shape: torch.Size, bits: int) -> None:
        super().__init__()
        self._shape = shape
        rows, columns = shape[0] * shape[1], shape[2]
        self._rows_per_part = max(_MAX_VALUES_PER_MATRIX // columns, 1)
        heights = [min(self._rows_per_part, rows - start) for start in range(0, rows, self._rows_per_part)]
        layers = [nn.Linear(columns, height, bias=False, device="meta") for height in heights]
        self.parts: Any = nn.ModuleList(_quantised(layer, bits) for layer in layers)

    def take(self, weight: Tensor, device: torch.device) -> None:
        for part, rows in zip(self.parts, weight.flatten(0, 1).split(self._rows_per_part), strict=True):
            part.take(rows, device)

    def weight_in(self, dtype: torch.dtype) -> Tensor:
        parts = [part.weight_in(dtype) for part in self.parts]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(self._shape)


Quantised = QuantisedLinear | QuantisedStack


def frozen_linear_layers(model: Any, excluded: Iterable[nn.Module]) -> dict[str, Any]:
    """Return the linear layers that can be quantised: all frozen ones but the output layer and `excluded`."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    skipped = {part for module in (*excluded, head) if module is not None for part in module.modules()}
    # A subclass may compute something else, as a router does.
    plain = {name: layer for name, layer in model.named_modules() if type(layer) in (nn.Linear, Conv1D)}
    return {name: layer for name, layer in plain.items() if layer not in skipped and not layer.weight.requires_grad}


def frozen_expert_weights(model: nn.Module, excluded: Iterable[nn.Module]) -> dict[str, nn.Parameter]:
    skipped = {id(parameter) for module in excluded for parameter in module.parameters()}
    return {name: p for name, p in expert_weights(model).items() if id(p) not in skipped and not p.requires_grad}


def replace_layers(
    model: Any, bits: int, excluded: Iterable[nn.Module], *, skips_experts: bool = False
) -> dict[str, Quantised]:
    """Replace the frozen linear layers and experts with empty quantised ones.

    Returns the new modules, each by the name of the weight to pass to its `take`.
    """
    excluded = list(excluded)
    layers: dict[str, Quantised] = {}
    count = 0
    for name, layer in frozen_linear_layers(model, excluded).items():
        new = layers[f"{name}.weight"] = _quantised(layer, bits)
        before = count
        count += new.in_features * new.out_features
        new.trims_the_heap = count // _VALUES_BETWEEN_TRIMS > before // _VALUES_BETWEEN_TRIMS
        model.set_submodule(name, new)
    for parent in model.modules():
        if _read_by(parent):
            parent.register_forward_pre_hook(_note_dtype, with_kwargs=True)
    stacks, remark = frozen_expert_weights(model, excluded), ""
    if stacks and skips_experts:
        remark = " The experts are not, since the adapter was trained with them unquantised."
    elif stacks:
        layers |= {name: _replace_stack(model, name, bits) for name in stacks}
        count += sum(weight.numel() for weight in stacks.values())
        remark = " The experts are among them."
    if not layers:
        raise UsageError(f"--load_in_{bits}bit: only frozen linear layers can be quantised, and this model has none.")
    logger.info("%s of %s parameters are kept in %d bits.%s", f"{count:,}", f"{parameter_count(model):,}", bits, remark)
    return layers


def set_format(model: nn.Module, four_bit: FourBitFormat) -> None:
    """Call it before the layers take their weights."""
    for layer in model.modules():
        if isinstance(layer, FourBitLinear):
            layer.format = four_bit


def unpacked_experts(experts: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the experts' dequantised weights, by the attribute names that their own code reads."""
    return {name: stack.weight_in(dtype) for name, stack in getattr(experts, "quantised_weights", {}).items()}


def _quantised(layer: nn.Module, bits: int) -> QuantisedLinear:
    return FourBitLinear(layer) if bits == 4 else Int8Linear(layer)


def _read_by(parent: nn.Module) -> list[QuantisedLinear]:
    """Return the quantised layers whose `weight` their parent reads. An adapter may wrap them."""
    parts = (part for child in bypassed_children(parent).values() for part in child.modules())
    return [part for part in parts if isinstance(part, QuantisedLinear)]


def _note_dtype(parent: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
    for layer in _read_by(parent):
        layer.parents_dtype = dtype


def _replace_stack(model: nn.Module, name: str, bits: int) -> QuantisedStack:
    owner, _, key = name.rpartition(".")
    experts: Any = model.get_submodule(owner)
    if not hasattr(experts, "quantised_weights"):
        experts.quantised_weights = nn.ModuleDict()
        make_weights_on_use(experts, experts, functools.partial(unpacked_experts, experts))
    stack = experts.quantised_weights[key] = QuantisedStack(getattr(experts, key).shape, bits)
    delattr(experts, key)
    return stack


def is_packed(tensor: Tensor) -> bool:
    """Whether the tensor is a weight that the caller quantised with bitsandbytes."""
    return type(tensor).__name__ in ("Params4bit", "Int8Params")


def keep_trainable(model: nn.Module) -> None:
    """Stop a caller's 4-bit layers from repacking in evaluation on a bf16 CPU, after which they pass no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def parameter_count(model: nn.Module) -> int:
    """Count the parameters, quantised weights by their original size."""
    shapes = [getattr(getattr(p, "quant_state", None), "shape", p.shape) for p in model.parameters()]
    layers = [module for module in model.modules() if isinstance(module, QuantisedLinear)]
    return sum(torch.Size(shape).numel() for shape in shapes) + sum(m.in_features * m.out_features for m in layers)
