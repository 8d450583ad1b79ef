"""A job's training, validation and test examples, as tables in the cache."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from engines.data.mixture import Mixture
from engines.data.parts import Parts
from engines.errors import UsageError
from finetune.inputs.cache.keys import tokenizer_digest
from finetune.inputs.cache.store import Cache
from finetune.inputs.cache.table import Lengths, Table, TableWriter
from finetune.inputs.chat.template import Template
from finetune.inputs.mixing import Evaluated, joined, joined_by_source, labelled_members, members, mixed, sizes_by_entry
from finetune.inputs.options import DataOptions, SplitName
from finetune.inputs.readers import Split, open_split
from finetune.inputs.sources import Source, all_sources, refuse_shared_files
from finetune.inputs.tokenising.hold_out import hold_out
from finetune.inputs.tokenising.overlap import warn_of_overlap, without_held_out


class TableDataset(ABC):
    """A map-style dataset on a cached table, whose column `ids` holds all of an example's tokens."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    @abstractmethod
    def __getitem__(self, index: int) -> dict[str, Any]: ...

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    @property
    def lengths(self) -> Lengths:
        """The number of tokens in each example."""
        return self.table.lengths("ids")

    @property
    def total_tokens(self) -> int:
        return self.table.total_length("ids")

    @property
    def fingerprint(self) -> str:
        """Equal exactly when the examples are, whatever the path or the machine."""
        return self.table.fingerprint


D = TypeVar("D", bound=TableDataset, covariant=True)
OptionsT = TypeVar("OptionsT", bound=DataOptions)
_Opened = tuple[Source[Any], dict[SplitName, Split]]


@dataclass(frozen=True)
class Examples(Generic[D]):
    """`members` gives the datasets of a set that is mixed or joined from several."""

    train: D | Mixture
    validation: D | Parts | None
    test: D | Parts | None
    stop_token_ids: tuple[int, ...]
    """The end-of-turn or EOS tokens that training teaches, at which generation must stop."""
    max_length: int

    def by_split(self) -> dict[str, D | Mixture]:
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: dataset for name, dataset in splits.items() if dataset is not None}

    def by_source(self) -> dict[str, D]:
        return labelled_members(self.by_split())


@dataclass(frozen=True)
class SourceTables:
    """Finds the table of one source's split in the cache, or builds it."""

    key: Mapping[str, Any]
    """Everything that the examples depend on, apart from the data and how it is read."""
    columns: Mapping[str, str]
    build: Callable[[Split, TableWriter, int | None], Mapping[str, Any]]
    """Writes at most that many of a split's examples, and returns the table's notes."""
    limits_rows: bool = False
    """Whether a limit counts the data's rows, each with all its examples."""

    def table(self, split: Split, limit: int | None, cache_dir: str | None) -> Table:
        return Cache(cache_dir).table(
            {**self.key, "reading": split.identity, "limit": limit},
            self.columns,
            lambda writer: self.build(split, writer, limit),
            files=split.files,
            source=split.name,
        )


