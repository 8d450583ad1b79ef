"""What a run does differently for a map-style dataset, which may be a mixture, and for streams."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from engines.checkpoint.resuming import Checkpoint
from engines.checkpoint.state import TrainState
from engines.config.run_config import RunConfig
from engines.data.batch import Collator
from engines.data.dataset import Data, digest, total_tokens
from engines.data.loader import Loader, MicroBatch
from engines.data.microbatches import MicroBatchLimits
from engines.data.mixture import Mixture, MixtureSampler
from engines.data.sampler import Position, Sampler
from engines.data.stream import StreamData
from engines.data.stream_loader import StreamFeed, StreamLoader, StreamSampler
from engines.data.stream_reader import Cursor
from engines.errors import UsageError
from engines.reporting.sources import Sources, planned_sources
from engines.system.seeds import keeping_generators
from engines.trainer import changes, stream_file
from engines.trainer.changes import DATA, DATA_SIZE, WEIGHTS, Change

logger = logging.getLogger(__name__)

_EXAMPLES_PROBED = 4
_NOTHING_READ = {"examples": 0, "tokens": 0, "epochs": 0.0}
_SAMPLER_SETTINGS = ("global_batch_size", "seed", "shuffle", "dataloader_drop_last")


def training_data(data: Data, run_config: RunConfig) -> "TrainingData":
    return Streams(data, run_config) if isinstance(data, StreamData) else TrainingData(data, run_config)


class TrainingData:
    """A map-style dataset. Its order is a function of the position, so a checkpoint needs nothing else."""

    def __init__(self, data: Data, run_config: RunConfig) -> None:
        self._data, self._run_config, self._settings = data, run_config, run_config.settings
        self._mixture = data.dataset if isinstance(data.dataset, Mixture) else None
        self.identity = self._identity()
        """The data's part of the run's identity."""

    def sampler(self, batch_size: int) -> Sampler:
        settings, mixture = self._settings, self._mixture
        order = len(self._data), batch_size, settings.seed, settings.shuffle, settings.dataloader_drop_last
        if mixture is None:
            return Sampler(*order)
        return MixtureSampler(*order, interleaving=mixture.interleaving, starts=mixture.starts)

    def loader(self, sampler: Sampler, collator: Collator, limits: MicroBatchLimits, pins_examples: bool) -> Loader:
        mesh, workers = self._run_config.mesh, self._settings.dataloader_num_workers
        return Loader(self._data, sampler, collator, limits, mesh.dp_rank, mesh.dp_size, workers, pins_examples)

    def start(self, state: TrainState) -> None:
        """Prepare a run that has read nothing yet."""
        state.sources = [dict(_NOTHING_READ) for _ in self._shares()]

    def count(self, micro_batches: Iterable[MicroBatch]) -> list[float]:
        """This rank's examples and tokens of each source, for the caller to all-reduce and to pass to `add`."""
        counts = [0.0] * (2 * len(self._shares()))
        if counts and self._run_config.mesh.reports_loss:
            for micro in micro_batches:
                # A caller's collator may tokenise, so only its batch's tokens are known.
                scale = micro.batch.tokens / max(sum(micro.lengths), 1) if self._data.collate_fn else 1
                for draw, length in zip(micro.draws, micro.lengths, strict=True):
                    counts[2 * draw.source] += draw.document == 0
                    counts[2 * draw.source + 1] += scale * length if micro.batch.tokens else 0
        return counts

    def add(self, state: TrainState, counts: Sequence[float]) -> None:
        """Add a step's counts to the state, whose position is already the next step's."""
        for number, source in enumerate(state.sources):
            source["examples"] += int(counts[2 * number])
            source["tokens"] += round(counts[2 * number + 1])
            source["epochs"] = self._epochs(state, number)

    @contextmanager
    def reading(
        self, state: TrainState, sampler: Sampler, collator: Collator, is_stopping: Callable[[], bool]
    ) -> Iterator[None]:
        """The loaders work within this block. They wait for no server once `is_stopping`."""
        yield

    def describe_size(self) -> str:
        return f"{len(self._data):,} examples"

    def mean_tokens(self) -> float | None:
        """The tokens of an average training example, if they are known without reading the examples."""
        mean = 0.0
        for dataset, share in zip(self._sources(), self._shares() or [1.0], strict=True):
            if (tokens := total_tokens(dataset)) is None:
                return None
            mean += share * tokens / len(dataset)
        return mean

    def holds_blocks(self) -> bool:
        """Whether any source says that its examples are full blocks of joined documents."""
        return any(getattr(source, "holds_blocks", False) for source in self._sources())

    def planned_sources(self, sampler: Sampler, end: Position) -> Sources:
        return planned_sources(self._mixture, end.epoch * sampler.size + end.offset) if self._mixture else {}

    def trained_sources(self, state: TrainState) -> Sources:
        if self._mixture is None:
            return {}
        parts = zip(self._mixture.sources, self._mixture.sizes, self._shares(), state.sources, strict=True)
        return {name: {"share": share, "size": size, **counts} for name, size, share, counts in parts}

    def upcoming_examples(self, sampler: Sampler, position: Position) -> str | None:
        """For a dataset with no fingerprint: a digest of the next few examples, which a resume reads in any case."""
        if self.identity[DATA] is not None:
            return None
        with keeping_generators(self._run_config.world.device):
            draws = sampler.draws_at(position)[:_EXAMPLES_PROBED]
            return digest(self._data.read(draw.example, sampler.seed, draw.epoch) for draw in draws)

    def files(self, state: TrainState) -> dict[str, bytes]:
        """What a checkpoint needs besides the position, by file name."""
        return {}

    def check_resume(
        self, checkpoint: Checkpoint, state: TrainState, sampler: Sampler, changed: Collection[str]
    ) -> Change | None:
        """Collective. Return a change to the data that the identity does not show. `changed` are the keys that do."""
        # With another batch size or order, other examples come next, whatever the data.
        if not {DATA, DATA_SIZE, WEIGHTS, *_SAMPLER_SETTINGS}.isdisjoint(changed):
            return None
        is_same = checkpoint.manifest.upcoming_examples == self.upcoming_examples(sampler, state.position)
        return None if is_same else Change.of(DATA)

    def resume(self, state: TrainState, changed: Collection[str]) -> None:
        """Put the position in `state` right, once the changes are accepted."""
        if not {DATA, DATA_SIZE, WEIGHTS, "seed", "shuffle"}.isdisjoint(changed):
            logger.warning("The examples' order is no longer the checkpoint's, so the epoch starts again.")
            state.position = Position(state.position.epoch)
        if DATA in changed or len(state.sources) != len(self._shares()):
            self.start(state)

    def _identity(self) -> dict[str, Any]:
        weights = {WEIGHTS: list(self._mixture.shares)} if self._mixture else {}
        return {DATA_SIZE: len(self._data), DATA: self._data.fingerprint(), **weights}

    def _sources(self) -> Iterable[Any]:
        return self._mixture.sources.values() if self._mixture else [self._data.dataset]

    def _shares(self) -> Sequence[float]:
        return self._mixture.shares if self._mixture else ()

    def _epochs(self, state: TrainState, source: int) -> float:
        assert self._mixture is not None
        return state.sources[source]["examples"] / self._mixture.sizes[source]


