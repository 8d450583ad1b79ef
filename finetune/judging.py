"""A classifier's scores: made with no training, and held against --target_metric."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from engines import Settings, TrainingFailed, UsageError, durable, run_folder, world
from engines.launch import launched_rank
from engines.objectives.classification.objective import Classification
from engines.objectives.classification.problem_types import ProblemType
from engines.objectives.classification.problems import PROBLEMS
from engines.progress import BestModelRule
from engines.run_folder import RESULTS_FILE, STATUS_FILE, RunFolder
from engines.scoring import score
from engines.task import scored_sets
from finetune import ending
from finetune.modeling.options import AdapterOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Targets:
    """What the final figures must reach, by their keys in all_results.json."""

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
        """A plain name such as `f1` stands for every validation set, or for the test set if there is none."""
        evals, tests = scored_sets(eval_data, "eval"), scored_sets(test_data, "test")
        if asked and not (evals or tests):
            raise UsageError("--target_metric needs data to score. Pass --validation_file or --test_file.")
        metrics = [*PROBLEMS[problem_type](tuple(classes)).metric_names(), "loss"]
        known = [f"{prefix}_{metric}" for prefix in (*evals, *tests) for metric in metrics]
        bounds: dict[str, float] = {}
        for name, bound in asked.items():
            keys = [key for key in known if key in (name, f"eval_{name}")]
            keys = keys or [f"{prefix}_{name}" for prefix in evals or tests if name in metrics]
            if not keys:
                raise UsageError(
                    f"--target_metric: this task has no {name}. It has {', '.join(metrics)}, "
                    f"for {' and '.join((*evals, *tests))}."
                )
            if bound > 1 and _rises(name):
                raise UsageError(f"--target_metric: {name} is at most 1, so it cannot reach {bound:g}.")
            bounds |= dict.fromkeys(keys, bound)
        return cls(bounds)

    def enforce(self, figures: Mapping[str, Any], folder: Path, settings: Settings) -> None:
        """Collective. The model stays where it is; a run's status becomes `failed`."""
        misses = []
        for key, bound in self.bounds.items():
            value = figures.get(key)
            if value is None or (value < bound if _rises(key) else value > bound):
                misses.append(f"{key} is {'undefined' if value is None else f'{value:.4f}'}, against {bound:g}")
        message = f"--target_metric is missed: {'; '.join(misses)}." if misses else None
        run = RunFolder(folder, world.launched(settings.ddp_timeout))
        with run.on_main(STATUS_FILE):
            # An earlier start may have judged the same finished run by another target.
            if run.world.is_main and (status := run.read_json(STATUS_FILE) or {}).get("message") != message:
                status.pop("status", None)
                run.set_status("failed" if misses else "finished", **status | {"message": message})
        if message:
            raise TrainingFailed(message)
        if self.bounds:
            logger.info("--target_metric is met.")


def evaluate_alone(
    model: Any, settings: Settings, adapters: AdapterOptions, eval_data: Any, test_data: Any
) -> tuple[dict[str, Any], Path]:
    """Collective. Score the sets, and show and save the figures. Gives them, and the folder that holds them."""
    if adapters.bits:
        logger.warning("--load_in_%dbit has no effect without training: the model is scored as saved.", adapters.bits)
    sets = scored_sets(eval_data, "eval") | scored_sets(test_data, "test")
    if not sets:
        raise UsageError("there is nothing to train on or to score. Pass --validation_file, or a labelled --test_file.")
    if settings.resume_from_checkpoint is not None:
        raise UsageError("--resume_from_checkpoint needs training. To score a checkpoint, name it as the model.")
    ranks = world.launched(settings.ddp_timeout)
    with run_folder.claim(settings, ranks) as run:
        figures = score(model, sets, settings, ranks, lambda _: Classification(next(iter(sets.values()))))
        with run.on_main(RESULTS_FILE):
            if ranks.is_main:
                durable.write_json(run.path / RESULTS_FILE, figures)
            run.set_status("finished")
    if launched_rank() == 0:
        ending.show_scores(figures)
        print(f"The figures are in {run.path / RESULTS_FILE}", flush=True)
    return figures, run.path


def _rises(metric: str) -> bool:
    rule = BestModelRule.of(Settings(metric_for_best_model=metric))
    return rule is not None and rule.sign > 0
