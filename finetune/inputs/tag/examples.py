"""The tagging job's training, validation and test examples, and the tags that the model gets an output for."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from engines.data import IGNORE_INDEX
from engines.data.dataset import digest
from engines.data.mixture import Mixture
from engines.data.parts import Parts
from engines.errors import UsageError
from engines.objectives.tagging.entities import OUTSIDE, PREFIXED, Scheme
from finetune.inputs.cache.table import Table, cell_text
from finetune.inputs.chat.report import quoted
from finetune.inputs.labels.class_names import read_class_file
from finetune.inputs.mixing import members
from finetune.inputs.rows import Notices
from finetune.inputs.tag.building import TAG_SEPARATOR, TagBuilder
from finetune.inputs.tag.cells import normalised
from finetune.inputs.tag.options import TagDataOptions
from finetune.inputs.tag.words import WordEncoder
from finetune.inputs.tokenising.hold_out import SAME_ROW
from finetune.inputs.tokenising.splits import SplitLoader, TableDataset, notes_of, summed_counts

logger = logging.getLogger(__name__)

MAX_TAGS = 10_000


class TagDataset(TableDataset):
    """Each example is a window. It can be read once `number_tags` has been called, which needs all the run's data."""

    def __init__(self, table: Table, *, labels_all_tokens: bool) -> None:
        super().__init__(table)
        self._labels_all_tokens = labels_all_tokens
        self._numbers: dict[str, int] = {}
        self._inside = np.empty(0, np.int64)

    def number_tags(self, tags: Sequence[str], other_tags: Sequence[str]) -> None:
        self._numbers = {tag: number for number, tag in enumerate((*tags, *other_tags))}
        inside = {f"B-{tag[2:]}": self._numbers[tag] for tag in tags if tag.startswith("I-")}
        self._inside = np.array([inside.get(tag, number) for tag, number in self._numbers.items()])

    @property
    def fingerprint(self) -> str:
        return digest([super().fingerprint, "all tokens"]) if self._labels_all_tokens else super().fingerprint

    def count_texts(self) -> int:
        return len(self) - self.table.total_length(SAME_ROW)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.table[index]
        ids, pieces = row["ids"].astype(np.int64), row["pieces"].astype(np.int64).reshape(-1, 2)
        tags = [self._numbers[tag] for tag in cell_text(row["tags"]).split(TAG_SEPARATOR)]
        labels = np.full(len(ids), IGNORE_INDEX)
        if self._labels_all_tokens:
            for (start, stop), tag in zip(pieces, tags, strict=True):
                labels[start:stop] = self._inside[tag]
        labels[pieces[:, 0]] = tags
        words = {"word_starts": pieces[:, 0], "word_ends": pieces[:, 1]}
        example = {"input_ids": ids, "labels": labels, **words, "continues": len(row[SAME_ROW]) > 0}
        return example | {"token_type_ids": row["types"]} if len(row["types"]) else example


@dataclass(frozen=True)
class TagExamples:
    train: TagDataset | Mixture | None
    validation: TagDataset | Parts | None
    test: TagDataset | Parts | None
    tags: tuple[str, ...]
    """Those of the model's outputs, in order."""
    other_tags: tuple[str, ...]
    """Those that only the validation or test data has."""
    encoder: WordEncoder

    def by_split(self) -> dict[str, TagDataset | Mixture]:
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: dataset for name, dataset in splits.items() if dataset is not None}

    def tag_counts(self) -> dict[str, int]:
        """How many words of the training files have each of `tags`."""
        counts = summed_counts(self.train)
        return {tag: counts[tag] for tag in self.tags}


def load_tag_examples(
    options: TagDataOptions,
    encoder: WordEncoder,
    *,
    model_tags: Sequence[str] = (),
    trains: bool = True,
    cache_dir: str | None = None,
    seed: int = 0,
) -> TagExamples:
    """`model_tags` are those of a trained model's head. Without training, they also name tags that are numbers."""
    given = _class_file_names(options)
    loader = SplitLoader(
        options,
        lambda own: TagBuilder(own, encoder, given, () if trains else model_tags).tables(),
        lambda table: TagDataset(table, labels_all_tokens=options.label_all_tokens),
        cache_dir,
    )
    train, validation, test = loader.for_training(seed) if trains else (None, *loader.for_scoring(seed))
    evaluated = summed_counts(validation, test)
    if train is None:
        tags = _as_the_model_names(model_tags, given or _recorded(validation, test))
    else:
        tags = _training_tags(summed_counts(train), given or _recorded(train), model_tags)
    others = _in_order(evaluated.keys() - set(tags))
    _refuse_case_variants([*tags, *others], given)
    _warn_of_unprefixed([*tags, *others])
    _check_other_tags(others, evaluated, tags, "the training data" if trains else "the model")
    for dataset in (*members(train), *members(validation), *members(test)):
        dataset.number_tags(tags, others)
    return TagExamples(train, validation, test, tags, others, encoder)


