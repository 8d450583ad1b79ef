"""From the flags that name training data to its sources: each with a name, a weight and options of its own."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from engines.errors import UsageError
from engines.options import options_of
from engines.system.urls import without_credentials
from finetune.inputs.options import (
    HUB_FLAGS,
    VALIDATION_SPLITS,
    MixtureOptions,
    ReadingOptions,
    SplitName,
    check_weight,
)
from finetune.inputs.rows import counted
from finetune.inputs.source_names import as_name, distinct_names, names_for_dataset, names_for_path

OptionsT = TypeVar("OptionsT", bound=MixtureOptions)

_LOCATIONS = ("train_file", "dataset_name")
_EVALUATED: tuple[SplitName, ...] = ("validation", "test")
_ROW_FLAGS = frozenset(
    {
        *(*_LOCATIONS, "dataset_train_split", "max_train_samples", "skip_bad_rows"),
        *("validation_file", "dataset_validation_split", "validation_split_percentage", "max_eval_samples"),
        *("test_file", "dataset_test_split"),
    }
)
# With the column flags, these are all that a source may set. The others describe the model or the whole run.
_SOURCE_FLAGS = frozenset(
    {
        *_ROW_FLAGS,
        *HUB_FLAGS,
        *(field.name for field in options_of(ReadingOptions)),
        *("train_on_prompt", "assistant_only_loss", "completion_only_loss", "group_texts", "line_by_line"),
        *("text_columns", "label_delimiter", "decimal_comma", "data_dir"),
        *("source_prefix", "source_lang", "target_lang", "lang"),
    }
)
# Ways of saying one thing. A source that chooses one does not inherit the others from the top-level flags.
_ALTERNATIVES = (
    ({"validation_file"}, {"dataset_validation_split"}, {"validation_split_percentage"}),
    ({"test_file"}, {"dataset_test_split"}),
    ({"text_column"}, {"messages_column"}, {"prompt_column", "completion_column"}),
    ({"train_on_prompt"}, {"assistant_only_loss", "completion_only_loss"}),
    ({"chosen_column", "rejected_column"}, {"completion_column", "label_column"}),
)


@dataclass(frozen=True)
class Source(Generic[OptionsT]):
    """`options` name this source alone, so they are read like those of a run that mixes nothing."""

    name: str
    weight: float | None
    options: OptionsT
    splits: tuple[SplitName, ...] = ("train", *_EVALUATED)


def training_sources(options: OptionsT) -> list[Source[OptionsT]]:
    """The sources in the order of their weights. Either all have a weight, or none has.

    Options that mix nothing, such as several files with no weights, give one source that has those very options.
    Otherwise `--validation_file` and `--test_file` belong to the run, and to none of its sources.
    """
    entries = _entries(options)
    if not entries:
        return [Source(distinct_names([_name_choices(options)])[0], None, options)]
    labels = [entry.pop("source_name", None) for entry in entries]
    weights = _weights(options, [entry.pop("weight", None) for entry in entries])
    own = [_options_of(entry, number, options) for number, entry in enumerate(entries, 1)]
    _refuse_repeats(own, labels)
    names = distinct_names([[label] if label else _name_choices(each) for label, each in zip(labels, own, strict=True)])
    return [Source(*fields) for fields in zip(names, weights, own, strict=True)]


def all_sources(options: OptionsT) -> list[Source[OptionsT]]:
    """All that a run reads, with the `splits` to read of each: its training sources, after any files of its own.

    Those are the top-level `--validation_file` and `--test_file` of a mixture. They make a source with no name, as does
    all the data of a run that mixes nothing.
    """
    sources = training_sources(options)
    if sources[0].options is options:
        return [replace(sources[0], name="")]
    own_splits: tuple[SplitName, ...] = ("test",) if vars(options)["validation_split_percentage"] else _EVALUATED
    result = [Source("", None, _own_files(options), own_splits)] if _has_own_files(options) else []
    seen = []
    for source in sources:
        splits: list[SplitName] = ["train"]
        for split in _EVALUATED:
            # Two slices of one dataset's training split have the same validation split.
            if (origin := _evaluated_on(source, split, options, sources)) and origin not in seen:
                seen.append(origin)
                splits.append(split)
        result.append(replace(source, splits=tuple(splits)))
    return result


def refuse_shared_files(sources: Iterable[tuple[Source[Any], Iterable[Path]]]) -> None:
    """A file that two sources read alike would count twice, and one of them could train on what the other holds out."""
    readers: dict[Path, list[Source[Any]]] = {}
    for source, files in sources:
        for path in files:
            earlier = readers.setdefault(path.resolve(), [])
            for other in earlier:
                if other is not source and _way_of_reading(other.options) == _way_of_reading(source.options):
                    raise UsageError(f"{path} is in the two sources {other.name} and {source.name}. Keep it in one.")
            earlier.append(source)


def _entries(options: MixtureOptions) -> list[dict[str, Any]]:
    """Each source's own flags. There are none if the options mix nothing."""
    if options.datasets:
        return [json.loads(entry) for entry in options.datasets]
    entries = [{flag: (place,)} for flag in _LOCATIONS for place in getattr(options, flag, ())]
    if len(entries) > 1 and (options.train_weights or getattr(options, "dataset_name", ())):
        return entries
    if options.train_weights:
        _check_count(options.train_weights, max(len(entries), 1))
    return []


def _weights(options: MixtureOptions, own: list[float | None]) -> Sequence[float | None]:
    if options.train_weights:
        _check_count(options.train_weights, len(own))
        return options.train_weights
    for number, weight in enumerate(own, 1):
        if weight is not None:
            check_weight(weight, f"the weight of entry {number} of datasets")
        elif any(other is not None for other in own):
            raise UsageError(f"entry {number} of datasets has no weight, but others do. Give one to each, or to none.")
    return own


