"""The training loop's state, which a checkpoint stores as JSON, and the rule that picks the best model."""

import dataclasses
import math
import re
from dataclasses import dataclass, field
from typing import Any

from engines.data.sampler import Position
from engines.errors import MetricsFailed
from engines.optim.loss_scale import LossScale
from engines.settings import Settings

# The endings also cover names such as `rmse` and `logloss`.
_LOWER_ENDINGS = ("loss", "perplexity", "mse", "mae", "error")
_LOWER_WORDS = ("losses", "errors", "err", "wer", "cer", "brier", "ece", "nll", "ppl", "mape")
_HIGHER_WORDS = ("accuracy", "acc", "f1", "precision", "recall", "correlation", "pearson", "spearmanr", "auc", "mcc")


@dataclass
class TrainState:
    """The names of the fields are keys in checkpoint.json."""

    total_steps: int
    step: int = 0
    learning_rate: float = 0.0
    """The last one used. A resume compares it, to notice a change in a caller's own schedule."""
    position: Position = field(default_factory=Position)
    loss_scale: LossScale = field(default_factory=LossScale)
    examples: int = 0
    tokens: int = 0
    sources: list[dict[str, Any]] = field(default_factory=list)
    """The `examples`, `tokens` and `epochs` so far of each source of a mixture, or of each stream."""
    seconds: float = 0.0
    loss_sum: float = 0.0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    evaluated_step: int | None = None
    evaluation: dict[str, Any] = field(default_factory=dict)
    best_step: int | None = None
    best_metric: float | None = None
    evaluations_without_gain: int = 0
    ended_early: bool = False

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "TrainState":
        position, scale = Position(**record["position"]), LossScale(**record["loss_scale"])
        return dataclasses.replace(cls(**record), position=position, loss_scale=scale)

    @property
    def is_done(self) -> bool:
        return self.step >= self.total_steps or self.ended_early

    def step_of_final_model(self, settings: Settings) -> int:
        return self.best_step if settings.load_best_model_at_end and self.best_step is not None else self.step

    def as_record(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class BestModelRule:
    """Which evaluation is the best so far, and when patience has run out."""

    metric: str
    sign: int
    threshold: float
    patience: int | None

    @classmethod
    def of(cls, settings: Settings) -> "BestModelRule | None":
        if not (settings.metric_for_best_model or settings.load_best_model_at_end or settings.early_stopping_patience):
            return None
        name = (settings.metric_for_best_model or "loss").removeprefix("eval_")
        rises = _higher_is_better(name) if settings.greater_is_better is None else settings.greater_is_better
        return cls(
            f"eval_{name}", 1 if rises else -1, settings.early_stopping_threshold, settings.early_stopping_patience
        )

    def check(self, metrics: dict[str, Any]) -> None:
        numbers = [name for name, value in metrics.items() if isinstance(value, int | float | None)]
        if self.metric not in numbers:
            raise MetricsFailed(f"--metric_for_best_model: there is no {self.metric}, only {', '.join(numbers)}.")

    def update(self, state: TrainState) -> None:
        """Update the best step and the early-stopping count from the evaluation that was just made."""
        value = state.evaluation[self.metric]
        if value is None:
            gain = -math.inf
        else:
            gain = math.inf if state.best_metric is None else self.sign * (value - state.best_metric)
        if gain > 0:
            state.best_step, state.best_metric = state.step, value
        state.evaluations_without_gain = 0 if gain > self.threshold else state.evaluations_without_gain + 1
        if self.patience is not None and state.evaluations_without_gain >= self.patience:
            state.ended_early = True


def _higher_is_better(metric: str) -> bool:
    """The name's last known word decides, since it may start with a dataset's name, as in `error_logs_accuracy`."""
    for word in reversed(re.findall(r"[a-z0-9]+", metric.lower())):
        if word in _HIGHER_WORDS:
            return True
        if word in _LOWER_WORDS or word.endswith(_LOWER_ENDINGS):
            return False
    return True
