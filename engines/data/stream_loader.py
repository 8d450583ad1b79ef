"""The steps of a streamed run. Rank 0 reads each step and broadcasts it, so the order cannot depend on the layout."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import torch

from engines.data.batch import Collator
from engines.data.loader import Loader, MicroBatch
from engines.data.sampler import Draw, Position, Sampler
from engines.data.serialising import deserialise, serialise
from engines.data.stream import StreamData
from engines.data.stream_reader import Cursor, Example, StreamReader
from engines.distributed.world import World
from engines.system.seeds import derive


@dataclass(frozen=True)
class StreamSampler(Sampler):
    """The size of a stream is not known, so the whole run counts as one epoch, as it does in the Trainer."""

    def advanced(self, position: Position, steps: int) -> Position:
        return Position(0, position.offset + steps * self.batch_size)


class StreamFeed:
    """Hands all ranks the examples of each step in turn, and knows the streams' cursors before that step."""

    def __init__(self, data: StreamData, world: World) -> None:
        self._data, self._world = data, world
        self._readers: list[StreamReader] = []
        self._cursors: dict[Position, Sequence[Cursor]] = {}
        self._last: tuple[Position, list[Example | None]] | None = None

    def start_at(self, position: Position, cursors: Sequence[Cursor]) -> None:
        self._cursors = {position: cursors}

    def cursors_at(self, position: Position) -> Sequence[Cursor]:
        """`position` is that of the last step that was read, or of the one after it."""
        return self._cursors[position]

    def open(
        self, position: Position, sampler: Sampler, collator: Collator, *, verify: bool, is_stopping: Callable[[], bool]
    ) -> None:
        """Start the workers, on rank 0."""
        if not self._world.is_main:
            return
        length = collator.length if collator.has_tokens else lambda example: 1
        sources = zip(self._data.streams.items(), self._cursors[position], strict=True)
        for (name, stream), cursor in sources:
            # Not by the source's number, so that a resume may add or remove other sources.
            seed = derive(sampler.seed, "stream", len(stream.shards), stream.last_shard.name)
            self._readers.append(
                StreamReader(
                    name,
                    stream,
                    cursor,
                    seed=seed,
                    shuffle=sampler.shuffle,
                    length=length,
                    verify=verify,
                    is_stopping=is_stopping,
                )
            )

    def close(self) -> None:
        while self._readers:
            self._readers.pop().close()

    def step_at(self, position: Position, sampler: Sampler) -> list[Example | None] | None:
        """Collective. If reading fails, rank 0 raises and the others get None. The last step may be asked again."""
        if self._last is None or self._last[0] != position:
            message = b""
            try:
                if self._world.is_main:
                    message = self._read(position, sampler.batch_size)
            finally:
                message = self._broadcast(message)
            if not message:
                return None
            examples, cursors = deserialise(message)
            following = sampler.advanced(position, 1)
            self._cursors = {position: self._cursors[position], following: list(map(Cursor.from_record, cursors))}
            self._last = position, examples
        return self._last[1]

    def _read(self, position: Position, count: int) -> bytes:
        sources = (self._data.interleaving.locate(position.offset + slot)[0] for slot in range(count))
        examples = [self._readers[source].take() for source in sources]
        return serialise([examples, [asdict(reader.cursor) for reader in self._readers]])

    def _broadcast(self, message: bytes) -> bytes:
        if self._world.size == 1:
            return message
        size = torch.tensor([len(message)])
        self._world.broadcast(size)
        if not size.item():
            return b""
        buffer = bytearray(message if self._world.is_main else int(size))
        self._world.broadcast(torch.frombuffer(buffer, dtype=torch.uint8))
        return bytes(buffer)


@dataclass(frozen=True, kw_only=True)
class StreamLoader(Loader):
    """Its `step_at` is collective, so it has no DataLoader workers. An example's index is its place in the run."""

    data: StreamData
    feed: StreamFeed

    def step_at(self, position: Position) -> list[MicroBatch]:
        examples = self.feed.step_at(position, self.sampler)
        if examples is None:
            return []
        present = {position.offset + slot: example for slot, example in enumerate(examples) if example is not None}
        if not present:
            # Only bad rows. The step still runs, so that no later one moves.
            return [MicroBatch(self.collate([self.data.dataset[0]], [Draw(0, position.offset, 0)]), [])]
        locate = self.data.interleaving.locate
        draws = [Draw(place - position.offset, place, 0, locate(place)[0]) for place in present]
        read = functools.cache(lambda draw: deserialise(present[draw.example][1]))
        return self.divide(draws, [max(length, 1) for length, _ in present.values()], read)
