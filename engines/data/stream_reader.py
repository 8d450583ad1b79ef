"""The order of a stream's examples, and the processes that read them ahead of the loop.

The shards are shuffled and dealt to a few workers. A *window* holds the next examples of each worker's current shard,
and is shuffled too. While one window is trained on, the workers read the next.

Checkpoints store a cursor in this order, so the algorithm is part of their format and must never change.
"""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
import xxhash

from engines.data.sampler import Permutation
from engines.data.serialising import serialise
from engines.data.stream import Shard, Stream
from engines.distributed.interrupts import STOP_SIGNALS
from engines.errors import DamagedData, TrainingFailed, UsageError
from engines.system.seeds import derive, seed_host
from engines.system.workers import Worker

logger = logging.getLogger(__name__)

_WORKERS = 4
# The first window is a sixteenth of the full size, so that training starts soon, and each next one is twice as large.
_DOUBLINGS = 4
_STOP_POLL_SECONDS = 1.0

Example = tuple[int, bytes]
"""An example's number of tokens, and its serialised form."""


class Bookmark(NamedTuple):
    """Where a worker reads on: a shard, by its turn in the epoch, and a position in it or None for its start."""

    turn: int
    position: Any = None


class Part(NamedTuple):
    """What one worker gave to a window."""

    size: int
    end: Bookmark
    checksum: str = ""


