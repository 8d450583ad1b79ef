"""Builds the optimizer from the caller's factory, the DeepSpeed config or the settings."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from engines.errors import UsageError
from engines.optim.adafactor import ShardedAdafactor
from engines.settings import Settings, origin_of

OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer]

FACTORY_FORM = "optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-5)"

_ONLY_FOR_DEEPSPEED = ("torch_adam", "adam_w_mode", "fp32_optimizer_states", "bias_correction")
_IN_SETTINGS = ("lr", "betas", "eps", "weight_decay")
_ELEMENTWISE = ("adadelta", "adamax", "nadam", "radam", "rmsprop", "sgd")
_BITSANDBYTES = {
    "adamw_8bit": "AdamW8bit",
    "paged_adamw_8bit": "PagedAdamW8bit",
    "paged_adamw_32bit": "PagedAdamW32bit",
}
_NORM = re.compile(r"Norm(\dd|Act\dd|Gated)?$")


def from_factory(factory: OptimizerFactory, model: nn.Module, settings: Settings) -> Optimizer:
    """Call the factory, and check that its optimizer updates exactly the model's trainable parameters."""
    trainable = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
    optimizer = factory([p for p in model.parameters() if p.requires_grad])
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"the optimizer factory returned a {type(optimizer).__name__}. Its form is {FACTORY_FORM}.")
    for group in optimizer.param_groups:
        group["params"] = [p for p in group["params"] if p.requires_grad]
    optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
    updated = {id(p) for group in optimizer.param_groups for p in group["params"]}
    if updated - trainable.keys():
        raise UsageError("the optimizer factory's optimizer has parameters that are not the model's.")
    if left_out := [name for key, name in trainable.items() if key not in updated]:
        raise UsageError(
            f"the optimizer leaves out {left_out[0]}. Add that parameter, or set its requires_grad to False."
        )
    learning_rates = [group["lr"] for group in optimizer.param_groups]
    if (origin := origin_of(settings, "learning_rate")) and settings.learning_rate not in learning_rates:
        raise UsageError(
            f"{origin} is {settings.learning_rate}, but the factory's optimizer has lr={learning_rates[0]}."
        )
    return optimizer


def from_settings(model: nn.Module, settings: Settings, block: Mapping[str, Any] | None) -> Optimizer:
    """Build the optimizer that the settings name, or that `block`, a DeepSpeed config's "optimizer", does.

    Adam uses torch's fused kernels, which compute the same update as DeepSpeed's and need no compilation.
    """
    extras = dict(block.get("params", {})) if block else {}
    name = _name_in(block) if block else settings.optim
    if extras.get("bias_correction") is False:
        raise UsageError("optimizer.params.bias_correction false is not supported. Remove it.")
    optimizer_class = _optimizer_class(name)
    accepted = inspect.signature(optimizer_class).parameters
    from_flags = {
        "lr": settings.learning_rate,
        "betas": (settings.adam_beta1, settings.adam_beta2),
        "eps": settings.adam_epsilon,
    }
    is_adam = name.startswith("adam") or name in _BITSANDBYTES
    # An optimizer outside Adam's family keeps its own defaults, unless the JSON mentions the key.
    keywords = {key: value for key, value in from_flags.items() if key == "lr" or key in extras or is_adam}
    keywords |= _other_params(extras)
    if unknown := sorted(keywords.keys() - accepted.keys()):
        raise UsageError(
            f"optimizer.params.{unknown[0]} in the DeepSpeed config is not a setting of {optimizer_class.__name__}."
        )
    if name in ("adam", "adamw"):
        keywords["fused"] = True
    try:
        return optimizer_class(_decay_groups(model, settings.weight_decay), **keywords)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{optimizer_class.__name__} does not take its settings: {error}.") from error


def beyond_settings(block: Mapping[str, Any] | None, settings: Settings) -> dict[str, Any] | None:
    """Return the parts of a DeepSpeed config's "optimizer" that the settings cannot express, if any."""
    if not block:
        return None
    extras = _other_params(block.get("params", {}))
    return {"type": _name_in(block), **extras} if extras or _name_in(block) != settings.optim else None


def _other_params(params: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in params.items() if key not in (*_IN_SETTINGS, *_ONLY_FOR_DEEPSPEED)}


def _name_in(block: Mapping[str, Any]) -> str:
    name = block["type"].lower()
    return "adamw" if name == "adam" and block.get("params", {}).get("adam_w_mode", True) else name


def _optimizer_class(name: str) -> Any:
    if name in _BITSANDBYTES:
        try:
            import bitsandbytes
        except ImportError as error:
            raise UsageError(f"--optim {name} needs bitsandbytes: pip install bitsandbytes.") from error
        return getattr(bitsandbytes.optim, _BITSANDBYTES[name])
    if name == "adafactor":
        return ShardedAdafactor
    if name == "lion":
        from timm.optim import Lion

        return Lion
    if name not in ("adam", "adamw", *_ELEMENTWISE):
        raise UsageError(
            f"the DeepSpeed config's optimizer {name!r} is not supported. ZeRO partitions tensors, so an optimizer "
            "that is not element-wise would give another result on each layout. Use one of: "
            f"adam, adamw, lion, {', '.join([*_ELEMENTWISE, 'adafactor', *_BITSANDBYTES])}."
        )
    return next(getattr(torch.optim, known) for known in dir(torch.optim) if known.lower() == name and known != name)


def _decay_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    in_norms = {id(p) for m in model.modules() if _NORM.search(type(m).__name__) for p in m.parameters(recurse=False)}
    decayed: list[nn.Parameter] = []
    excluded: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            skips_decay = parameter.ndim < 2 or name.endswith("bias") or id(parameter) in in_norms
            (excluded if skips_decay else decayed).append(parameter)
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": excluded, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]
