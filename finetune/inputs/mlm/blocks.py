"""From documents to examples of at most `max_length` tokens, each between the tokenizer's special tokens."""

from collections.abc import Set
from typing import Any, Generic

from finetune.inputs.chat.records import BadRow, Pretokenised, Record
from finetune.inputs.chat.report import RowNotice
from finetune.inputs.clm.encoding import Encoded, RecordEncoder
from finetune.inputs.clm.fitting import Fitted, Key
from finetune.inputs.mlm.vocabulary import Frame
from finetune.inputs.rows import Place
from finetune.inputs.tokenising.entries import Entry


class DocumentEncoder(RecordEncoder):
    """Gives a document's own tokens, and then the separator."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        super().__init__(tokenizer, None, max_length)
        self._frame = Frame.of(tokenizer)
        self._leading, self._eos = [], self._frame.separator

    def __call__(self, entries: list[Entry[Record]]) -> list[tuple[Place | str, Encoded | BadRow]]:
        return [(place, self._unframed(result)) for place, result in super().__call__(entries)]

    def _unframed(self, result: Encoded | BadRow) -> Encoded | BadRow:
        """Ids that were tokenised elsewhere may have the special tokens already."""
        if isinstance(result, BadRow):
            return result
        ids, before = result.ids, self._frame.before
        if result.kind is Pretokenised:
            ids = [*(ids[len(before) :] if ids[: len(before)] == before else ids)]
            ids += [] if ids[-1:] == [self._eos] else [self._eos]
        return result._replace(ids=ids, stop_ids=())


class Blocks(Generic[Key]):
    """Cuts documents into blocks, and drops no token. It restarts at an `offset` as a causal model's `Fitter` does."""

    def __init__(self, frame: Frame, special: Set[int], max_length: int, *, joins: bool, offset: int | None) -> None:
        self._frame, self._special, self._room, self._joins = frame, special, frame.room_in(max_length), joins
        self._restart_offset = offset or 0
        self._ids: list[int] = []
        self._start: tuple[Key, int] | None = None
        self._is_in_document = False

    def add(self, entry: Key, row: Encoded) -> tuple[list[Fitted[Key]], list[RowNotice]]:
        position, self._restart_offset = self._restart_offset, 0
        is_complete, self._is_in_document = not (self._is_in_document or row.continues), row.continues
        if is_complete and not position and all(token in self._special for token in row.ids):
            return [], [RowNotice.NO_TARGET]
        blocks = []
        while position < len(row.ids):
            if not self._ids and row.ids[position] == self._frame.separator:
                position += 1
                continue
            self._start = self._start or (entry, position)
            taken = row.ids[position : position + self._room - len(self._ids)]
            self._ids += taken
            position += len(taken)
            if len(self._ids) == self._room:
                blocks += self.finish()
        return blocks if self._joins or row.continues else blocks + self.finish(), []

    def finish(self) -> list[Fitted[Key]]:
        ids, start, self._ids, self._start = self._ids, self._start, [], None
        if start is None:
            return []
        own = ids[:-1] if ids[-1] == self._frame.separator else ids
        return [Fitted([*self._frame.before, *own, *self._frame.after], [], None, *start)]