class Streams(TrainingData):
    """One or more streams. A checkpoint holds a cursor for each, and a list of its shards."""

    _data: StreamData

    def __init__(self, data: StreamData, run_config: RunConfig) -> None:
        super().__init__(data, run_config)
        if self._settings.max_steps <= 0:
            raise UsageError("the size of a stream is not known, so it needs --max_steps in place of epochs.")
        self._feed = StreamFeed(data, run_config.world)
        self._resumed: list[stream_file.Resumed] = []

    def sampler(self, batch_size: int) -> Sampler:
        settings = self._settings
        return StreamSampler(settings.max_steps * batch_size, batch_size, settings.seed, settings.shuffle)

    def loader(self, sampler: Sampler, collator: Collator, limits: MicroBatchLimits, pins_examples: bool) -> Loader:
        if pins_examples:
            raise UsageError(
                "--activation_compression delta keeps each example's activations for the next epoch, which a stream "
                "is too large for. Use direct."
            )
        mesh = self._run_config.mesh
        return StreamLoader(
            data=self._data,
            sampler=sampler,
            collator=collator,
            limits=limits,
            rank=mesh.dp_rank,
            ranks=mesh.dp_size,
            feed=self._feed,
        )

    def start(self, state: TrainState) -> None:
        streams = self._data.streams.values()
        self._feed.start_at(state.position, [Cursor.first(stream, self._settings.shuffle) for stream in streams])
        super().start(state)

    @contextmanager
    def reading(
        self, state: TrainState, sampler: Sampler, collator: Collator, is_stopping: Callable[[], bool]
    ) -> Iterator[None]:
        """Enter it before the model loads: the workers then read meanwhile, and their forks hold no copy of it."""
        with closing(self._feed):
            if not state.is_done:
                verify = not changes.is_allowed(self._settings, Change.of(DATA))
                with self._run_config.world.together():
                    self._feed.open(state.position, sampler, collator, verify=verify, is_stopping=is_stopping)
            yield

    def describe_size(self) -> str:
        shards = sum(len(stream.shards) for stream in self._data.streams.values())
        return f"a stream of {shards:,} {'shard' if shards == 1 else 'shards'}"

    def mean_tokens(self) -> None:
        return None

    def planned_sources(self, sampler: Sampler, end: Position) -> Sources:
        parts = zip(self._data.streams, self._shares(), self._data.interleaving.counts(end.offset), strict=True)
        planned = {name: {"share": share, "examples": count} for name, share, count in parts}
        return planned if len(planned) > 1 else {}

    def trained_sources(self, state: TrainState) -> Sources:
        parts = zip(self._data.streams, self._shares(), state.sources, strict=True)
        return {name: {"share": share, **counts} for name, share, counts in parts}

    def upcoming_examples(self, sampler: Sampler, position: Position) -> None:
        return None

    def files(self, state: TrainState) -> dict[str, bytes]:
        cursors = self._feed.cursors_at(state.position)
        return {stream_file.FILE_NAME: stream_file.content(self._data.streams, cursors, self._settings)}

    def check_resume(
        self, checkpoint: Checkpoint, state: TrainState, sampler: Sampler, changed: Collection[str]
    ) -> Change | None:
        world, resumed = self._run_config.world, None
        with world.together():
            if world.is_main:
                resumed = stream_file.compare(checkpoint, self._data.streams, self._settings)
        self._resumed = [stream_file.Resumed(*each) for each in world.gather(resumed)[0]]
        differences = [each.difference for each in self._resumed if each.difference]
        return Change.of(DATA, "; ".join(differences)) if differences else None

    def resume(self, state: TrainState, changed: Collection[str]) -> None:
        """Each stream goes on where it was, whatever became of the others and of the weights."""
        cursors, totals = [], []
        for (name, stream), resumed in zip(self._data.streams.items(), self._resumed, strict=True):
            if resumed.number is None:
                logger.warning("%s is not the stream that the checkpoint read, so it starts at its beginning.", name)
                cursors.append(Cursor.first(stream, self._settings.shuffle))
                totals.append(dict(_NOTHING_READ))
            else:
                cursors.append(Cursor.from_record(resumed.cursor))
                totals.append(state.sources[resumed.number])
        state.position, state.sources = Position(0, state.position.offset), totals
        self._feed.start_at(state.position, cursors)

    def _identity(self) -> dict[str, Any]:
        streams = [stream.identity for stream in self._data.streams.values()]
        return {DATA_SIZE: None, DATA: digest(streams), WEIGHTS: list(self._shares())}

    def _sources(self) -> Iterable[Any]:
        return self._data.streams.values()

    def _shares(self) -> Sequence[float]:
        return self._data.interleaving.shares

    def _epochs(self, state: TrainState, source: int) -> float:
        return self._feed.cursors_at(state.position)[source].epochs([*self._data.streams.values()][source])
