"""Chooses the layers and experts that a new adapter targets, and names them so that peft matches exactly those."""

import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from engines.errors import UsageError
from engines.models import transformers_adapter
from engines.models.adapters import peft_adapter
from engines.models.adapters.names import PARTS, aliases_of, check_names, is_inside, matching, matching_ends
from engines.models.adapters.tracing import LayerTrace, trace_layers
from engines.models.experts import expert_weights
from engines.models.multimodal import language_modules
from engines.models.weight_readers import bypassed_children

logger = logging.getLogger(__name__)

FLAG = "--lora_target_modules"
ALL_LINEAR = ("all-linear", "all")
_ADAPTABLE = (nn.Linear, Conv1D, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class LoraTargets(NamedTuple):
    modules: list[str]
    parameters: dict[str, int]
    """The experts' weights, each with the number of named projections that are fused in it."""


def choose_targets(model: Any, asked: Sequence[str], taken: list[str], rules_out_experts: str | None) -> LoraTargets:
    """Choose what to adapt.

    `taken` names the modules that train in another way. `rules_out_experts` is a flag in use that fused experts do not
    support.
    """
    named = [name for name in asked if name not in ALL_LINEAR]
    free, usable = _free_layers(model, taken), language_modules(model)
    is_text = transformers_adapter.inner_model(model) is not None
    trace = trace_layers(model, free) if is_text else LayerTrace(set(), set())
    free = [name for name in free if name not in trace.not_linear and not peft_adapter.refuses(model, name)]
    weights = [name for name in expert_weights(model) if _owner(name) in usable and not is_inside(name, taken)]
    check_names(FLAG, named, [*free, *(alias for weight in weights for alias in aliases_of(weight))])

    working = [name for name in free if name in usable and name not in trace.unused]
    parameters = _named_experts(weights, named, working, rules_out_experts)
    for suffix in named:
        if matching([suffix], free) and not matching([suffix], working):
            logger.warning("%s: training on text does not use the %s layers, so they get no adapter.", FLAG, suffix)
    if is_text:
        working = _without_bypassed(model, working, named)
    chosen = _chosen(model, asked, working)
    if is_text:
        chosen = _loadable(model, chosen)
    if not chosen and not parameters:
        raise UsageError(f"{type(model).__name__} has no linear layers to adapt. Pass {FLAG}.")

    # For some families, peft takes a layer's short name for the experts' too.
    is_default = bool(set(asked) & set(ALL_LINEAR)) or not asked
    may_reach_experts = bool(parameters) or (is_default and not rules_out_experts)
    reserved = [] if may_reach_experts else [alias for weight in weights for alias in aliases_of(weight)]
    return LoraTargets(_module_patterns(model, chosen, named, reserved), _expert_patterns(model, parameters))


def legacy_targets(model: Any, asked: Sequence[str], taken: list[str]) -> LoraTargets:
    """Choose as the first release did, whose checkpoints also hold adapters for towers and unused layers."""
    named = [name for name in asked if name not in ALL_LINEAR]
    return LoraTargets(_module_patterns(model, _chosen(model, asked, _free_layers(model, taken)), named, ()), {})


def warn_of_frozen_experts(base: nn.Module, adapted: Collection[str], asked: Sequence[str]) -> None:
    """Warn if no expert trains. `adapted` names the base model's parameters that train or have an adapter."""
    usable = language_modules(base)
    weights = {name: weight for name, weight in expert_weights(base).items() if _owner(name) in usable}
    if not weights or weights.keys() & set(adapted):
        return
    usual: list[str] = []
    for name in weights:
        key = aliases_of(name)[0].rpartition(".")[2]
        if key == "gate_up_proj":
            usual += PARTS[key][0]
        else:
            usual.append(key)
    logger.warning(
        "The experts, %.0f%% of the model's parameters, get no adapter. To adapt them too, pass %s %s.",
        100 * sum(weight.numel() for weight in weights.values()) / sum(p.numel() for p in base.parameters()),
        FLAG,
        " ".join(dict.fromkeys([*(asked or ALL_LINEAR[:1]), *usual])),
    )


def embedding_names(model: Any) -> list[str]:
    """Return the names of the input embeddings and, if there is one, of the output layer."""
    if transformers_adapter.inner_model(model) is None:
        return []
    name_of = {module: name for name, module in model.named_modules()}
    layers = transformers_adapter.input_embeddings(model), model.get_output_embeddings()
    return [name_of[layer] for layer in layers if layer is not None]


def _free_layers(model: nn.Module, taken: list[str]) -> list[str]:
    modules = dict(model.named_modules())
    taken = [*taken, *_read_by_their_parents(modules)]
    return [name for name, module in modules.items() if isinstance(module, _ADAPTABLE) and not is_inside(name, taken)]


def _read_by_their_parents(modules: dict[str, nn.Module]) -> Iterator[str]:
    """Yield the torch and timm layers that are never called. `trace_layers` finds those of transformers' models."""
    for name, module in modules.items():
        if isinstance(module, nn.MultiheadAttention):
            yield f"{name}.out_proj"
        # timm's BEiT, EVA and Swin V2.
        elif getattr(module, "q_bias", None) is not None and not getattr(module, "qkv_bias_separate", True):
            yield f"{name}.qkv"


def _without_bypassed(model: nn.Module, layers: list[str], named: list[str]) -> list[str]:
    """Leave out the layers that are called on a CPU but that a fused kernel may bypass, unless they are `named`."""
    bypassed = {child for parent in model.modules() for child in bypassed_children(parent).values()}
    doubtful = [name for name in layers if model.get_submodule(name) in bypassed]
    for suffix in named:
        if matching([suffix], doubtful):
            logger.warning(
                "%s: the model may pass the weight of its %s layers to a fused kernel, such as mamba_ssm's. Wherever "
                "that kernel runs, their adapters learn nothing.",
                FLAG,
                suffix,
            )
    left_out = set(doubtful).difference(matching(named, doubtful))
    return [name for name in layers if name not in left_out]


def _loadable(model: nn.Module, layers: list[str]) -> list[str]:
    """Leave out the layers whose adapters would train here, and then be missing when peft loads the folder."""
    lost = peft_adapter.lost_on_loading(model, layers)
    if not lost:
        return layers
    if len(lost) == len(layers):
        raise UsageError(
            f"peft cannot load an adapter for {type(model).__name__}, since it renames the saved tensors wrongly. "
            f"That holds for every layer that would be adapted, such as {lost[0]}. Train without --use_peft."
        )
    logger.warning("%d layers, such as %s, get no adapter, since peft could not load it again.", len(lost), lost[0])
    return [name for name in layers if name not in lost]


def _chosen(model: nn.Module, asked: Sequence[str], layers: list[str]) -> list[str]:
    named = [name for name in asked if name not in ALL_LINEAR]
    chosen = matching(named, layers)
    if len(named) < len(asked) or not named:
        is_text, embeddings = transformers_adapter.inner_model(model) is not None, embedding_names(model)
        chosen += [
            name for name in layers if name not in embeddings and _is_default_target(model.get_submodule(name), is_text)
        ]
    return chosen


def _is_default_target(module: nn.Module, is_text: bool) -> bool:
    # peft cannot copy timm's own kinds of convolution, which pad or standardise differently.
    return isinstance(module, nn.Linear | Conv1D) or (not is_text and type(module) is nn.Conv2d and module.groups == 1)


def _named_experts(weights: list[str], named: list[str], layers: list[str], ruled_out_by: str | None) -> dict[str, int]:
    """Return the experts' weights that `named` selects.

    If those cannot be adapted as asked, names that also match ordinary layers select only the layers.
    """
    chosen: dict[str, int] = {}
    used: set[str] = set()
    reason = None
    for weight in weights:
        owner, _, key = weight.rpartition(".")
        used.update(suffix for alias in aliases_of(weight) for suffix in matching_ends(alias, named))
        if matching(named, aliases_of(weight)[:1]):
            chosen[weight] = 1
        for parts in PARTS.get(key, ()):
            found = matching(named, [f"{owner}.{part}" for part in parts])
            if len(found) == len(parts):
                chosen[weight] = len(parts)
            elif found and weight not in chosen:
                reason = f"the experts' {' and '.join(parts)} are fused into one weight, so name both or neither"
    if chosen and ruled_out_by:
        reason = f"peft cannot adapt fused experts with {ruled_out_by}, so leave that flag out or do not name them"
    if reason is None:
        return chosen
    if not all(matching([suffix], layers) for suffix in used):
        raise UsageError(f"{FLAG}: {reason}.")
    logger.warning("%s: only the layers outside the experts are adapted: %s.", FLAG, reason)
    return {}


def _module_patterns(model: nn.Module, chosen: list[str], named: list[str], reserved: Collection[str]) -> list[str]:
    """Return short names, which servers such as vLLM know, or full names where a short one would match too much."""
    others = [*({name for name, _ in model.named_modules()} - set(chosen)), *reserved]
    short = {next(iter(matching_ends(name, named)), name.rpartition(".")[2]) for name in chosen}
    exact = [suffix for suffix in short if not matching([suffix], others)]
    return sorted({*exact, *set(chosen).difference(matching(exact, chosen))})


def _expert_patterns(model: nn.Module, chosen: dict[str, int]) -> dict[str, int]:
    others = [name for name, _ in model.named_parameters() if name not in chosen]
    short = {name: ".".join(name.split(".")[-2:]) for name in chosen}
    exact = {suffix for suffix in set(short.values()) if not matching([suffix], others)}
    return {short[name] if short[name] in exact else name: count for name, count in chosen.items()}


def _owner(weight: str) -> str:
    return weight.rpartition(".")[0]
