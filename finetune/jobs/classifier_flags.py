"""The flags that the text and image classifiers share: how the loss is weighted, and target metrics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engines.errors import UsageError
from engines.options import option
from finetune.jobs.target_options import GROUP, TargetOptions, named_number


@dataclass(frozen=True, kw_only=True)
class ClassifierOptions(TargetOptions):
    class_weights: tuple[str, ...] = option(
        (),
        "Each class's weight in the loss: `balanced`; one number per class, in class order; or "
        "NAME=WEIGHT for the classes whose weight is not 1.",
        group=GROUP,
    )
    label_smoothing_factor: float = option(
        0.0,
        "Label smoothing: the share of a label's probability that is spread over all classes.",
        group=GROUP,
        aliases=("label_smoothing",),
        at_least=0,
        below=1,
    )
    do_train: bool = option(True, "If false, only evaluate the model on the validation and test data.", group=GROUP)

    def weights(self, class_counts: Mapping[str, float], *, multi_label_rows: int | None = None) -> list[float] | None:
        """Return the class weights. `class_counts` has each class's number of examples in an epoch, in class order."""
        given, counts = self.class_weights, class_counts.values()
        if not given:
            return None
        if not counts:
            raise UsageError("--class_weights is set, but this is regression, which has no classes.")
        if given == ("balanced",):
            if multi_label_rows is not None:
                return [(multi_label_rows - count) / count if 0 < count < multi_label_rows else 1.0 for count in counts]
            mean = sum(counts) / sum(count > 0 for count in counts)
            return [mean / count if count else 1.0 for count in counts]
        if not any("=" in each for each in given):
            try:
                return [float(number) for each in given for number in each.split(",")]
            except ValueError:
                raise UsageError(
                    f"--class_weights must be `balanced`, numbers or NAME=WEIGHT, not {' '.join(given)!r}."
                ) from None
        named = dict(named_number(each, "--class_weights", "spam=5") for each in given)
        if unknown := [name for name in named if name not in class_counts]:
            raise UsageError(f'--class_weights: there is no class "{unknown[0]}", only {", ".join(class_counts):.300}.')
        return [named.get(name, 1.0) for name in class_counts]


def evaluate_each_epoch(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the classifiers' default for --eval_strategy, which gives way to --eval_steps."""
    return {} if "eval_steps" in values else {"eval_strategy": "epoch"}
