"""The usual peak learning rate for a job, a method and a model. It is a starting point, and is not tuned."""

from typing import Any, NamedTuple

from torch import nn

# Parameters from which a model needs a lower learning rate, and the most that it should be. The one for adapters is
# that of the QLoRA paper's 33B and 65B models (Dettmers et al., 2023).
_LARGE_IN_FULL, _LARGE_WITH_ADAPTERS = (3e9, 1e-5), (30e9, 1e-4)
_FOR_CONVOLUTIONS_OR_A_HEAD = 1e-3
_MAX_NARROW_HIDDEN_SIZE = 256


class LearningRates(NamedTuple):
    """For AdamW and a model of BERT's size or a few times that."""

    full: float = 2e-5
    adapters: float = 2e-4
    narrow: float | None = 5e-4
    """For a very narrow model, in full or with adapters: Adam's best learning rate rises as the hidden size falls."""


class UsualRate(NamedTuple):
    value: float
    case: str
    """What it is usual for, as a message names that."""


def usual_learning_rate(rates: LearningRates, model: nn.Module, parameters: int, *, has_adapters: bool) -> UsualRate:
    """`parameters` is the whole model's count. The tensors of one that is sharded or quantised do not show it."""
    large, most = _LARGE_WITH_ADAPTERS if has_adapters else _LARGE_IN_FULL
    rate = rates.adapters if has_adapters else rates.full
    if _trains_only_a_head(model) and not has_adapters:
        return UsualRate(_FOR_CONVOLUTIONS_OR_A_HEAD, "training only a head")
    if parameters >= large:
        method = "LoRA on" if has_adapters else "training all of"
        return UsualRate(min(rate, most), f"{method} a model of {parameters / 1e9:.0f}B parameters")
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "get_text_config"):
        if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
            return UsualRate(_FOR_CONVOLUTIONS_OR_A_HEAD, "a convolutional network")
    elif rates.narrow and 0 < (size := getattr(config.get_text_config(), "hidden_size", 0)) <= _MAX_NARROW_HIDDEN_SIZE:
        return UsualRate(rates.narrow, f"a model with a hidden size of only {size}")
    return UsualRate(rate, "LoRA" if has_adapters else "this model")


def _trains_only_a_head(model: nn.Module) -> bool:
    """A head has a layer or two."""
    layers = [own for module in model.modules() if (own := list(module.parameters(recurse=False)))]
    return 0 < sum(any(parameter.requires_grad for parameter in own) for own in layers) <= 2 < len(layers)
