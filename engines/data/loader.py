"""Reads and collates this rank's local batch for each step, ahead of the loop if there are workers."""

import functools
import signal
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from engines.data import DOCUMENT_LENGTHS
from engines.data.batch import Batch, Collator
from engines.data.dataset import Data
from engines.data.microbatches import MicroBatchLimits, assign_micro_batches, largest_micro_batch
from engines.data.sampler import Draw, Position, Sampler
from engines.distributed.interrupts import STOP_SIGNALS
from engines.errors import DamagedData
from engines.system.seeds import seed_host


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward pass, with the dataset indices of its examples.

    If `examples` is empty, it is a dummy batch with zero weight, which runs only to match the other ranks' collectives.
    If examples were separated into their documents, each entry stands for one of those.
    """

    batch: Batch
    examples: list[int]
    draws: Sequence[Draw] = ()
    lengths: Sequence[int] = ()
    """The tokens of each example, or 1 where they are not known before collation."""
    largest_in_step: int | None = None
    """The tokens, with padding, of the step's largest micro-batch on any rank. None if the lengths do not tell."""

    @property
    def example_count(self) -> int:
        """An example counts where its first document is."""
        return len(self.examples) - sum(draw.document > 0 for draw in self.draws)

    def pin_memory(self) -> "MicroBatch":
        """Called by the DataLoader; with workers, on a thread that runs ahead of the loop."""
        return replace(self, batch=self.batch.map(lambda t: t.contiguous().pin_memory() if t.is_cpu else t))


@dataclass(frozen=True)
class Loader:
    """The micro-batches of one data parallel `rank`, out of `ranks`."""

    data: Data
    sampler: Sampler
    collator: Collator
    limits: MicroBatchLimits
    rank: int
    ranks: int
    workers: int = 0
    pins_examples: bool = False
    """Whether an example always goes to the same rank, its `owner`."""

    def steps(self, start: Position, count: int) -> Generator[list[MicroBatch], None, None]:
        """Yield the micro-batches of each of the next `count` steps. Close the generator to stop the workers."""
        options = dict(self.data.worker_options) if self.workers else {}
        options["worker_init_fn"] = functools.partial(_start_worker, options.get("worker_init_fn"))
        loader = DataLoader(
            _Steps(self, start, count),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.workers,
            generator=torch.Generator(),
            # A copy to the GPU is asynchronous only from pinned memory.
            pin_memory=torch.cuda.is_initialized(),
            **options,
        )
        for step in loader:
            if isinstance(step, DamagedData):
                raise step
            yield step

    def step_at(self, position: Position) -> list[MicroBatch]:
        """Return this rank's micro-batches for the step that starts at `position`."""
        draws = self.sampler.draws_at(position)
        read = functools.cache(self._read)
        return self.divide(draws, [self._length(draw, read) for draw in draws], read)

    def divide(self, draws: Sequence[Draw], lengths: Sequence[int], read: Callable[[Draw], Any]) -> list[MicroBatch]:
        """Divide a step among the ranks, and return this rank's micro-batches."""
        owners = [self.owner(draw.example) for draw in draws] if self.pins_examples else None
        by_rank = assign_micro_batches(lengths, self.ranks, self.limits, owners, self.collator.longest_shared)
        if self._separates_documents(draws, read):
            return self._divide_documents(draws, by_rank, max(lengths), read)
        return self._micro_batches(by_rank, draws, lengths, read)

    def _separates_documents(self, draws: Sequence[Draw], read: Callable[[Draw], Any]) -> bool:
        """Judged by one example of each source, so that a rank need not read the whole step of other data."""
        if not self.collator.separates_documents or self.data.collate_fn is not None or self.pins_examples:
            return False
        examples = map(read, {draw.source: draw for draw in draws}.values())
        return any(isinstance(example, Mapping) and example.get(DOCUMENT_LENGTHS) is not None for example in examples)

    def _divide_documents(
        self, draws: Sequence[Draw], by_rank: list[list[list[int]]], longest: int, read: Callable[[Draw], Any]
    ) -> list[MicroBatch]:
        """Keep each example on its rank, but group that rank's documents as if they were examples."""
        ranks = {member: rank for rank, groups in enumerate(by_rank) for group in groups for member in group}
        documents, owners = {}, []
        for member, draw in enumerate(draws):
            for number, document in enumerate(self.collator.documents(read(draw), draw.example)):
                documents[draw._replace(document=number)] = document
                owners.append(ranks[member])
        limits = self.limits
        if limits.examples is not None:
            limits = replace(limits, tokens=min(limits.tokens, limits.examples * longest), examples=None)
        lengths = list(map(self.collator.length, documents.values()))
        by_rank = assign_micro_batches(lengths, self.ranks, limits, owners, self.collator.longest_shared)
        return self._micro_batches(by_rank, list(documents), lengths, documents.__getitem__)

    def _micro_batches(
        self, by_rank: list[list[list[int]]], draws: Sequence[Draw], lengths: Sequence[int], read: Callable[[Draw], Any]
    ) -> list[MicroBatch]:
        shortest = draws[lengths.index(min(lengths))]
        # A caller's `collate_fn` may tokenise the examples, or pad them further.
        largest = None if self.data.collate_fn else largest_micro_batch(by_rank, lengths, self.limits)
        step = []
        for members in by_rank[self.rank]:
            chosen = [draws[member] for member in members]
            batch = self.collate([read(draw) for draw in chosen or [shortest]], chosen or [shortest])
            indices = [draw.example for draw in chosen]
            step.append(MicroBatch(batch, indices, chosen, [lengths[member] for member in members], largest))
        return step

    def collate(self, examples: list[Any], draws: Sequence[Draw]) -> Batch:
        if self.data.collate_fn is None:
            return self.collator.collate_draws(examples, draws)
        numbers = [draw.example for draw in draws]
        seed_host(self.sampler.seed, "collate", draws[0].epoch, numbers[0])
        return self.collator.from_collated(self.data.collate_fn(examples), numbers)

    def owner(self, index: int) -> int:
        return index % self.ranks

    def own_lengths(self) -> dict[int, int]:
        """Return the length of each example pinned to this rank.

        It reads them all, unless the dataset has `lengths`.
        """
        own = (index for index in range(self.sampler.size) if self.owner(index) == self.rank)
        return {index: self._length(Draw(0, index, 0), self._read) for index in own}

    def _read(self, draw: Draw) -> Any:
        return self.data.read(draw.example, self.sampler.seed, draw.epoch)

    def _length(self, draw: Draw, read: Callable[[Draw], Any]) -> int:
        if not self.collator.has_tokens:
            return 1
        known = self._known_lengths
        return max(1, self.collator.length(read(draw)) if known is None else int(known[draw.example]))

    @functools.cached_property
    def _known_lengths(self) -> Any:
        """Asked for once, since a caller's dataset may compute them anew each time."""
        return getattr(self.data.dataset, "lengths", None) if self.collator.uses_dataset_lengths else None


@dataclass(frozen=True)
class _Steps(Dataset[list[MicroBatch] | DamagedData]):
    loader: Loader
    start: Position
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> list[MicroBatch] | DamagedData:
        try:
            return self.loader.step_at(self.loader.sampler.advanced(self.start, number))
        except DamagedData as error:
            # Raised in a worker, it would arrive with a traceback in its message.
            return error


def _unchanged(step: Any) -> Any:
    return step


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    # Launchers and terminals signal the workers too. A worker that died would fail the rank before it could save.
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
    if worker_init_fn is not None:
        worker_init_fn(worker_id)
