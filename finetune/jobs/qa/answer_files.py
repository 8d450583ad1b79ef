"""The files in which run_qa.py leaves the answers to a validation or test set, each by its question's id."""

import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from engines.objectives.question_answering.answers import Candidate, Question, best_answers, n_best_answers
from engines.objectives.question_answering.objective import QuestionAnswering, questions_of
from engines.storage.run_folder import ANSWERS_FILE, N_BEST_FILE, NULL_ODDS_FILE
from finetune.jobs.qa.flags import QaJob
from finetune.jobs.saved_predictions import save_predictions

logger = logging.getLogger(__name__)


def save_answers(job: QaJob, objective: QuestionAnswering, validation: Any, test: Any, folder: Path) -> None:
    """Collective. The latest evaluation of each set was of the final model."""
    for prefix, dataset in (("eval", validation), ("predict", test if job.do_predict else None)):
        if dataset is None:
            continue
        predictions = objective.latest_predictions(dataset)
        texts = {} if predictions is None else _texts(questions_of(dataset), predictions, objective.null_threshold)
        text, path = texts.pop(ANSWERS_FILE, None), folder / ANSWERS_FILE.format(prefix)
        save_predictions(path, text, job.training, beside={name.format(prefix): own for name, own in texts.items()})


def _texts(questions: Sequence[Question], predictions: Sequence[Tensor], threshold: float | None) -> dict[str, str]:
    answers, may_withhold = best_answers(questions, predictions), threshold is not None
    values: dict[str, list[Any]] = {
        ANSWERS_FILE: ["" if answer.is_withheld(threshold) else answer.text for answer in answers],
        N_BEST_FILE: list(map(_with_probabilities, n_best_answers(questions, predictions, may_withhold=may_withhold))),
    }
    if may_withhold:
        values[NULL_ODDS_FILE] = [answer.null_score_diff for answer in answers]
    ids = _ids(questions)
    return {name: f"{json.dumps(dict(zip(ids, own, strict=True)), indent=2)}\n" for name, own in values.items()}


def _with_probabilities(candidates: Sequence[Candidate]) -> list[dict[str, Any]]:
    """A softmax over the list, whose first entry is its best."""
    weights = [math.exp(each.score - candidates[0].score) for each in candidates]
    total = sum(weights)
    return [each._asdict() | {"probability": weight / total} for each, weight in zip(candidates, weights, strict=True)]


def _ids(questions: Sequence[Question]) -> list[str]:
    ids = [question.id for question in questions]
    if all(ids) and len(set(ids)) == len(ids):
        return ids
    if any(ids):
        logger.warning('Not every question has an "id" of its own, so the answers are numbered from 1.')
    return [str(number) for number in range(1, len(ids) + 1)]
