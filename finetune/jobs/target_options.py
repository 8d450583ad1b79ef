"""The flag that sets targets for a run's final metrics. Unlike their check, it imports no torch."""

import math
from dataclasses import dataclass

from engines.errors import UsageError
from engines.options import check_options, option

GROUP = "loss and metrics"


@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    target_metric: tuple[str, ...] = option(
        (), "Fail the run if a final metric misses its target: f1=0.86, test_accuracy=0.9, mse=0.5.", group=GROUP
    )

    def __post_init__(self) -> None:
        check_options(self)
        self.targets()

    def targets(self) -> dict[str, float]:
        return dict(named_number(each, "--target_metric", "f1=0.86") for each in self.target_metric)


def named_number(text: str, flag: str, example: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    try:
        if name and math.isfinite(value := float(number)):
            return name.strip(), value
    except ValueError:
        pass
    raise UsageError(f"{flag} takes a name and a number, as in {example}, not {text!r}.")
