"""The layers and the experts that a new adapter adapts, spelled so that peft finds those and no others."""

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

logger = logging.getLogger(__name__)

FLAG = "--lora_target_modules"
ALL_LINEAR = ("all-linear", "all")
_ADAPTABLE = (nn.Linear, Conv1D, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class LoraTargets(NamedTuple):
    modules: list[str]
    parameters: dict[str, int]
    """The experts' weights, each with the number of named projections that are fused in it."""


def choose_targets(model: Any, asked: Sequence[str], taken: list[str], rules_out_experts: str | None) -> LoraTargets:
    """`taken` are the modules that train in another way. `rules_out_experts` is a flag that suits only layers."""
    named = [name for name in asked if name not in ALL_LINEAR]
    free, usable = _free_layers(model, taken), language_modules(model)
    is_text = transformers_adapter.inner_model(model) is not None
    findings = trace_layers(model, free) if is_text else LayerTrace(set(), set())
    free = [name for name in free if name not in findings.not_linear and not peft_adapter.refuses(model, name)]
    weights = [name for name in expert_weights(model) if _owner(name) in usable and not is_inside(name, taken)]
    check_names(FLAG, named, [*free, *(alias for weight in weights for alias in aliases_of(weight))])

    working = [name for name in free if name in usable and name not in findings.idle]
    parameters = _named_experts(weights, named, working, rules_out_experts)
    for end in named:
        if matching([end], free) and not matching([end], working):
            logger.warning("%s: training on text never calls the %s layers, so they get no adapter.", FLAG, end)
    chosen = _chosen(model, asked, working)
    if not chosen and not parameters:
        raise UsageError(f"{type(model).__name__} has no linear layers to adapt. Pass {FLAG}.")

    # For some families, peft takes a layer's short name for the experts' too.
    is_default = bool(set(asked) & set(ALL_LINEAR)) or not asked
    may_reach_experts = bool(parameters) or (is_default and not rules_out_experts)
    reserved = [] if may_reach_experts else [alias for weight in weights for alias in aliases_of(weight)]
    return LoraTargets(_spelled(model, chosen, named, reserved), _spelled_experts(model, parameters))


def legacy_targets(model: Any, asked: Sequence[str], taken: list[str]) -> LoraTargets:
    """Towers and idle layers had adapters then, and a checkpoint of that time holds them."""
    named = [name for name in asked if name not in ALL_LINEAR]
    return LoraTargets(_spelled(model, _chosen(model, asked, _free_layers(model, taken)), named, ()), {})


def warn_of_frozen_experts(base: nn.Module, adapted: Collection[str], asked: Sequence[str]) -> None:
    """`adapted` are the base model's parameters that train, or that have an adapter."""
    usable = language_modules(base)
    weights = {name: weight for name, weight in expert_weights(base).items() if _owner(name) in usable}
    if not weights or weights.keys() & set(adapted):
        return
    keys = [aliases_of(name)[0].rpartition(".")[2] for name in weights]
    usual = [part for key in keys for part in (PARTS[key][0] if key == "gate_up_proj" else [key])]
    logger.warning(
        "The experts, %.0f%% of the model's parameters, get no adapter. To adapt them too, pass %s %s.",
        100 * sum(weight.numel() for weight in weights.values()) / sum(p.numel() for p in base.parameters()),
        FLAG,
        " ".join(dict.fromkeys([*(asked or ALL_LINEAR[:1]), *usual])),
    )


def embedding_names(model: Any) -> list[str]:
    """The modules with a row for each token: the input layer, then the output layer if there is one."""
    if transformers_adapter.inner_model(model) is None:
        return []
    name_of = {module: name for name, module in model.named_modules()}
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return [name_of[layer] for layer in layers if layer is not None]


def _free_layers(model: nn.Module, taken: list[str]) -> list[str]:
    modules = dict(model.named_modules())
    taken = [*taken, *_read_by_their_parents(modules)]
    return [name for name, module in modules.items() if isinstance(module, _ADAPTABLE) and not is_inside(name, taken)]


def _read_by_their_parents(modules: dict[str, nn.Module]) -> Iterator[str]:
    """Such layers of torch's and timm's are never called. In transformers' models, the probe finds them."""
    for name, module in modules.items():
        if isinstance(module, nn.MultiheadAttention):
            yield f"{name}.out_proj"
        # timm's BEiT, EVA and Swin V2.
        elif getattr(module, "q_bias", None) is not None and not getattr(module, "qkv_bias_separate", True):
            yield f"{name}.qkv"


def _chosen(model: nn.Module, asked: Sequence[str], layers: list[str]) -> list[str]:
    named = [name for name in asked if name not in ALL_LINEAR]
    chosen = matching(named, layers)
    if len(named) < len(asked) or not named:
        is_text, embeddings = transformers_adapter.inner_model(model) is not None, embedding_names(model)
        chosen += [name for name in layers if name not in embeddings and _is_usual(model.get_submodule(name), is_text)]
    return chosen


def _is_usual(module: nn.Module, is_text: bool) -> bool:
    # peft cannot copy timm's own kinds of convolution, which pad or standardise differently.
    return isinstance(module, nn.Linear | Conv1D) or (not is_text and type(module) is nn.Conv2d and module.groups == 1)


def _named_experts(weights: list[str], named: list[str], layers: list[str], ruled_out_by: str | None) -> dict[str, int]:
    """If they cannot be adapted as asked, names that fit ordinary layers too stand for those alone."""
    chosen: dict[str, int] = {}
    used: set[str] = set()
    reason = None
    for weight in weights:
        owner, _, key = weight.rpartition(".")
        used.update(end for alias in aliases_of(weight) for end in matching_ends(alias, named))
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
    if not all(matching([end], layers) for end in used):
        raise UsageError(f"{FLAG}: {reason}.")
    logger.warning("%s: only the layers outside the experts are adapted: %s.", FLAG, reason)
    return {}


def _spelled(model: nn.Module, chosen: list[str], named: list[str], reserved: Collection[str]) -> list[str]:
    """Servers such as vLLM know the short names. One that would match other modules too is spelled out."""
    others = [*({name for name, _ in model.named_modules()} - set(chosen)), *reserved]
    short = {next(iter(matching_ends(name, named)), name.rpartition(".")[2]) for name in chosen}
    exact = [end for end in short if not matching([end], others)]
    return sorted({*exact, *set(chosen).difference(matching(exact, chosen))})


def _spelled_experts(model: nn.Module, chosen: dict[str, int]) -> dict[str, int]:
    others = [name for name, _ in model.named_parameters() if name not in chosen]
    short = {name: ".".join(name.split(".")[-2:]) for name in chosen}
    exact = {end for end in set(short.values()) if not matching([end], others)}
    return {short[name] if short[name] in exact else name: count for name, count in chosen.items()}


def _owner(weight: str) -> str:
    return weight.rpartition(".")[0]
