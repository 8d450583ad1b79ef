"""Exact match and F1 in percent, by the rules and under the names of SQuAD 2.0's evaluation script."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from engines.objectives.question_answering.answers import Answer

_GROUPS, _IN_A_GROUP = ("HasAns", "NoAns"), ("exact", "f1", "total")
NAMES = ("exact_match", "f1", "total")
NAMES_WITH_UNANSWERABLE = (
    *(*NAMES, "exact"),
    *(f"{group}_{name}" for group in _GROUPS for name in _IN_A_GROUP),
    *("best_exact", "best_exact_thresh", "best_f1", "best_f1_thresh"),
)

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")


def answer_scores(answer: str, references: Sequence[str]) -> tuple[float, float]:
    """Return the exact match and the F1, from 0 to 1, each against the reference that suits it best."""
    words = _words(answer)
    correct = [own for own in map(_words, references) if own]
    if not correct:
        return (0.0, 0.0) if words else (1.0, 1.0)
    f1 = max(2 * (Counter(words) & Counter(own)).total() / (len(words) + len(own)) for own in correct)
    return float(words in correct), f1


def squad_metrics(
    answers: Sequence[Answer], references: Sequence[Sequence[str]], null_threshold: float | None
) -> dict[str, Any]:
    answered = 100 * np.array([answer_scores(each.text, own) for each, own in zip(answers, references, strict=True)])
    if null_threshold is None:
        return dict(zip(NAMES, _summary(answered), strict=True))
    withheld = 100 * np.array([answer_scores("", own) for own in references])
    diffs = np.array([answer.null_score_diff for answer in answers])
    scores = np.where([[answer.is_withheld(null_threshold)] for answer in answers], withheld, answered)
    has_answer = np.array(list(map(bool, references)))
    metrics = dict(zip(NAMES, _summary(scores), strict=True))
    metrics["exact"] = metrics["exact_match"]
    for group, own in zip(_GROUPS, (scores[has_answer], scores[~has_answer]), strict=True):
        if len(own):
            metrics |= zip((f"{group}_{name}" for name in _IN_A_GROUP), _summary(own), strict=True)
    for column, name in enumerate(("best_exact", "best_f1")):
        metrics[name], metrics[f"{name}_thresh"] = _best_threshold(diffs, answered[:, column], withheld[:, column])
    return metrics


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _summary(scores: np.ndarray) -> tuple[float, float, int]:
    exact, f1 = scores.mean(0).tolist()
    return exact, f1, len(scores)


def _best_threshold(diffs: np.ndarray, answered: np.ndarray, withheld: np.ndarray) -> tuple[float, float]:
    """Return the highest mean score that any threshold gives, and such a threshold.

    It lies midway between two questions' differences, so that it still holds when it is rounded.
    """
    levels, level_of = np.unique(diffs, return_inverse=True)
    gains = np.cumsum([0, *np.bincount(level_of, answered - withheld)])
    best, bounds = int(gains.argmax()), [levels[0] - 2, *levels, levels[-1] + 2]
    return float(withheld.mean() + gains[best] / len(diffs)), float(bounds[best] + bounds[best + 1]) / 2