@dataclass(frozen=True)
class SplitLoader(Generic[OptionsT, D]):
    """Loads the splits of all of a run's sources. Any number of ranks may do so at once."""

    options: OptionsT
    tables_for: Callable[[OptionsT], SourceTables]
    dataset: Callable[[Table], D]
    cache_dir: str | None

    def for_training(self, seed: int) -> tuple[D | Mixture, D | Parts | None, D | Parts | None]:
        """The training, validation and test sets."""
        opened = self._open("train", "validation", "test")
        training = [(source, splits["train"]) for source, splits in opened if "train" in splits]
        if not training:
            raise UsageError("no training data is named. Pass --train_file or --dataset_name.")
        refuse_shared_files((source, split.files) for source, split in training)
        own, held_out = {}, {}
        for source, split in training:
            if source.options.validation_split_percentage is None:
                own[source.name] = self._table(source, split, source.options.max_train_samples)
            else:
                own[source.name], held_out[source.name] = self._held_out(source, split, seed)
        tables = [without_held_out(name, table, held_out) for name, table in own.items()]
        validation, test = self._evaluated(opened, "validation", held_out), self._evaluated(opened, "test", {})
        for name, sets in (("validation", validation), ("test", test)):
            for each in sets:
                warn_of_overlap(f"{each.source} {name}".lstrip(), each.dataset.table, tables)
        train = mixed([source for source, _ in training], [self.dataset(table) for table in tables])
        return train, joined(validation), joined_by_source(test)

    def for_scoring(self, seed: int) -> tuple[D | Parts | None, D | Parts | None]:
        """The validation and test sets. The training data is read only if they are held out of it."""
        if any(source.options.validation_split_percentage for source in all_sources(self.options)):
            return self.for_training(seed)[1:]
        opened = self._open("validation", "test")
        validation, test = self._evaluated(opened, "validation", {}), self._evaluated(opened, "test", {})
        return joined(validation), joined_by_source(test)

    def _open(self, *names: SplitName) -> list[_Opened]:
        """All at once, so that a missing file is noticed before any other is tokenised."""
        opened = []
        for source in all_sources(self.options):
            wanted = (name for name in names if name in source.splits)
            splits = {name: open_split(source.options, name, cache_dir=self.cache_dir) for name in wanted}
            opened.append((source, {name: split for name, split in splits.items() if split is not None}))
        return opened

    def _evaluated(self, opened: list[_Opened], name: SplitName, held_out: Mapping[str, Table]) -> list[Evaluated[D]]:
        sets = []
        for source, splits in opened:
            if source.name in held_out:
                table = held_out[source.name]
                sets.append(Evaluated(source.name, self.dataset(table), {name: len(table)}))
            elif name in splits:
                table = self._table(source, splits[name], source.options.max_samples(name))
                sizes = sizes_by_entry(splits[name], table.notes["examples_by_file"], len(table))
                sets.append(Evaluated(source.name, self.dataset(table), sizes))
        return sets

    def _table(self, source: Source[OptionsT], split: Split, limit: int | None) -> Table:
        return self.tables_for(source.options).table(split, limit, self.cache_dir)

    def _held_out(self, source: Source[OptionsT], split: Split, seed: int) -> tuple[Table, Table]:
        tables = self.tables_for(source.options)
        whole = tables.table(split, None, self.cache_dir)
        try:
            return hold_out(whole, source.options, seed, limits_rows=tables.limits_rows)
        except UsageError as error:
            if not source.name:
                raise
            advice = "Set validation_split_percentage to null in its entry of datasets."
            raise UsageError(f"the source {source.name}: {error} {advice}") from error


def notes_of(*datasets: TableDataset | Mixture | None) -> list[dict[str, Any]]:
    """The notes of each table behind the datasets, once: rows that are held out share those of the training rows."""
    tables = [member.table for dataset in datasets for member in members(dataset)]
    return list({table.folder: table.notes for table in tables}.values())


def summed_notes(train: TableDataset | Mixture) -> dict[str, Any]:
    """The counts in the notes of all sources, added up, and the names of all their `shapes`."""
    first, *_ = all_notes = notes_of(train)
    counts = {key: sum(notes[key] for notes in all_notes) for key, value in first.items() if type(value) is int}
    return counts | {"shapes": list(dict.fromkeys(shape for notes in all_notes for shape in notes["shapes"]))}


def summed_counts(*datasets: TableDataset | Mixture | None) -> Counter[str]:
    """What a `TableBuilder` counted in the datasets' files, held-out rows included."""
    return sum((Counter(notes["counts"]) for notes in notes_of(*datasets)), Counter())


def stop_token_ids(*datasets: TableDataset | Mixture | None) -> tuple[int, ...]:
    return tuple(sorted({token for notes in notes_of(*datasets) for token in notes["stop_ids"]}))


def tokenising_key(tokenizer: Any, template: Template | None, max_length: int) -> dict[str, Any]:
    """The part of a table's key that does not depend on the job."""
    return {
        "tokenizer": tokenizer_digest(tokenizer),
        "template": template and [template.source, template.is_fallback, json.dumps(template.kwargs)],
        "max_length": max_length,
    }
