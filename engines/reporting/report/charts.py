"""Turns a metric's values by step into the coordinates of an SVG line chart."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

WIDTH, HEIGHT = 520, 250
LEFT, RIGHT, TOP, BOTTOM = 58, 505, 10, 222

_MAX_POINTS = 300
_MAX_DOTS = 60
_LOGARITHMIC_FROM = 100

Points = Sequence[tuple[int, float]]


class Dot(NamedTuple):
    x: float
    y: float
    step: int
    value: float


class Line(NamedTuple):
    run: int
    mean: str
    band: str
    """If a point averages many steps: the outline of their minimum and maximum, so that no spike is hidden."""
    dots: list[Dot]
    is_second: bool
    """Whether it is the run's second line on this chart, which is drawn in another style."""


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x: Callable[[float], float]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(
    title: str,
    series: Mapping[int, Points],
    last_step: int,
    *,
    second: Mapping[int, Points] | None = None,
    from_zero: bool = False,
) -> Chart:
    """Lay out a chart. `series` has the points of each run, by its index, and `second` those of another metric."""
    lines = [(run, points, False) for run, points in series.items()]
    lines += [(run, points, True) for run, points in (second or {}).items()]
    values = [value for _, points, _ in lines for _, value in points]
    low, high = min(values), max(values)
    is_logarithmic = not from_zero and low > 0 and high / low >= _LOGARITHMIC_FROM
    ticks = _powers_of_ten(low, high) if is_logarithmic else _round_numbers(min(low, 0) if from_zero else low, high)
    scale: Callable[[float], float] = math.log if is_logarithmic else float
    bottom, top = scale(ticks[0]), scale(ticks[-1])

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * (scale(value) - bottom) / (top - bottom), 1)

    steps = [step for step in _round_numbers(0, last_step) if step <= last_step and step.is_integer()]
    return Chart(
        f"{title} (logarithmic)" if is_logarithmic else title,
        [_line(*line, x, y) for line in lines],
        x,
        [(x(step), f"{step:,.0f}") for step in steps],
        [(y(tick), f"{tick:,.6g}") for tick in ticks],
    )


def _line(run: int, points: Points, is_second: bool, x: Callable[[float], float], y: Callable[[float], float]) -> Line:
    groups = np.array_split(np.array(points, dtype=float), min(len(points), _MAX_POINTS))

    def outline(of: Callable[[np.ndarray], float]) -> list[str]:
        return [f"{x(group[:, 0].mean())},{y(of(group[:, 1]))}" for group in groups]

    band = [*outline(np.max), *reversed(outline(np.min))] if len(points) > _MAX_POINTS else []
    dots = [Dot(x(step), y(value), step, value) for step, value in points] if len(points) <= _MAX_DOTS else []
    return Line(run, " ".join(outline(np.mean)), " ".join(band), dots, is_second)


def _round_numbers(low: float, high: float) -> list[float]:
    """Return about five evenly spaced round numbers that cover the range from `low` to `high`."""
    if math.isclose(low, high, rel_tol=1e-5):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if low else (0, 1)
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= high - low)
    return [float(gap * number) for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _powers_of_ten(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), min(math.ceil(math.log10(high)), 300)
    gap = math.ceil((last - first) / 6)
    return [10.0 ** min(exponent, 308) for exponent in range(first, last + gap, gap)]
