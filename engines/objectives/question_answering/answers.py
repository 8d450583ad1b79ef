"""From the logits of a context's windows to one answer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


class Question(NamedTuple):
    """What is needed to read and score an answer. Its windows are consecutive examples of a dataset."""

    context: str
    offsets: Sequence[np.ndarray]
    """For each window, the first and the past-the-end character of each of the context's tokens in it."""
    references: Sequence[str] = ()
    """The correct answers. An unanswerable question has none."""
    id: str = ""


class WindowSpan(NamedTuple):
    """The best span of one window. Its tokens count from the first that belongs to the context."""

    first: float
    last: float
    score: float
    """The sum of its start and end logits."""
    null_score: float
    """The same for the token that stands for no answer."""
    log_normaliser: float


class Answer(NamedTuple):
    text: str
    start: int
    probability: float
    """Of this start and this end, within their window."""
    null_score_diff: float
    """By how much no answer outscores this one."""

    def is_withheld(self, null_threshold: float | None) -> bool:
        """With no threshold, every question is answered."""
        return null_threshold is not None and self.null_score_diff > null_threshold


def best_spans(logits: Tensor, contexts: Tensor, nulls: Tensor, max_answer_length: int) -> Tensor:
    """Return a `WindowSpan` for each window, as a row. Every span of its context is considered.

    `logits` has the shape (windows, 2, tokens), with -inf for padding. `contexts` has the range of each window's
    context, and `nulls` the position that stands for no answer.
    """
    positions = torch.arange(logits.shape[2], device=logits.device)
    is_outside = (positions < contexts[:, :1]) | (positions >= contexts[:, 1:])
    starts, ends = logits.masked_fill(is_outside[:, None], -math.inf).unbind(1)
    reach = min(max_answer_length, len(positions))
    ends = functional.pad(ends, (0, reach - 1), value=-math.inf)
    best_ends, lasts = functional.max_pool1d(ends, reach, stride=1, return_indices=True)
    scores, firsts = (starts + best_ends).max(1, keepdim=True)
    tokens = torch.cat([firsts, lasts.gather(1, firsts)], dim=1) - contexts[:, :1]
    null_scores = logits.sum(1).gather(1, nulls[:, None])
    return torch.cat([tokens.to(logits.dtype), scores, null_scores, logits.logsumexp(2).sum(1, keepdim=True)], dim=1)


def best_answers(questions: Sequence[Question], predictions: Sequence[Tensor]) -> list[Answer]:
    """`predictions` has the row of `best_spans` for each window of each question."""
    spans = (WindowSpan(*row) for row in torch.cat(list(predictions)).tolist())
    return [_best_answer(question, [next(spans) for _ in question.offsets]) for question in questions]


def _best_answer(question: Question, spans: Sequence[WindowSpan]) -> Answer:
    span, offsets = max(zip(spans, question.offsets, strict=True), key=lambda pair: pair[0].score)
    if not math.isfinite(span.score):
        return Answer("", 0, math.nan, math.inf)
    start, end = int(offsets[int(span.first), 0]), int(offsets[int(span.last), 1])
    # Some tokenizers count the space before a word as part of it.
    text = question.context[start:end].lstrip()
    # There is no answer only if every window says so.
    null_score = min(each.null_score for each in spans)
    return Answer(text.rstrip(), end - len(text), math.exp(span.score - span.log_normaliser), null_score - span.score)
