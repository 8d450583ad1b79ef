"""The choice of a preference loss, and its hyperparameters. Jobs declare flags with it, so it imports no torch."""

from dataclasses import dataclass
from typing import Literal

from engines.errors import UsageError
from engines.options import check_options, option

LossType = Literal["sigmoid", "ipo", "robust", "hinge", "sigmoid_norm", "apo_zero", "sft", "simpo", "orpo", "kto"]

_GROUP = "preference loss"
_WITHOUT_REFERENCE = {"sft", "simpo", "orpo"}
_BETA, _SIMPO_BETA = 0.1, 2.0
_ONLY_FOR = {
    "label_smoothing": "robust",
    "simpo_gamma": "simpo",
    "desirable_weight": "kto",
    "undesirable_weight": "kto",
}


@dataclass(frozen=True, kw_only=True)
class PreferenceOptions:
    loss_type: tuple[LossType, ...] = option(("sigmoid",), "The loss, or several whose sum is minimised.", group=_GROUP)
    loss_weights: tuple[float, ...] | None = option(
        None, "A weight for each --loss_type. Default: 1 each.", group=_GROUP, at_least=0
    )
    beta: float | None = option(None, "The scale of the rewards. Default: 0.1, or 2 for simpo.", group=_GROUP, above=0)
    label_smoothing: float = option(
        0.0, "For robust: the probability that a pair's label is wrong.", group=_GROUP, at_least=0, below=0.5
    )
    simpo_gamma: float | None = option(
        None, "For simpo: the reward margin to aim for. Default: half of --beta.", group=_GROUP, at_least=0
    )
    desirable_weight: float = option(1.0, "For kto: the weight of a good example.", group=_GROUP, at_least=0)
    undesirable_weight: float = option(1.0, "For kto: the weight of a bad example.", group=_GROUP, at_least=0)
    disable_dropout: bool = option(True, "Switch off all dropout, the adapters' too.", group=_GROUP)

    def __post_init__(self) -> None:
        check_options(self)
        names = self.loss_type
        if not names or len(set(names)) < len(names):
            raise UsageError(f"--loss_type must name at least one loss, and each only once, not {list(names)}.")
        if self.loss_weights is not None and len(self.loss_weights) != len(names):
            raise UsageError(
                f"--loss_weights has {len(self.loss_weights)} numbers, and --loss_type {len(names)} names. "
                "Give one weight for each loss."
            )
        if not any(self.weights.values()):
            raise UsageError("--loss_weights are all 0, so there is nothing to learn.")
        if self.is_unpaired and len(names) > 1:
            raise UsageError("--loss_type kto trains on single answers, so it cannot be added to a loss on pairs.")
        if self.beta is None and "simpo" in names and set(names) - {"simpo", "sft"}:
            raise UsageError(f"simpo's default beta is {_SIMPO_BETA:g}, and the other losses' is {_BETA}. Pass --beta.")
        for flag, loss in _ONLY_FOR.items():
            if loss not in names and getattr(self, flag) != getattr(PreferenceOptions, flag):
                raise UsageError(f"--{flag} has an effect only with --loss_type {loss}. Add that, or leave it out.")

    @property
    def is_unpaired(self) -> bool:
        """Whether an example is one answer with a label, and not a pair."""
        return "kto" in self.loss_type

    @property
    def needs_reference(self) -> bool:
        return not _WITHOUT_REFERENCE.issuperset(self.loss_type)

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each loss, by its name."""
        return dict(zip(self.loss_type, self.loss_weights or [1.0] * len(self.loss_type), strict=True))

    @property
    def resolved_beta(self) -> float:
        if self.beta is not None:
            return self.beta
        return _SIMPO_BETA if "simpo" in self.loss_type else _BETA

    @property
    def resolved_gamma(self) -> float:
        return self.resolved_beta / 2 if self.simpo_gamma is None else self.simpo_gamma
