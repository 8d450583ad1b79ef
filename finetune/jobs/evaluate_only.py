"""A job that does not train: it scores a model, and leaves the figures in a run's folder."""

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
from finetune.console import summary
from finetune.jobs.classify.flags import ClassifyJob
from finetune.jobs.clm.flags import ClmJob
from finetune.jobs.vision.flags import VisionJob

logger = logging.getLogger(__name__)


def score_alone(
    job: ClmJob | ClassifyJob | VisionJob,
    model: Any,
    objective_for: Callable[[Data], Objective],
    eval_data: Any,
    test_data: Any,
) -> tuple[dict[str, Any], Path]:
    """Collective. Score the sets, and show and save the figures. Gives them, and the folder that holds them."""
    settings, name = job.training, job.model.model_name_or_path
    if bits := job.adapters.bits:
        logger.warning("--load_in_%dbit has no effect without training: the model is scored as saved.", bits)
    sets = evaluation_sets(eval_data, "eval") | evaluation_sets(test_data, "test")
    if not sets:
        raise UsageError("there is nothing to train on or to score. Pass --validation_file, or a labelled --test_file.")
    if settings.resume_from_checkpoint is not None:
        raise UsageError("--resume_from_checkpoint needs training. To score a checkpoint, name it as the model.")
    ranks = world.launched(settings.ddp_timeout)
    first = next(iter(sets.values()))
    metrics, folder = score_and_save(model, sets, settings, ranks, lambda _: objective_for(first), model_name=name)
    if ranks.is_main:
        summary.show_scores(metrics)
        print(f"The figures are in {folder / RESULTS_FILE}", flush=True)
    return metrics, folder
