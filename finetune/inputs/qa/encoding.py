"""From a question and its context to overlapping windows of tokens, each with the answer's place in it."""

from typing import Any, NamedTuple

import numpy as np

from finetune.inputs.chat.records import BadRow, Span
from finetune.inputs.chat.report import Findings, Notice
from finetune.inputs.qa.options import WindowSizes
from finetune.inputs.qa.shapes import QuestionRecord
from finetune.inputs.tokenising.windows import Framed, Window, check_gives_offsets, framed, overlapping_windows

# With less room than this, or more overlap, a context would take a great many windows.
_LEAST_SHARE_FOR_CONTEXT = 1 / 8
_MOST_OVERLAP = 7 / 8


class WindowNotice(Notice):
    ANSWER_DIVIDED = (
        "no window holds the whole answer, so the largest part of it that one holds is trained",
        "Raise --doc_stride to the length of the longest answer, and --max_length with it.",
    )
    LESS_OVERLAP = (
        "the question leaves so little of the {max_length} tokens that its windows overlap by less than --doc_stride",
        "Raise --max_length, or lower --doc_stride.",
    )


class Positions(NamedTuple):
    """Places in a window's tokens. Where it lacks the answer, `answer_first` and `answer_last` are `null`."""

    context_start: int
    context_stop: int
    null: int
    answer_first: int
    answer_last: int


class EncodedWindow(NamedTuple):
    ids: np.ndarray
    token_types: np.ndarray
    """Empty if the tokenizer gives its model none."""
    positions: Positions
    offsets: np.ndarray
    """The characters of each of the context's tokens in the window."""


def as_example(ids: np.ndarray, token_types: np.ndarray, positions: Positions) -> dict[str, Any]:
    """A window as the objective takes it."""
    return {
        "input_ids": ids.astype(np.int64),
        **({"token_type_ids": token_types.astype(np.int64)} if len(token_types) else {}),
        "start_positions": positions.answer_first,
        "end_positions": positions.answer_last,
        "null_position": positions.null,
        "context_range": (positions.context_start, positions.context_stop),
    }


class WindowEncoder:
    """The windows never depend on the answer, which evaluation would otherwise give away."""

    def __init__(self, tokenizer: Any, sizes: WindowSizes) -> None:
        check_gives_offsets(tokenizer)
        self.tokenizer = tokenizer
        self.sizes = sizes
        self.has_token_types = "token_type_ids" in tokenizer.model_input_names
        # XLNet takes the context first. A decoder may pad on the left too, but must have seen the question by then.
        self.is_context_first = tokenizer.padding_side == "left" and tokenizer.cls_token is not None

    def encode(self, record: QuestionRecord, findings: Findings) -> list[EncodedWindow]:
        """Adds to `findings`, or raises BadRow."""
        if self.is_context_first:
            text = framed(self.tokenizer, record.context, record.question)
        else:
            text = framed(self.tokenizer, record.question, record.context, windowed=1)
        windows = self._windows(text, findings)
        answers = _answer_by_window(windows, _answer_tokens(text, record.span), findings) if record.span else {}
        return [self._encoded(text, window, answers.get(window)) for window in windows]

    def _windows(self, text: Framed, findings: Findings) -> list[Window]:
        max_length, doc_stride = self.sizes
        room = max_length - text.frame_length
        if room < min(len(text.ids), max_length * _LEAST_SHARE_FOR_CONTEXT):
            raise BadRow(
                f"the question and the special tokens take {text.frame_length:,} tokens, which leaves too little of "
                f"--max_length {max_length} for the context."
            )
        overlap = min(doc_stride, int(room * _MOST_OVERLAP))
        if overlap < doc_stride and len(text.ids) > room:
            findings.add(WindowNotice.LESS_OVERLAP)
        return overlapping_windows(len(text.ids), room, overlap)

    def _encoded(self, text: Framed, window: Window, answer: Span | None) -> EncodedWindow:
        start, stop, shift = window.start, window.stop, len(text.before) - window.start
        ids = text.input_ids(start, stop)
        # [CLS] stands for no answer. It is the last token in XLNet, and elsewhere the first, if there is one.
        null = len(ids) - 1 if self.is_context_first and ids[-1] == self.tokenizer.cls_token_id else 0
        first, last = (answer[0] + shift, answer[1] - 1 + shift) if answer else (null, null)
        token_types = text.token_type_ids(start, stop) if self.has_token_types else ids[:0]
        positions = Positions(start + shift, stop + shift, null, first, last)
        return EncodedWindow(ids, token_types, positions, text.offsets[start:stop])


def _answer_tokens(text: Framed, characters: Span) -> Span:
    tokens = np.flatnonzero((text.offsets[:, 1] > characters[0]) & (text.offsets[:, 0] < characters[1]))
    if not len(tokens):
        raise BadRow("the tokenizer drops every character of the answer.")
    return int(tokens[0]), int(tokens[-1]) + 1


def _answer_by_window(windows: list[Window], answer: Span, findings: Findings) -> dict[Window, Span]:
    """The windows that hold the answer. If there are none, the question must still not be trained as unanswerable."""
    parts = {window: (max(answer[0], window.start), min(answer[1], window.stop)) for window in windows}
    if whole := {window: part for window, part in parts.items() if part == answer}:
        return whole
    findings.add(WindowNotice.ANSWER_DIVIDED)
    largest = max(parts, key=lambda window: parts[window][1] - parts[window][0])
    return {largest: parts[largest]}
