"""From the flags that name training data to its sources: each with a name, a weight and options of its own."""

import dataclasses
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from engines.errors import UsageError
from engines.options import options_of
from finetune.inputs.options import HUB_FLAGS, MixtureOptions, ReadingOptions, check_weight

OptionsT = TypeVar("OptionsT", bound=MixtureOptions)

_LOCATIONS = ("train_file", "dataset_name")
# With the column flags, these are all that a source may set. The others describe the model or the whole run.
_SOURCE_FLAGS = frozenset(
    {
        *(field.name for field in options_of(ReadingOptions)),
        *(*_LOCATIONS, *HUB_FLAGS, "max_train_samples", "skip_bad_rows"),
        *("validation_file", "validation_split_percentage", "max_eval_samples", "test_file"),
        *("train_on_prompt", "text_columns", "label_delimiter", "decimal_comma"),
    }
)
# Ways of saying one thing. A source that chooses one does not inherit the others from the top-level flags.
_ALTERNATIVES = (
    ({"validation_file"}, {"dataset_validation_split"}, {"validation_split_percentage"}),
    ({"test_file"}, {"dataset_test_split"}),
    ({"text_column"}, {"messages_column"}, {"prompt_column", "completion_column"}),
    ({"chosen_column", "rejected_column"}, {"completion_column", "label_column"}),
)
_SUFFIXES = re.compile(r"(\.[a-z]\w{0,6})?\.(gz|bz2|xz|zst|zip)$|\.[a-z]\w{0,6}$", re.IGNORECASE)


@dataclass(frozen=True)
class Source(Generic[OptionsT]):
    """`options` name this source alone, so they are read like those of a run that mixes nothing."""

    name: str
    weight: float | None
    options: OptionsT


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


def path_name_choices(path: str) -> list[str]:
    """Names for a file, folder or glob, shortest first: `train`, `math_train`, `data_math_train`."""
    parts = [part for part in re.split(r"[/\\]", _SUFFIXES.sub("", path)) if _word(part)]
    return [_word("_".join(parts[start:])) for start in reversed(range(len(parts)))] or ["data"]


def distinct_names(choices: Sequence[Sequence[str]]) -> list[str]:
    """For each list of names, the first that no other list has in the same place. Failing that, names get numbers."""
    names = [each[0] for each in choices]
    for level in range(1, max(map(len, choices))):
        counts = Counter(names)
        longer = [each[min(level, len(each) - 1)] for each in choices]
        names = [name if counts[name] == 1 else other for name, other in zip(names, longer, strict=True)]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{choices[index][0]}_{index + 1}" for index, name in enumerate(names)]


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
            f"--train_weights has {len(weights)} for {sources} source{'s' * (sources > 1)}. Give one weight for each "
            "--train_file entry and then each --dataset_name, or for each entry of datasets. A glob in quotes is one "
            "entry; without them, the shell makes an entry of each file."
        )


def _options_of(entry: Mapping[str, Any], number: int, options: OptionsT) -> OptionsT:
    defaults = {field.name: field.default for field in options_of(options)}
    where = f"entry {number} of datasets" if options.datasets else _location(entry)
    _check_keys(entry, where, defaults)
    dropped = {*_LOCATIONS, "train_weights", "datasets", "validation_file", "test_file"}
    if entry.get("train_file"):
        dropped.update(HUB_FLAGS)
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


def _refuse_repeats(sources: Sequence[MixtureOptions], labels: Sequence[str | None]) -> None:
    seen = []
    for source in sources:
        flags = dataclasses.asdict(source)
        for flag in flags.keys() & _LOCATIONS:
            flags[flag] = [os.path.realpath(Path(place).expanduser()) for place in flags[flag]]
        if flags in seen:
            raise UsageError(
                f"{_location(vars(source))} is named twice as a source. Name it once, with a larger weight."
            )
        seen.append(flags)
    for label in filter(None, labels):
        if labels.count(label) > 1:
            raise UsageError(f"two entries of datasets have the source_name {label}. Rename one.")
        if _word(label) != label:
            raise UsageError(f"source_name {label!r} is part of a metric's name. Use letters, digits, - and _ only.")


def _location(flags: Mapping[str, Any]) -> str:
    return " ".join(place for flag in _LOCATIONS for place in flags.get(flag, ()))


def _name_choices(options: MixtureOptions) -> list[str]:
    flags = vars(options)
    if flags.get("train_file") or not flags.get("dataset_name"):
        return path_name_choices(next(iter(flags.get("train_file", ())), ""))
    *owner, name = Path(flags["dataset_name"][0]).parts or ["data"]
    words = [name, flags["dataset_config_name"], flags["dataset_train_split"]]
    choices = [words[:1], words[:2], words, [*owner[-1:], *words]]
    return [_word("_".join(filter(None, choice))) or "data" for choice in choices]


def _word(text: str) -> str:
    """What is safe in the name of a metric."""
    return re.sub(r"[^\w-]+", "_", text).strip("_-")
