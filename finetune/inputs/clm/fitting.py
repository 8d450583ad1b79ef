"""From encoded rows to examples of at most `max_length` tokens: truncating chats, splitting and joining documents."""

import itertools
from collections import deque
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from engines.data import DOCUMENT_LENGTHS, IGNORE_INDEX
from finetune.inputs.chat.records import Chat, Document, Span
from finetune.inputs.chat.report import Report, RowNotice
from finetune.inputs.clm.encoding import Encoded
from finetune.inputs.clm.options import ClmDataOptions
from finetune.inputs.rows import Place

Key = TypeVar("Key")


@dataclass(frozen=True)
class Fitted(Generic[Key]):
    """An example. Its first token is at `offset` in the entry that was added as `entry`."""

    ids: list[int]
    trained: list[Span]
    document_lengths: list[int] | None
    """None unless the flags keep joined documents apart."""
    entry: Key
    offset: int

    def cells(self) -> dict[str, list[int]]:
        """The example as a table's row."""
        documents = {} if self.document_lengths is None else {DOCUMENT_LENGTHS: self.document_lengths}
        return {"ids": self.ids, "trained": list(itertools.chain(*self.trained)), **documents}


def example_of(cells: Mapping[str, npt.ArrayLike]) -> dict[str, np.ndarray]:
    """A table's row as the engine takes it. Labels are unshifted, and -100 where a token is not trained."""
    input_ids = np.array(cells["ids"], np.int64)
    labels = np.full_like(input_ids, IGNORE_INDEX)
    for start, end in np.reshape(cells["trained"], (-1, 2)):
        labels[start:end] = input_ids[start:end]
    example = {"input_ids": input_ids, "labels": labels}
    if DOCUMENT_LENGTHS in cells:
        example[DOCUMENT_LENGTHS] = np.array(cells[DOCUMENT_LENGTHS], np.int64)
    return example


class _Piece(NamedTuple, Generic[Key]):
    """The tokens of one entry that are in no example yet."""

    entry: Key
    offset: int
    length: int
    opens_document: bool


class Fitter(Generic[Key]):
    """Turns entries, in order, into examples. Call `finish` after the last.

    To restart at an example, give a new fitter its `offset`, and add the entries from its `entry` on. That example
    then comes first, and the same ones follow it.
    """

    def __init__(self, options: ClmDataOptions, max_length: int, offset: int | None = None) -> None:
        self._options = options
        self._max_length = max_length
        self._restart_offset = offset
        self._pending_ids: list[int] = []
        self._pieces: deque[_Piece[Key]] = deque()
        self._is_in_document = False

    def add(self, entry: Key, row: Encoded) -> tuple[list[Fitted[Key]], list[RowNotice]]:
        """The examples that this entry completes, and what there is to report about it."""
        offset, self._restart_offset = self._restart_offset, None
        if row.kind is Document and (len(row.ids) > 1 or self._is_in_document or offset is not None):
            return self._add_text(entry, row, offset or 0), []
        trains_all = self._options.trains_every_token(is_chat=row.kind is Chat, is_pair=row.is_pair)
        spans = [(0, len(row.ids))] if trains_all and row.trained else row.trained
        # Masks are reported only where they are overridden.
        notices = [RowNotice.MASKED] if trains_all and RowNotice.MASKED in row.findings else []
        # Nothing comes before the first token to predict it from.
        spans = [(max(start, 1), end) for start, end in spans if end > max(start, 1)]
        kept = [(start, min(end, self._max_length)) for start, end in spans if start < self._max_length]
        if not kept:
            return [], [*notices, RowNotice.COMPLETION_TRUNCATED if spans else RowNotice.NO_TARGET]
        if len(row.ids) > self._max_length:
            notices.append(RowNotice.TRUNCATED)
        if self._options.group_texts:
            notices.append(RowNotice.NOT_JOINED)
        ids = row.ids[: self._max_length]
        example = Fitted(ids, kept, [len(ids)] if self._options.keeps_documents_apart else None, entry, 0)
        # The text before it ends in a short block, so that examples stay in the order of their first tokens.
        return [*self.finish(), example], notices

    def finish(self) -> list[Fitted[Key]]:
        """The last blocks of the documents that are being joined."""
        return self._blocks(is_final=True) if self._options.group_texts else []

    def _add_text(self, entry: Key, row: Encoded, offset: int) -> list[Fitted[Key]]:
        if ids := row.ids[offset:]:
            self._pending_ids += ids
            self._pieces.append(_Piece(entry, offset, len(ids), opens_document=not self._is_in_document))
        self._is_in_document = row.continues
        return self._blocks(is_final=not row.continues and not self._options.group_texts)

    def _blocks(self, *, is_final: bool) -> list[Fitted[Key]]:
        """Split the pending tokens into blocks. Unless `is_final`, their end is held back until more has come."""
        blocks, start = [], 0
        while (left := len(self._pending_ids) - start) > (1 if is_final else self._max_length + 1):
            # A block of one token has no target, so the last block never gets the EOS alone.
            taken = self._max_length - 1 if left == self._max_length + 1 else min(left, self._max_length)
            # Only blocks of two cannot spare a token, so there it is repeated.
            blocks.append(self._block(self._pending_ids[start : start + max(taken, 2)]))
            self._drop_pieces(taken)
            start += taken
        del self._pending_ids[:start]
        return blocks

    def _block(self, ids: list[int]) -> Fitted[Key]:
        first = self._pieces[0]
        if not self._options.keeps_documents_apart:
            return Fitted(ids, [(1, len(ids))], None, first.entry, first.offset)
        starts, position = [], 0
        for piece in self._pieces:
            if position >= len(ids):
                break
            if piece.opens_document or not position:
                starts.append(position)
            position += piece.length
        documents = list(itertools.pairwise([*starts, len(ids)]))
        trained = [(start + 1, end) for start, end in documents if end > start + 1]
        return Fitted(ids, trained, [end - start for start, end in documents], first.entry, first.offset)

    def _drop_pieces(self, tokens: int) -> None:
        while tokens and self._pieces[0].length <= tokens:
            tokens -= self._pieces.popleft().length
        if tokens:
            first = self._pieces[0]
            self._pieces[0] = first._replace(offset=first.offset + tokens, length=first.length - tokens)


class Fits(Protocol[Key]):
    """What a `Fitter` does. A masked language model has another."""

    def add(self, entry: Key, row: Encoded) -> tuple[list[Fitted[Key]], list[RowNotice]]: ...

    def finish(self) -> list[Fitted[Key]]: ...


class ReportingFitter(Generic[Key]):
    """A fitter that accounts for every row."""

    def __init__(self, fitter: Fits[Key], max_length: int, unreported: Set[RowNotice]) -> None:
        self.report = Report(max_length)
        self.kinds: set[type] = set()
        self.stop_ids: set[int] = set()
        self.is_in_row = False
        """Whether more of the latest row is to come."""
        self._fitter = fitter
        self._unreported = unreported

    def add(self, entry: Key, place: Place | str, row: Encoded) -> list[Fitted[Key]]:
        if not self.is_in_row:
            self.report.rows += 1
        self.is_in_row = row.continues
        self.report.add(set(row.findings) - self._unreported, place)
        if RowNotice.REJECTED in row.findings:
            return []
        self.kinds.add(row.kind)
        self.stop_ids.update(row.stop_ids)
        examples, notices = self._fitter.add(entry, row)
        self.report.add(notices, place)
        return examples

    def finish(self) -> list[Fitted[Key]]:
        return self._fitter.finish()
