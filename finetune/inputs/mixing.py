"""Putting the datasets of a run's sources together for the engine, and looking at them one by one again."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from engines.data.mixture import Mixture
from engines.data.parts import Parts
from finetune.inputs.readers import FileSplit, Split
from finetune.inputs.rows import Place
from finetune.inputs.source_names import named_parts
from finetune.inputs.sources import Source

D = TypeVar("D")


class Evaluated(NamedTuple, Generic[D]):
    """One source's validation or test set. `sizes` has its examples from each path that names its files."""

    source: str
    dataset: D
    sizes: Mapping[str, int]


def mixed(sources: Sequence[Source[Any]], datasets: Sequence[D]) -> D | Mixture:
    """The training data. A lone source is no mixture, so it keeps the order of a run that names no weights."""
    if len(datasets) == 1:
        return datasets[0]
    weights = [source.weight for source in sources if source.weight is not None]
    return Mixture({source.name: dataset for source, dataset in zip(sources, datasets, strict=True)}, weights or None)


def joined(sets: Sequence[Evaluated[D]]) -> D | Parts | None:
    """One set to evaluate on, in which each source or file is a part with a loss of its own."""
    if sizes := named_parts([(each.source, each.sizes) for each in sets]):
        return Parts({each.source: each.dataset for each in sets}, sizes)
    return sets[0].dataset if sets else None


def joined_by_source(sets: Sequence[Evaluated[D]]) -> D | Parts | None:
    """The same for test sets, in which a source's files make one part."""
    return joined([each._replace(sizes={"test": sum(each.sizes.values())}) for each in sets])


def members(dataset: D | Mixture | None) -> list[D]:
    """The datasets that were mixed or joined."""
    return [] if dataset is None else list(by_source(dataset).values())


def by_source(dataset: D | Mixture) -> Mapping[str, D]:
    """The same by their sources' names. A dataset that is no mixture has the empty name."""
    return dataset.sources if isinstance(dataset, Mixture) else {"": dataset}


def labelled_members(splits: Mapping[str, D | Mixture]) -> dict[str, D]:
    """The datasets of all splits, under labels such as "train (chats)", or "train" where nothing is mixed."""
    return {
        f"{split} ({source})" if source else split: member
        for split, dataset in splits.items()
        for source, member in by_source(dataset).items()
    }


def ranges_of(dataset: Any) -> list[range]:
    """The examples of each source or part."""
    if isinstance(dataset, Parts):
        return list(dataset.parts.values())
    if isinstance(dataset, Mixture):
        return [range(*bounds) for bounds in itertools.pairwise(dataset.starts)]
    return [range(len(dataset))]


def count_per_epoch(train: D | Mixture, count: Callable[[D], Any]) -> Any:
    """How many examples of some kind an epoch has, on average. `count` says how many of them a source has."""
    if not isinstance(train, Mixture):
        return count(train)
    if train.weights is None:
        return sum(map(count, members(train)))
    sources = zip(train.sources.values(), train.shares, strict=True)
    return sum(count(source) * share * len(train) / len(source) for source, share in sources)


def class_counts_per_epoch(train: Any) -> dict[str, float]:
    """The examples of each class in an epoch, from the `class_counts` of a classifier's sources."""
    counts = count_per_epoch(train, lambda source: np.array(list(source.class_counts.values())))
    return dict(zip(members(train)[0].class_counts, counts.tolist(), strict=True))


class FileTally:
    """Counts a split's examples by the file that they come from."""

    def __init__(self, split: Split) -> None:
        self._files = split.files
        self._counts: Counter[str] = Counter()

    def add(self, place: Place | str, examples: int = 1) -> None:
        self._counts[file_of(place)] += examples

    def counts(self) -> list[int]:
        """In the order of the files, since a cached table outlives their paths."""
        return [self._counts[str(path)] for path in self._files]


def file_of(place: Place | str) -> str:
    return (place if isinstance(place, str) else place.source).partition(', sheet "')[0]


def parts_by_file(split: Split) -> dict[str, int]:
    """The number of the part that each file is scored in, if the split has several."""
    return dict(zip(map(str, split.files), split.parts, strict=False)) if isinstance(split, FileSplit) else {}


def sizes_by_entry(split: Split, by_file: Sequence[int], examples: int) -> dict[str, int]:
    """How many of a split's first `examples` come from each file, folder or glob that the user named."""
    if not isinstance(split, FileSplit) or not split.entries:
        return {split.name: examples}
    sizes = dict.fromkeys(split.entries, 0)
    for entry, count in zip(split.entries, by_file, strict=True):
        taken = min(count, examples)
        sizes[entry] += taken
        examples -= taken
    return sizes
