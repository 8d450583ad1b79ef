"""The preference losses and their metrics, as functions of each answer's log-probability."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from engines.objectives.preference.options import PreferenceOptions

# Two fp32 passes of one model agree to about this fraction of a log-probability, whatever their batches.
_ROUNDING = 1e-6
# The odds of a certain answer would be infinite.
_HIGHEST_LOG_PROBABILITY = -1e-12


class Scores(NamedTuple):
    """A float64 value for each example. A `logps` is a sum over tokens.

    For KTO, `chosen` is the example's own answer, good or bad, and `rejected` is its partner's.
    """

    chosen_logps: Tensor
    rejected_logps: Tensor
    prompt_logps: Tensor
    chosen_tokens: Tensor
    rejected_tokens: Tensor
    prompt_tokens: Tensor
    ref_chosen_logps: Tensor
    ref_rejected_logps: Tensor
    is_good: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Scores":
        return cls(*rows.unbind(dim=1))

    @property
    def log_ratios(self) -> tuple[Tensor, Tensor]:
        return self.chosen_logps - self.ref_chosen_logps, self.rejected_logps - self.ref_rejected_logps

    @property
    def mean_logps(self) -> tuple[Tensor, Tensor]:
        return self.chosen_logps / self.chosen_tokens, self.rejected_logps / self.rejected_tokens


class StepMeans(NamedTuple):
    """Means over the examples of a whole step, on all ranks. They are all that couples one example to another."""

    chosen_tokens: Tensor | float
    prompt_tokens: Tensor | float
    rejected_log_ratio: Tensor | float

    @classmethod
    def of(cls, scores: Scores) -> "StepMeans":
        return cls(scores.chosen_tokens.mean(), scores.prompt_tokens.mean(), scores.log_ratios[1].detach().mean())

    @property
    def kl(self) -> Tensor:
        """KTO's estimate of the divergence from the reference."""
        return torch.as_tensor(self.rejected_log_ratio, dtype=torch.float64).clamp(min=0)


def losses(options: PreferenceOptions, scores: Scores, means: StepMeans) -> Tensor:
    """Return a value for each example. Their mean over the step is its loss."""
    terms = [weight * _term(name, options, scores, means) for name, weight in options.weights.items()]
    return torch.stack(terms).sum(dim=0)


def metrics(options: PreferenceOptions, scores: Scores) -> dict[str, float]:
    """Return the metrics of a whole step or evaluation, under TRL's names."""
    means = StepMeans.of(scores)
    values = _unpaired_metrics(options, scores, means) if options.is_unpaired else _paired_metrics(options, scores)
    if "orpo" in options.loss_type:
        log_odds = _log_odds(scores)
        values |= {"nll_loss": _text_nll(scores, means), "log_odds_ratio": logsigmoid(log_odds)}
        values["log_odds_chosen"] = log_odds
    elif "sft" in options.loss_type:
        values["nll_loss"] = _term("sft", options, scores, means)
    return {name: float(value.mean()) for name, value in values.items()}


def _term(name: str, options: PreferenceOptions, scores: Scores, means: StepMeans) -> Tensor:
    beta, (chosen, rejected) = options.resolved_beta, scores.log_ratios
    margin = beta * (chosen - rejected)
    match name:
        case "sigmoid":
            return -logsigmoid(margin)
        case "robust":
            noise = options.label_smoothing
            return (noise * logsigmoid(-margin) - (1 - noise) * logsigmoid(margin)) / (1 - 2 * noise)
        case "hinge":
            return (1 - margin).relu()
        case "apo_zero":
            return (-beta * chosen).sigmoid() + (beta * rejected).sigmoid()
        case "ipo":
            return (chosen / scores.chosen_tokens - rejected / scores.rejected_tokens - 1 / (2 * beta)).square()
        case "sigmoid_norm":
            return -logsigmoid(beta * (chosen / scores.chosen_tokens - rejected / scores.rejected_tokens))
        case "sft":
            return -scores.chosen_logps / means.chosen_tokens
        case "simpo":
            return -logsigmoid(beta * torch.sub(*scores.mean_logps) - options.resolved_gamma)
        case "orpo":
            return _text_nll(scores, means) - beta * logsigmoid(_log_odds(scores))
        case "kto":
            gain = beta * (chosen - means.kl)
            good, bad = options.desirable_weight * (-gain).sigmoid(), options.undesirable_weight * gain.sigmoid()
            return torch.where(scores.is_good.bool(), good, bad)
    raise ValueError(f"there is no loss called {name}")


def _text_nll(scores: Scores, means: StepMeans) -> Tensor:
    return -(scores.prompt_logps + scores.chosen_logps) / (means.prompt_tokens + means.chosen_tokens)


def _log_odds(scores: Scores) -> Tensor:
    chosen, rejected = (logps.clamp(max=_HIGHEST_LOG_PROBABILITY) for logps in scores.mean_logps)
    return (chosen - (-chosen.expm1()).log()) - (rejected - (-rejected.expm1()).log())


def _paired_metrics(options: PreferenceOptions, scores: Scores) -> dict[str, Tensor]:
    is_per_token = not options.needs_reference and options.loss_type != ("sft",)
    logps = scores.mean_logps if is_per_token else (scores.chosen_logps, scores.rejected_logps)
    chosen, rejected = scores.log_ratios if options.needs_reference else scores.mean_logps
    # At the first step every pair is a tie, which counts as wrong. Rounding must not decide it.
    tie = _ROUNDING * (scores.ref_chosen_logps.abs() + scores.ref_rejected_logps.abs())
    beta = options.resolved_beta
    return {
        "rewards/chosen": beta * chosen,
        "rewards/rejected": beta * rejected,
        "rewards/margins": beta * (chosen - rejected),
        "rewards/accuracies": (chosen - rejected > tie).double(),
        "logps/chosen": logps[0],
        "logps/rejected": logps[1],
    }


def _unpaired_metrics(options: PreferenceOptions, scores: Scores, means: StepMeans) -> dict[str, Tensor]:
    """A step with no good example has no `chosen` metrics, and one with no bad example no `rejected` ones."""
    rewards, is_good = options.resolved_beta * scores.log_ratios[0], scores.is_good.bool()
    values = {"kl": means.kl}
    for name, members in (("chosen", is_good), ("rejected", ~is_good)):
        if members.any():
            values |= {f"rewards/{name}": rewards[members], f"logps/{name}": scores.chosen_logps[members]}
    if is_good.any() and not is_good.all():
        values["rewards/margins"] = rewards[is_good].mean() - rewards[~is_good].mean()
    return values
