"""Checks a run's final metrics against --target_metric."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from engines import Settings, TrainingFailed, UsageError
from engines.checkpoint.state import BestModelRule
from engines.distributed import world
from engines.objectives.classification.problem_types import ProblemType
from engines.objectives.classification.problems import PROBLEMS
from engines.reporting.report.page import leave_report
from engines.storage.run_folder import STATUS_FILE, RunFolder
from engines.trainer.task import evaluation_sets, part_losses

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MetricTargets:
    """The values that the final metrics must reach, by their keys in all_results.json."""

    bounds: Mapping[str, float]

    @classmethod
    def of(
        cls,
        asked: Mapping[str, float],
        problem_type: ProblemType,
        classes: Sequence[str],
        eval_data: Any,
        test_data: Any,
    ) -> Self:
        return cls.among(asked, PROBLEMS[problem_type](tuple(classes)).metric_names(), eval_data, test_data)

    @classmethod
    def among(cls, asked: Mapping[str, float], metric_names: Sequence[str], eval_data: Any, test_data: Any) -> Self:
        """A plain name such as `f1` stands for every validation set, or for the test set if there is none."""
        evals, tests = evaluation_sets(eval_data, "eval"), evaluation_sets(test_data, "test")
        if asked and not (evals or tests):
            raise UsageError("--target_metric needs data to evaluate on. Pass --validation_file or --test_file.")
        metrics = [*metric_names, "loss"]
        known = [f"{prefix}_{metric}" for prefix in (*evals, *tests) for metric in metrics]
        known += part_losses(evals | tests)
        bounds: dict[str, float] = {}
        for name, bound in asked.items():
            keys = [key for key in known if key in (name, f"eval_{name}")]
            keys = keys or [f"{prefix}_{name}" for prefix in evals or tests if name in metrics]
            if not keys:
                raise UsageError(
                    f"--target_metric: this task has no {name}. It has {', '.join(metrics)}, "
                    f"for {' and '.join((*evals, *tests))}."
                )
            if bound > 1 and _greater_is_better(name):
                raise UsageError(f"--target_metric: {name} is at most 1, so it cannot reach {bound:g}.")
            bounds |= dict.fromkeys(keys, bound)
        return cls(bounds)

    def enforce(self, metrics: Mapping[str, Any], folder: Path, settings: Settings) -> None:
        """Collective. On a miss, set the run's status to `failed` and raise. The saved model is kept."""
        misses = []
        for key, bound in self.bounds.items():
            value = metrics.get(key)
            if value is None or (value < bound if _greater_is_better(key) else value > bound):
                misses.append(f"{key} is {'undefined' if value is None else f'{value:.4f}'}, against {bound:g}")
        message = f"--target_metric is missed: {'; '.join(misses)}." if misses else None
        run = RunFolder(folder, world.launched(settings.ddp_timeout))
        with run.on_main(STATUS_FILE):
            # An earlier launch may have checked the same finished run against another target.
            if run.world.is_main and (status := run.read_json(STATUS_FILE) or {}).get("message") != message:
                status.pop("status", None)
                run.set_status("failed" if misses else "finished", **status | {"message": message})
                leave_report(run)
        if message:
            raise TrainingFailed(message)
        if self.bounds:
            logger.info("--target_metric is met.")


def _greater_is_better(metric: str) -> bool:
    rule = BestModelRule.of(Settings(metric_for_best_model=metric))
    return rule is not None and rule.sign > 0
