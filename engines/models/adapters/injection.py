"""Puts peft's layers into a model, and quantises what stays frozen."""

import copy
import functools
from collections.abc import Iterable
from typing import Any

import torch
from peft import get_peft_model
from torch import Tensor, nn

from engines.errors import UsageError
from engines.models import quantised
from engines.models.adapters import peft_adapter
from engines.models.experts import expert_weights, is_experts, make_weights_on_use
from engines.models.heads import head_modules
from engines.models.overriding import overriding
from engines.models.quantised_linear import QuantisedLinear


def with_adapter(model: nn.Module, config: Any) -> Any:
    """Add the adapter to `model`, in place. On the meta device, the adapter's tensors get no values either."""
    given, config = getattr(config, "target_modules", None), copy.deepcopy(config)
    config.inference_mode, config.base_model_name_or_path = False, None
    has_experts = bool(expert_weights(model))
    is_empty = all(p.is_meta for p in model.parameters())
    try:
        with torch.random.fork_rng(devices=[]):
            # Some methods use random values that they do not save, and all ranks must get the same ones.
            torch.default_generator.manual_seed(0)
            adapted = get_peft_model(model, config, low_cpu_mem_usage=is_empty and has_experts)
    except (NotImplementedError, TypeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"peft cannot put this adapter on {type(model).__name__}: {cause}") from error
    if has_experts and isinstance(given, list | set):
        # peft shortens a long list to suffixes, which on the next load may match the experts too.
        config.target_modules = set(given)
    # peft keeps the trained rows' initial values in a buffer, which only unmerging reads.
    for module in adapted.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    for wrapper in peft_adapter.wrappers(adapted).values():
        if _adapts_only_stacks(wrapper):
            make_weights_on_use(wrapper, wrapper.get_base_layer(), functools.partial(_adapted_experts, wrapper))
    return adapted


def unquantised_modules(model: Any) -> list[nn.Module]:
    """Return the modules that are never quantised, because peft trains them or reads their weights directly."""
    inner = model.get_base_model()
    # peft keeps a frozen original beside a head that trains.
    excluded = [inner.get_submodule(name) for name in head_modules(inner)]
    for wrapper in peft_adapter.wrappers(model).values():
        is_pefts_own = peft_adapter.adapted_parameters(wrapper) and not _adapts_only_stacks(wrapper)
        if is_pefts_own or not peft_adapter.is_lora(wrapper):
            excluded.append(wrapper)
    return excluded


def quantise(model: Any, bits: int, stored: Iterable[str], *, skips_experts: bool) -> dict[str, quantised.Quantised]:
    """Quantise the frozen layers, except for those with a tensor in `stored`, which the adapter's folder holds."""
    owners = [model.get_submodule(name.rpartition(".")[0]) for name in stored if name.endswith(".weight")]
    layers = quantised.replace_layers(model, bits, [*unquantised_modules(model), *owners], skips_experts=skips_experts)
    for parts in filter(None, map(peft_adapter.lora_parts, peft_adapter.wrappers(model).values())):
        if isinstance(parts.base, QuantisedLinear):
            for magnitude in parts.magnitudes:
                peft_adapter.multiply_through_base(magnitude)
    return layers


def adapted_base_parameters(model: nn.Module) -> set[str]:
    """Return the base model's names of the trainable parameters and of those in `target_parameters`."""
    names = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for owner, wrapper in peft_adapter.wrappers(model).items():
        names.update(f"{owner}.{key}" for key in peft_adapter.adapted_parameters(wrapper))
    return set(map(peft_adapter.base_name, names))


def _adapts_only_stacks(wrapper: Any) -> bool:
    keys = peft_adapter.adapted_parameters(wrapper)
    if not keys or not is_experts(experts := wrapper.get_base_layer()):
        return False
    return all(getattr(experts, key).ndim == 3 for key in keys)


def _adapted_experts(wrapper: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the experts' weights with the LoRA update added.

    peft's own code needs the weights as parameters, and keeps every layer's sum for the backward pass.
    """
    experts = wrapper.get_base_layer()
    weights = quantised.unpacked_experts(experts, dtype)
    with overriding(experts, **weights):
        for key, left, right, scale in peft_adapter.low_rank_factors(wrapper):
            weights[key] = torch.baddbmm(weights.get(key, getattr(experts, key)), left, right, alpha=scale)
    return weights
