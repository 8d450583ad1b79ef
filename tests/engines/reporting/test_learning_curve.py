"""The note at a run's end, on curves of known shapes with the noise of real ones."""

import numpy as np
import pytest

from engines.reporting.learning_curve import learning_note


def curve(loss_at, steps=200, epochs=1, noise=0.02, validation=(), seed=0):
    """`loss_at` takes the share of the summed learning rate that has been spent, under a cosine schedule."""
    rates = 1 + np.cos(np.linspace(0, np.pi, steps))
    losses = loss_at(np.cumsum(rates) / rates.sum()) * np.random.default_rng(seed).normal(1, noise, steps)
    lines = [
        {"step": step, "epoch": epochs * step / steps, "loss": loss, "learning_rate": rate}
        for step, (loss, rate) in enumerate(zip(losses, rates, strict=True), start=1)
    ]
    return lines + [{"step": step, "eval_loss": loss} for step, loss in validation]


def flat(spent):
    return 4.385 - 0.016 * spent


def straight(spent):
    return 2 - spent


def solved(spent):
    """As the classifier's sample run, which ends with every answer right."""
    return 0.05 + 1.35 / (1 + np.exp(10 * (spent - 0.55)))


def settled(spent):
    return 1 + 0.4 * np.exp(-12 * spent)


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        (flat, {}, "barely learned: its training loss"),
        (flat, {"noise": 0.3, "steps": 12}, None),
        (flat, {"steps": 9}, None),
        (flat, {"steps": 6, "epochs": 3, "noise": 0.005}, "barely learned"),
        (flat, {"validation": [(0, 4.385), (200, 4.369)]}, "its validation loss went from 4.385 to 4.369"),
        (flat, {"validation": [(0, 4.8), (200, 4.369)]}, None),
        (straight, {"epochs": 3, "validation": [(0, 2.0), (200, 1.99)]}, None),
        (straight, {}, "still improving fast"),
        (straight, {"epochs": 3, "validation": [(100, 1.2), (200, 1.05)]}, "still improving fast"),
        (straight, {"epochs": 3}, None),
        (straight, {"epochs": 3, "validation": [(200, 1.6)]}, None),
        (straight, {"epochs": 3, "validation": [(100, 1.0), (200, 1.05)]}, None),
        (solved, {}, None),
        (settled, {}, None),
        (settled, {"steps": 5000, "noise": 0.1}, None),
    ],
)
def test_only_a_flat_or_a_still_falling_curve_gets_a_note(shape, options, expected):
    for seed in range(5):
        note = learning_note(curve(shape, **options, seed=seed))
        assert note is None if expected is None else expected in note
