"""A job's training, validation and test examples, as tables in the cache."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from engines.errors import UsageError
from finetune.inputs.cache.keys import tokenizer_digest
from finetune.inputs.cache.store import Cache
from finetune.inputs.cache.table import Lengths, Table, TableWriter
from finetune.inputs.chat.template import Template
from finetune.inputs.options import DataOptions, SplitName
from finetune.inputs.readers import Split, open_split
from finetune.inputs.tokenising.hold_out import hold_out
from finetune.inputs.tokenising.overlap import warn_of_overlap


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


@dataclass(frozen=True)
class Examples(Generic[D]):
    train: D
    validation: D | None
    test: D | None
    stop_token_ids: tuple[int, ...]
    """The end-of-turn or EOS tokens that training teaches, at which generation must stop."""
    max_length: int

    def by_split(self) -> dict[str, D]:
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: dataset for name, dataset in splits.items() if dataset is not None}


@dataclass(frozen=True)
class SplitTables:
    """Finds each split's table in the cache, or builds it. Any number of ranks may do so at once."""

    options: DataOptions
    key: Mapping[str, Any]
    """Everything that the examples depend on, apart from the data and how it is read."""
    columns: Mapping[str, str]
    build: Callable[[Split, TableWriter, int | None], Mapping[str, Any]]
    """Writes at most that many of a split's examples, and returns the table's notes."""
    cache_dir: str | None

    def for_training(self, seed: int) -> tuple[Table, Table | None, Table | None]:
        """The training, validation and test tables."""
        options = self.options
        splits = [self._open(name) for name in ("train", "validation", "test")]
        if splits[0] is None:
            raise UsageError("no training data is named. Pass --train_file or --dataset_name.")
        if options.validation_split_percentage is None:
            train = self._table(splits[0], options.max_train_samples)
            validation = self._scored(splits[1])
        else:
            train, validation = hold_out(self._table(splits[0], None), options, seed)
        test = self._scored(splits[2])
        warn_of_overlap("validation", validation, [train])
        warn_of_overlap("test", test, [train])
        return train, validation, test

    def for_scoring(self) -> tuple[Table | None, Table | None]:
        """The validation and test tables, where they are not held out of the training data."""
        return self._scored(self._open("validation")), self._scored(self._open("test"))

    def _open(self, name: SplitName) -> Split | None:
        return open_split(self.options, name, cache_dir=self.cache_dir)

    def _scored(self, split: Split | None) -> Table | None:
        return None if split is None else self._table(split, self.options.max_eval_samples)

    def _table(self, split: Split, limit: int | None) -> Table:
        return Cache(self.cache_dir).table(
            {**self.key, "reading": split.identity, "limit": limit},
            self.columns,
            lambda writer: self.build(split, writer, limit),
            files=split.files,
            source=split.name,
        )


def tokenising_key(tokenizer: Any, template: Template | None, max_length: int) -> dict[str, Any]:
    """The part of a table's key that does not depend on the job."""
    return {
        "tokenizer": tokenizer_digest(tokenizer),
        "template": template and [template.source, template.is_fallback, json.dumps(template.kwargs)],
        "max_length": max_length,
    }
