"""A job that does not train: it evaluates a model and writes the metrics to the output folder."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engines import UsageError
from engines.data.dataset import Data
from engines.distributed import world
from engines.objectives.base import Objective
from engines.storage.run_folder import RESULTS_FILE
from engines.trainer.inference import score_and_save
from engines.trainer.task import evaluation_sets
from finetune.console.summary import print_metrics
from finetune.jobs.flags import JobFlags

logger = logging.getLogger(__name__)


def evaluate_only(
    job: JobFlags,
    model: Any,
    objective_for: Callable[[Data], Objective],
    eval_data: Any,
    test_data: Any,
) -> tuple[dict[str, Any], Path]:
    """Collective. Evaluate the model, then print and save the metrics. Return them and the output folder."""
    settings, name = job.training, job.model.model_name_or_path
    if bits := job.adapters.bits:
        logger.warning("--load_in_%dbit has no effect without training: the model is evaluated as saved.", bits)
    sets = evaluation_sets(eval_data, "eval") | evaluation_sets(test_data, "test")
    if not sets:
        raise UsageError(
            "there is nothing to train on or to evaluate. Pass --validation_file or a labelled --test_file."
        )
    if settings.resume_from_checkpoint is not None:
        raise UsageError("--resume_from_checkpoint needs training. To evaluate a checkpoint, name it as the model.")
    ranks = world.launched(settings.ddp_timeout)
    first = next(iter(sets.values()))
    metrics, folder = score_and_save(model, sets, settings, ranks, lambda _: objective_for(first), model_name=name)
    if ranks.is_main:
        print_metrics(metrics)
        print(f"The metrics are in {folder / RESULTS_FILE}", flush=True)
    return metrics, folder
