"""Reads a finished run's losses, to say if it barely learned or was still improving fast."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_MIN_STEPS = 10
_LITTLE, _CLEARLY_LEARNED = 0.03, 0.1
"""Shares of the first loss."""
_LATE_SHARE_OF_FALL = 0.15
"""A loss that falls in a straight line has 0.29 of its fall between the last two quarters; one that has settled, 0."""
_OVERFITTED = 1.1
"""The validation loss over the training loss."""


class _Mean(NamedTuple):
    value: float
    variance: float


def learning_note(lines: Sequence[Mapping[str, Any]]) -> str | None:
    """`lines` are those of metrics.jsonl. None if the curve shows neither, or is too short or noisy to tell."""
    steps = [line for line in lines if line.get("loss") is not None and "skipped" not in line]
    if len(steps) < _MIN_STEPS or not any(line.get("learning_rate") for line in steps):
        return None
    losses = np.array([line["loss"] for line in steps])
    # Neighbouring steps differ by their examples, and hardly by what was learned between them.
    noise = np.mean(np.diff(losses) ** 2) / 2

    def mean(part: np.ndarray) -> _Mean:
        return _Mean(float(part.mean()), float(noise / len(part)))

    # Much of a good run's fall can come in its first few steps.
    first, last = mean(losses[: np.clip(len(losses) // 10, 3, 20)]), mean(losses[-max(len(losses) // 4, 3) :])
    fall, scale = first.value - last.value, abs(first.value)
    validation = {line["step"]: line["eval_loss"] for line in lines if line.get("eval_loss") is not None}
    if 0 in validation and len(validation) > 1:
        # The same examples before and after tell more than the steps' own do.
        name, before, after, margin = "validation", validation[0], validation[max(validation)], 0.0
        is_flat = abs(before - min(validation.values())) < _LITTLE * abs(before) and fall < _CLEARLY_LEARNED * scale
    else:
        name, before, after, margin = "training", first.value, last.value, _margin(first, last)
        is_flat = abs(fall) < _LITTLE * scale and fall + margin < _CLEARLY_LEARNED * scale
    if is_flat:
        return (
            f"The run barely learned: its {name} loss went from {before:.3f} to {after:.3f}. Unless the model knew "
            "this data already, try a higher --learning_rate, or more steps."
        )
    # A schedule flattens every curve at its end, so progress is measured by the learning rate summed so far.
    spent = np.cumsum([line["learning_rate"] for line in steps])
    *_, third, fourth = np.split(losses, np.searchsorted(spent, spent[-1] * np.array([0.25, 0.5, 0.75])))
    if not len(third) or not len(fourth) or not _generalises(steps[-1], last.value, list(validation.values())):
        return None
    earlier, later = mean(third), mean(fourth)
    late_fall = earlier.value - later.value
    if fall > 0 and late_fall > max(_LATE_SHARE_OF_FALL * fall, _margin(earlier, later)):
        return (
            f"The run was still improving fast: its training loss fell from {earlier.value:.3f} to {later.value:.3f} "
            f"after step {steps[-len(third) - len(fourth)]['step']:,}. More epochs or a higher --learning_rate would "
            "likely give a better model."
        )
    return None


def _margin(one: _Mean, other: _Mean) -> float:
    """Two standard errors of the difference."""
    return 2 * math.sqrt(one.variance + other.variance)


def _generalises(last_step: Mapping[str, Any], training_loss: float, validation: Sequence[float]) -> bool:
    """After the first epoch, the training loss also falls because examples are memorised."""
    if validation and validation[-1] > min(validation):
        return False
    if last_step.get("epoch", math.inf) <= 1:
        return True
    return bool(validation) and validation[-1] <= _OVERFITTED * training_loss
