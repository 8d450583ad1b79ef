"""Reads a finished run's losses, to say if it barely learned or was still improving fast."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_MIN_STEPS = 10
# Much of a good run's fall can come in its first few steps, so its start is judged by no more than these.
_MAX_FIRST_STEPS = 20
_LITTLE, _CLEARLY_LEARNED, _ALMOST_SOLVED = 0.03, 0.1, 0.2
"""Shares of the first loss."""
_LATE_SHARE_OF_FALL = 0.15
"""A loss that falls in a straight line has 0.29 of its fall between the last two quarters; one that has settled, 0."""
_OVERFITTED = 1.1
"""The validation loss over the training loss."""

Lines = Sequence[Mapping[str, Any]]


class _Fall(NamedTuple):
    before: float
    after: float
    margin: float = 0.0
    """Two standard errors of its size, if the two losses are those of different examples."""

    @property
    def size(self) -> float:
        return self.before - self.after


def learning_note(lines: Lines) -> str | None:
    """`lines` are those of metrics.jsonl. None if the curve shows neither, or is too short or noisy to tell."""
    steps = [line for line in lines if line.get("loss") is not None and "skipped" not in line]
    if not any(line.get("learning_rate") for line in steps):
        return None
    validation = {line["step"]: line["eval_loss"] for line in lines if line.get("eval_loss") is not None}
    fall = _training_fall(steps)
    name, judged = "training", fall
    if 0 in validation and len(validation) > 1:
        name, judged = "validation", _Fall(validation[0], min(loss for step, loss in validation.items() if step))
    # If only the training loss fell, the run overfitted, and a higher rate or more steps would make that worse.
    has_fitted = fall is not None and fall.size - fall.margin > _CLEARLY_LEARNED * abs(fall.before)
    if judged is not None and _is_flat(judged) and not has_fitted:
        return (
            f"The run barely learned: its {name} loss went from {judged.before:.3f} to {judged.after:.3f}. Unless the "
            "model knew this data already, try a higher --learning_rate, or more steps."
        )
    if fall is None or fall.size <= 0 or not _generalises(steps[-1], fall.after, list(validation.values())):
        return None
    late = _late_fall(steps)
    has_room = fall.after > _ALMOST_SOLVED * fall.before
    if has_room and late is not None and late.size > max(_LATE_SHARE_OF_FALL * fall.size, late.margin):
        return (
            f"The run was still improving fast: its training loss fell from {late.before:.3f} to {late.after:.3f} in "
            "its later part. More epochs or a higher --learning_rate would likely give a better model."
        )
    return None


def _is_flat(fall: _Fall) -> bool:
    scale = abs(fall.before)
    return abs(fall.size) < _LITTLE * scale and fall.size + fall.margin < _CLEARLY_LEARNED * scale


def _training_fall(steps: Lines) -> _Fall | None:
    losses, epochs = np.array([line["loss"] for line in steps]), np.array([line.get("epoch", 0) for line in steps])
    first, last = (losses[np.ceil(epochs) == number] for number in (1, math.floor(epochs[-1])))
    if epochs[-1] >= 2 and 0 < len(first) <= _MAX_FIRST_STEPS and len(last):
        # Complete epochs have the same examples, so even a few steps tell.
        return _Fall(first.mean(), last.mean())
    if len(losses) < _MIN_STEPS:
        return None
    start, end = np.clip(len(losses) // 10, 3, _MAX_FIRST_STEPS), max(len(losses) // 4, 3)
    return _between(losses[:start], losses[-end:], losses)


def _late_fall(steps: Lines) -> _Fall | None:
    """Between the last two quarters of the summed learning rate: by steps, a schedule flattens every curve's end."""
    losses, spent = np.array([line["loss"] for line in steps]), np.cumsum([line["learning_rate"] for line in steps])
    _, third, fourth = np.split(losses, np.searchsorted(spent, spent[-1] * np.array([0.5, 0.75])))
    return _between(third, fourth, losses) if len(steps) >= _MIN_STEPS and len(third) and len(fourth) else None


def _between(earlier: np.ndarray, later: np.ndarray, losses: np.ndarray) -> _Fall:
    # Neighbouring steps differ by their examples, and hardly by what was learned between them.
    variance = np.mean(np.diff(losses) ** 2) / 2
    return _Fall(earlier.mean(), later.mean(), 2 * math.sqrt(variance / len(earlier) + variance / len(later)))


def _generalises(last_step: Mapping[str, Any], training_loss: float, validation: Sequence[float]) -> bool:
    """After the first epoch, the training loss also falls because examples are memorised."""
    if validation and validation[-1] > min(validation):
        return False
    if last_step.get("epoch", math.inf) <= 1:
        return True
    return bool(validation) and validation[-1] <= _OVERFITTED * training_loss
