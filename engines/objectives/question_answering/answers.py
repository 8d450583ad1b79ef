"""From the logits of a context's windows to its best answers."""

import math
from collections.abc import Iterator, Sequence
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
    """One of the best spans of a window. Its tokens count from the first that belongs to the context."""

    first: float
    last: float
    start_logit: float
    end_logit: float
    null_start_logit: float
    null_end_logit: float
    """These two are of the token that stands for no answer."""
    log_normaliser: float

    @property
    def score(self) -> float:
        return self.start_logit + self.end_logit

    @property
    def null_score(self) -> float:
        return self.null_start_logit + self.null_end_logit


_Spans = list[tuple[WindowSpan, np.ndarray]]
"""A question's spans, each with the offsets of its window."""


class Candidate(NamedTuple):
    """An entry in a question's list of n-best answers. An empty text stands for no answer."""

    text: str
    start_logit: float
    end_logit: float

    @property
    def score(self) -> float:
        return self.start_logit + self.end_logit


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


def best_spans(logits: Tensor, contexts: Tensor, nulls: Tensor, max_answer_length: int, count: int) -> Tensor:
    """Return `count` rows for each window: its best spans as `WindowSpan`s, in order. Every span is considered.

    `logits` has the shape (windows, 2, tokens), with -inf for padding. `contexts` has the range of each window's
    context, and `nulls` the position that stands for no answer. Where there are too few spans, the rest score -inf.
    """
    windows, _, length = logits.shape
    positions = torch.arange(length, device=logits.device)
    is_outside = (positions < contexts[:, :1]) | (positions >= contexts[:, 1:])
    inside = logits.masked_fill(is_outside[:, None], -math.inf)
    starts, ends = functional.pad(inside, (0, max(count - length, 0)), value=-math.inf).unbind(1)
    reach = min(max_answer_length, length)
    ends = functional.pad(ends, (0, reach - 1), value=-math.inf)
    # The n best spans start at some of the n tokens whose own best spans are best.
    leading = _highest(starts + functional.max_pool1d(ends, reach, stride=1), count)
    firsts, lasts = leading.repeat_interleave(reach, 1), (leading[:, :, None] + positions[:reach]).flatten(1)
    best = _highest(starts.gather(1, firsts) + ends.gather(1, lasts), count)
    firsts, lasts = firsts.gather(1, best), lasts.gather(1, best)
    null_logits = logits.gather(2, nulls[:, None, None].expand(windows, 2, 1)).unbind(1)
    columns = (
        *((tokens - contexts[:, :1]).to(logits.dtype) for tokens in (firsts, lasts)),
        *(starts.gather(1, firsts), ends.gather(1, lasts), *null_logits, logits.logsumexp(2).sum(1, keepdim=True)),
    )
    return torch.stack([column.expand(windows, count) for column in columns], dim=2).flatten(0, 1)


def best_answers(questions: Sequence[Question], predictions: Sequence[Tensor]) -> list[Answer]:
    """`predictions` has the rows of `best_spans` for each window of each question."""
    return [_best_answer(question, spans) for question, spans in _spans_by_question(questions, predictions, 1)]


def n_best_answers(
    questions: Sequence[Question], predictions: Sequence[Tensor], *, may_withhold: bool
) -> Iterator[list[Candidate]]:
    """As many for each question as a window has rows. With `may_withhold`, no answer is listed too, at any rank."""
    count = len(predictions[0])
    for question, spans in _spans_by_question(questions, predictions, count):
        ranked = sorted((each for each in spans if math.isfinite(each[0].score)), key=lambda each: -each[0].score)
        candidates = [
            Candidate(_text(question.context, span, offsets)[0], span.start_logit, span.end_logit)
            for span, offsets in ranked[:count]
        ]
        if may_withhold:
            span = _least_null(spans)
            null = Candidate("", span.null_start_logit, span.null_end_logit)
            candidates = sorted([*candidates, null], key=lambda each: -each.score)
            candidates = candidates if candidates[-1] is null else candidates[:count]
        yield candidates


def _highest(scores: Tensor, count: int) -> Tensor:
    """Ties are common in bf16, and `topk` would break them differently for another amount of padding."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]


def _spans_by_question(
    questions: Sequence[Question], predictions: Sequence[Tensor], count: int
) -> Iterator[tuple[Question, _Spans]]:
    windows = (rows[:count].tolist() for rows in predictions)
    for question in questions:
        yield question, [(WindowSpan(*row), offsets) for offsets in question.offsets for row in next(windows)]


def _best_answer(question: Question, spans: _Spans) -> Answer:
    span, offsets = max(spans, key=lambda each: each[0].score)
    if not math.isfinite(span.score):
        return Answer("", 0, math.nan, math.inf)
    text, start = _text(question.context, span, offsets)
    return Answer(text, start, math.exp(span.score - span.log_normaliser), _least_null(spans).null_score - span.score)


def _least_null(spans: _Spans) -> WindowSpan:
    """There is no answer only if every window says so."""
    return min((span for span, _ in spans), key=lambda span: span.null_score)


def _text(context: str, span: WindowSpan, offsets: np.ndarray) -> tuple[str, int]:
    """Return a span's text and its offset, without the space that some tokenizers count as part of a word."""
    start, end = int(offsets[int(span.first), 0]), int(offsets[int(span.last), 1])
    text = context[start:end].lstrip()
    return text.rstrip(), end - len(text)