@dataclass(frozen=True)
class Cursor:
    """How far a stream has been read. The names of the fields are keys in stream.json."""

    epoch: int
    window: int
    """The number of windows that are done, in all epochs."""
    starts: list[Bookmark]
    """Where each worker's part of the current window starts."""
    taken: int = 0
    """The number of places of the window that are done."""
    parts: list[Part] | None = None
    """None until the window has been read."""

    @classmethod
    def first(cls, stream: Stream, shuffle: bool) -> "Cursor":
        workers = min(_WORKERS, len(stream.shards)) if shuffle else 1
        return cls(0, 0, [Bookmark(turn) for turn in range(workers)])

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Cursor":
        starts = [Bookmark(*start) for start in record["starts"]]
        parts = [Part(size, Bookmark(*end), checksum) for size, end, checksum in record["parts"] or ()]
        return cls(record["epoch"], record["window"], starts, record["taken"], parts or None)

    def epochs(self, stream: Stream) -> float:
        """The passes over the stream so far. Only finished shards count, since the size of no other is known."""
        finished = sum(start.turn // len(self.starts) for start in self.starts)
        return self.epoch + finished / len(stream.shards)


class StreamReader:
    """Gives a stream's examples from a cursor on. Close it to end its workers.

    `length` counts an example's tokens. Without `verify`, a shard may have changed since the cursor was saved.
    Once `is_stopping`, it gives up on a worker that is slow: a server's outage may outlast the time left for a save.
    """

    def __init__(
        self,
        name: str,
        stream: Stream,
        cursor: Cursor,
        *,
        seed: int,
        shuffle: bool,
        length: Callable[[Any], int],
        verify: bool,
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> None:
        self.cursor, self._is_stopping = cursor, is_stopping
        self._name, self._stream, self._seed, self._shuffle, self._verify = name, stream, seed, shuffle, verify
        self._shards = _ShardReader(stream, seed, shuffle, len(cursor.starts), length, verify)
        self._workers = [Worker(self._shards, ignored_signals=STOP_SIGNALS) for _ in cursor.starts]
        self._window: list[Example | None] = []
        self._order: Sequence[int] | Permutation = ()
        self._epoch_has_examples = cursor.window > 0 or cursor.taken > 0
        self._request(cursor)

    def take(self) -> Example | None:
        """Return the next example, or None for the place of a bad row."""
        while not self._window:
            self._receive()
        example = self._window[self._order[self.cursor.taken]]
        self.cursor = replace(self.cursor, taken=self.cursor.taken + 1)
        if self.cursor.taken == len(self._window):
            self._end_window()
        return example

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _request(self, cursor: Cursor) -> None:
        """Have the workers read the cursor's window."""
        size = self._stream.window >> max(_DOUBLINGS - cursor.window, 0)
        self._busy = [
            number
            for number, start in enumerate(cursor.starts)
            if start.turn < len(self._stream.shards) and self._is_needed(number, cursor)
        ]
        for number in self._busy:
            self._workers[number].send((cursor.epoch, cursor.starts[number], max(size // len(self._workers), 1)))

    def _is_needed(self, worker: int, cursor: Cursor) -> bool:
        """A resume does not read a part of its window that is all done, which may be the end of a shard."""
        if cursor.parts is None or not self._verify:
            return True
        starts = list(accumulate((part.size for part in cursor.parts), initial=0))
        order = self._order_of(cursor, starts[-1])
        return any(starts[worker] <= order[place] < starts[worker + 1] for place in range(cursor.taken, starts[-1]))

    def _receive(self) -> None:
        """Take the cursor's window from the workers, and have them read the next."""
        cursor = self.cursor
        parts = list(cursor.parts or [Part(0, start) for start in cursor.starts])
        examples: list[list[Example | None]] = [[None] * part.size for part in parts]
        for number in self._busy:
            while not self._workers[number].answers_within(_STOP_POLL_SECONDS):
                if self._is_stopping():
                    raise DamagedData(f"{self._name} was still being read when the run was told to stop.")
            try:
                examples[number], part = self._workers[number].receive()
            except TrainingFailed as error:
                raise DamagedData(f"{self._name} cannot be read: {error}") from error
            if self._verify and cursor.parts is not None and part != parts[number]:
                raise shard_changed(self._shards.at(cursor.epoch, cursor.starts[number].turn))
            parts[number] = part
        self._window = list(chain.from_iterable(examples))
        self._order = self._order_of(cursor, len(self._window))
        self._epoch_has_examples |= any(self._window)
        self.cursor = replace(cursor, parts=parts)
        self._following = self._after(cursor, [part.end for part in parts])
        self._request(self._following)
        if cursor.taken >= len(self._window):
            self._end_window()

    def _after(self, cursor: Cursor, ends: list[Bookmark]) -> Cursor:
        if any(end.turn < len(self._stream.shards) for end in ends):
            return Cursor(cursor.epoch, cursor.window + 1, ends)
        if not self._epoch_has_examples:
            raise DamagedData(f"{self._name} has no example to train on.")
        self._epoch_has_examples = False
        return replace(Cursor.first(self._stream, self._shuffle), epoch=cursor.epoch + 1, window=cursor.window + 1)

    def _end_window(self) -> None:
        if self._following.epoch == 1 and self.cursor.epoch == 0:
            logger.info("%s has been read to its end, so its examples repeat from here on.", self._name)
        self.cursor, self._window = self._following, []

    def _order_of(self, cursor: Cursor, size: int) -> Sequence[int] | Permutation:
        if not self._shuffle:
            return range(size)
        return Permutation(size, derive(self._seed, "window", cursor.window), cursor.epoch)


def shard_changed(shard: Shard) -> DamagedData:
    return DamagedData(
        f"the shard {shard.name} has changed since the run read it. Restore it, or pass --resume_with_changes data to "
        "go on from the same position in it."
    )


@dataclass
class _ShardReader:
    """Runs in a worker, where it keeps a shard open from one request to the next."""

    stream: Stream
    seed: int
    shuffle: bool
    workers: int
    length: Callable[[Any], int]
    verify: bool

    def __post_init__(self) -> None:
        self._opened: tuple[int, int] | None = None
        self._items: Iterator[tuple[Any, Any]] = iter(())
        self._upcoming: tuple[Any, Any] | None = None

    def at(self, epoch: int, turn: int) -> Shard:
        shards, last = self.stream.shards, len(self.stream.shards) - 1
        if not self.shuffle or turn == last:
            return shards[turn]
        return shards[Permutation(last, derive(self.seed, "shards"), epoch)[turn]]

    def __call__(self, request: tuple[int, Bookmark, int]) -> tuple[list[Example | None], Part]:
        """Read at most so many examples of one shard."""
        epoch, start, count = request
        shard = self.at(epoch, start.turn)
        try:
            if self._opened != (epoch, start.turn):
                self._open(shard, epoch, start)
            examples = self._read(count)
        except DamagedData:
            raise
        except Exception as error:
            # Whatever the cause, the steps so far are valid, and this error has them saved.
            cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
            raise DamagedData(f"{shard.name} cannot be read: {cause}") from error
        end = Bookmark(start.turn + self.workers)
        if self._upcoming is not None:
            # As a checkpoint would give it back, so that the two compare equal.
            end = Bookmark(start.turn, json.loads(json.dumps(self._upcoming[1])))
        return examples, Part(len(examples), end, xxhash.xxh3_64_hexdigest(serialise(examples)))

    def _open(self, shard: Shard, epoch: int, start: Bookmark) -> None:
        # OpenMP's threads do not survive a fork.
        torch.set_num_threads(1)
        seed_host(self.seed, "shard", epoch, start.turn)
        self._opened, self._items = (epoch, start.turn), shard.read(start.position, self.verify)
        self._upcoming = next(self._items, None)

    def _read(self, count: int) -> list[Example | None]:
        """It reads one example further, so that a shard is known to be finished as soon as it is."""
        examples: list[Example | None] = []
        while self._upcoming is not None and len(examples) < count:
            example = self._upcoming[0]
            examples.append(None if example is None else (self.length(example), serialise(example)))
            self._upcoming = next(self._items, None)
        return examples