def _class_file_names(options: TagDataOptions) -> tuple[str, ...]:
    if not options.class_file:
        return ()
    if not (path := Path(options.class_file).expanduser()).is_file():
        raise UsageError(f"--class_file {options.class_file}: no such file.")
    return read_class_file(path, Notices())


def _recorded(*datasets: Any) -> list[str]:
    return [tag for notes in notes_of(*datasets) for tag in notes["recorded_tags"]]


def _training_tags(counts: Counter[str], listed: Sequence[str], model_tags: Sequence[str]) -> tuple[str, ...]:
    """A head that has all the data's tags goes on training. Otherwise listed tags keep their numbers."""
    if len(counts) > MAX_TAGS:
        raise UsageError(
            f"the data has {len(counts):,} different tags, such as {quoted(list(counts), 3)}, and the limit is "
            f"{MAX_TAGS:,}. If those are not the tags, name their column with --label_column."
        )
    if counts.keys() <= set(model_tags):
        return tuple(model_tags)
    # A list that has none of the tags names the labels of spans.
    listed = list(map(normalised, listed)) if any(normalised(tag) in counts for tag in listed if tag != OUTSIDE) else []
    tags = tuple(dict.fromkeys([*listed, *_in_order(counts)]))
    if len(tags) < 2:
        raise UsageError(f'every word of the training data has the tag "{tags[0]}", so there is nothing to learn.')
    return tags


def _as_the_model_names(model_tags: Sequence[str], listed: Sequence[str]) -> tuple[str, ...]:
    """A model that was saved with transformers' placeholders, such as LABEL_0, takes the data's names by number."""
    listed = list(dict.fromkeys(map(normalised, listed)))
    is_unnamed = list(model_tags) == [f"LABEL_{number}" for number in range(len(listed))]
    return tuple(listed if is_unnamed else model_tags)


def _in_order(tags: Iterable[str]) -> tuple[str, ...]:
    """O, and then by type: B-LOC, I-LOC, B-PER."""
    return tuple(sorted(tags, key=lambda tag: (tag != OUTSIDE, tag[2:] if PREFIXED.fullmatch(tag) else tag, tag)))


def _refuse_case_variants(tags: Sequence[str], given: Sequence[str]) -> None:
    spellings: dict[str, str] = {}
    for kind in Scheme(tags).types if OUTSIDE in tags and not given else ():
        if (other := spellings.setdefault(kind.casefold(), kind)) != kind:
            raise UsageError(
                f'the entity types "{other}" and "{kind}" differ only in case. Spell them alike; or, if they are two '
                "types, list all the tags in a --class_file."
            )


def _warn_of_unprefixed(tags: Sequence[str]) -> None:
    odd = [tag for tag in tags if tag != OUTSIDE and not PREFIXED.fullmatch(tag)]
    if 0 < len(odd) < len(tags) - 1 and OUTSIDE in tags:
        logger.warning(
            "Unlike the other tags, these have no prefix such as B-: %s. Each counts as a type of entity. If they are "
            "typos, or come from a title above the data, correct the file.",
            quoted(odd),
        )


def _check_other_tags(others: Sequence[str], counts: Counter[str], tags: Sequence[str], owner: str) -> None:
    if not others:
        return
    if counts.keys() <= {OUTSIDE, *others} and len(others) > 1:
        raise UsageError(
            f"the validation or test data has the tags {quoted(others)}, and {owner} has none of them, but "
            f"{quoted(tags)}. Rename them, or name another column with --label_column."
        )
    logger.warning(
        "The validation or test data has tags that %s lacks: %s. They count as mistakes, and not in the loss.",
        *(owner, quoted(others)),
    )