def _check_count(weights: Sequence[float], sources: int) -> None:
    if len(weights) != sources:
        raise UsageError(
            f"--train_weights has {counted(len(weights), 'weight')} for {counted(sources, 'source')}. Give one for "
            "each --train_file entry and then each --dataset_name, or for each entry of datasets. A glob in quotes is "
            "one entry; without them, the shell makes an entry of each file."
        )


def _options_of(entry: Mapping[str, Any], number: int, options: OptionsT) -> OptionsT:
    defaults = _defaults(options)
    where = f"entry {number} of datasets" if options.datasets else _location(entry)
    _check_keys(entry, where, defaults)
    dropped = {*_LOCATIONS, "train_weights", "datasets", "validation_file", "test_file"}
    if entry.get("train_file"):
        dropped.update(HUB_FLAGS)
    if entry.get("group_texts") is False:
        dropped.add("attend_across_documents")
    for ways in _ALTERNATIVES:
        if any(entry.get(flag) for way in ways for flag in way):
            dropped.update(flag for way in ways if way.isdisjoint(entry) for flag in way)
    changes = {flag: defaults[flag] for flag in dropped if flag in defaults}
    changes |= {flag: defaults[flag] if value is None else value for flag, value in entry.items()}
    try:
        return replace(options, **changes)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from error


def _check_keys(entry: Mapping[str, Any], where: str, flags: Mapping[str, Any]) -> None:
    allowed = [flag for flag in flags if flag in _SOURCE_FLAGS or flag.endswith("_column")]
    for key in entry:
        if key not in allowed:
            raise UsageError(
                f"{where}: {key} is the same for the whole run, so set it at the top level. A source may set "
                f"weight, source_name, {', '.join(allowed)}."
            )
    given = [flag for flag in _LOCATIONS if entry.get(flag)]
    if len(given) != 1 or (given == ["dataset_name"] and len(entry["dataset_name"]) > 1):
        choices = " or one ".join(flag for flag in _LOCATIONS if flag in flags)
        raise UsageError(f"{where} must name its data, with {choices}.")
    if given == ["train_file"] and (unused := [flag for flag in HUB_FLAGS if entry.get(flag)]):
        advice = " To name the source, set source_name." if unused[0] == "dataset_config_name" else ""
        raise UsageError(f"{where}: {unused[0]} needs dataset_name, and this source is files.{advice}")


def _refuse_repeats(sources: Sequence[MixtureOptions], labels: Sequence[str | None]) -> None:
    seen = []
    for source in sources:
        flags = vars(source)
        rows = [_places(source, *_LOCATIONS), flags.get("dataset_train_split"), _way_of_reading(source)]
        if rows in seen:
            raise UsageError(f"{_location(flags)} is named twice as a source. Name it once, with a larger weight.")
        seen.append(rows)
    for label in filter(None, labels):
        if labels.count(label) > 1:
            raise UsageError(f"two entries of datasets have the source_name {label}. Rename one.")
        if as_name(label) != label:
            raise UsageError(f"source_name {label!r} is part of a metric's name. Use letters, digits, - and _ only.")


def _has_own_files(options: MixtureOptions) -> bool:
    """A GLUE task's folder has validation files too."""
    return any(getattr(options, flag, None) for flag in ("validation_file", "test_file", "data_dir"))


def _own_files(options: OptionsT) -> OptionsT:
    dropped = {*_LOCATIONS, *HUB_FLAGS, "train_weights", "datasets", "validation_split_percentage"}
    return replace(options, **{flag: default for flag, default in _defaults(options).items() if flag in dropped})


def _defaults(options: MixtureOptions) -> dict[str, Any]:
    return {field.name: field.default for field in options_of(options)}


def _evaluated_on(source: Source[Any], split: SplitName, run: MixtureOptions, sources: Sequence[Source[Any]]) -> Any:
    """What tells a source's validation or test examples from another's, or None if it brings none."""
    options, flags = source.options, vars(source.options)
    if split == "validation" and options.validation_split_percentage:
        return source.name
    if files := _places(options, f"{split}_file"):
        return [split, files, _way_of_reading(options)]
    dataset, named = _places(options, "dataset_name"), flags.get(f"dataset_{split}_split")
    if not dataset:
        return None
    is_trained_on = any(
        _places(other.options, "dataset_name") == dataset
        and other.options.dataset_config_name == options.dataset_config_name
        and not set(VALIDATION_SPLITS).isdisjoint(re.findall(r"\w+", other.options.dataset_train_split))
        for other in sources
    )
    is_usual = split == "validation" and not vars(run)["validation_file"] and not is_trained_on
    return [split, dataset, named, _way_of_reading(options)] if named or is_usual else None


def _way_of_reading(options: MixtureOptions) -> dict[str, Any]:
    """The flags that make an example of a row, without those that choose the rows."""
    return {flag: value for flag, value in vars(options).items() if flag not in _ROW_FLAGS}


def _places(options: MixtureOptions, *flags: str) -> list[str]:
    return [os.path.realpath(Path(place).expanduser()) for flag in flags for place in getattr(options, flag, ())]


def _location(flags: Mapping[str, Any]) -> str:
    return " ".join(without_credentials(place) for flag in _LOCATIONS for place in flags.get(flag, ()))


def _name_choices(options: MixtureOptions) -> list[str]:
    flags = vars(options)
    if flags.get("train_file") or not flags.get("dataset_name"):
        return names_for_path(next(iter(flags.get("train_file", ())), ""))
    return names_for_dataset(flags["dataset_name"][0], flags["dataset_config_name"], flags["dataset_train_split"])
