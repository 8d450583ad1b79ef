"""What the tools' ways of naming data have in common: files and Hub datasets, shares of them, and validation data."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from engines.system.urls import is_url, without_credentials
from finetune.commands.convert.conversion import Conversion, Source
from finetune.commands.convert.keys import Keys
from finetune.flags.datasets import LOADERS, flag_for_path

_HUB_KEYS = {"name": "dataset_config_name", "revision": "dataset_revision"}
_HELD_OUT_PERCENTAGE = 1


def placeholder(name: str) -> Source:
    """A source that stops the run until the user replaces it, so that nothing is trained without its data."""
    return {"train_file": ["TODO-" + re.sub(r"[^\w.-]+", "-", name)[:80]]}


def located(conversion: Conversion, entry: Keys) -> Source:
    """The source for an entry that has the arguments of `datasets.load_dataset`."""
    path, split = entry.required("path"), entry.text("split", "train")
    if isinstance(entry.peek("data_files"), dict):
        files = entry.mapping("data_files").texts(split.partition("[")[0]) or entry.refuse("data_files", "a list")
    else:
        files = entry.texts("data_files")
    if not files and flag_for_path(path, conversion.fields) == "dataset_name":
        hub = {flag: entry.text(key, None) for key, flag in _HUB_KEYS.items() if key in entry}
        return {"dataset_name": path, **hub, **({} if split == "train" else {"dataset_train_split": split})}
    if files and path not in LOADERS and not Path(path).is_dir():
        revision = f"@{entry.required('revision')}" if "revision" in entry else ""
        files = [f"hf://datasets/{path}{revision}/{file}" for file in files]
    conversion.ignore(entry, *_HUB_KEYS)
    if "[" in split:
        conversion.todo[entry.name("split")] = "Files cannot be sliced. Set max_train_samples to the number of rows."
    return in_files(conversion, entry.path, files or [path])


def in_files(conversion: Conversion, key: str, files: Iterable[str]) -> Source:
    names = []
    for file in files:
        names.append(without_credentials(file) if is_url(file) else file)
        if is_url(file) and not conversion.flags.get("streaming"):
            conversion.todo[key] = "Only a streaming run reads remote files. Download them, and name the copies."
        elif names[-1] != file:
            conversion.todo[key] = "The URL's credentials were not copied. Put them back."
    return {"train_file": names}


def take_share(conversion: Conversion, key: str, source: Source, share: float) -> None:
    """Train on only that share of the source's rows."""
    if share == 1:
        return
    split, percentage = source.get("dataset_train_split", "train"), round(100 * share, 6)
    if "dataset_name" in source and not re.search(r"[\[+]", split) and percentage in range(1, 100):
        source["dataset_train_split"] = f"{split}[:{percentage:g}%]"
    else:
        conversion.todo[key] = (
            f"All rows are trained on. Set the source's max_train_samples to {percentage:g}% of them."
        )


def take_sample(conversion: Conversion, key: str, source: Source, share: float) -> None:
    """As `take_share`, where the other tool draws the rows at random."""
    take_share(conversion, key, source, share)
    if share != 1 and key not in conversion.todo:
        conversion.differences[key] = "The share is taken from the start of the split, not at random."


def hold_out(conversion: Conversion, keys: Keys, key: str) -> None:
    """The key's value is a share of the rows, or a number of them."""
    size, name = keys.number(key, None), keys.name(key)
    if size == 0:
        conversion.unused.append(name)
    elif size is not None and size < 1:
        conversion.set("validation_split_percentage", 100 * size, key=name)
    elif size is not None:
        conversion.set("validation_split_percentage", _HELD_OUT_PERCENTAGE, key=name)
        conversion.set("max_eval_samples", math.ceil(size / len(conversion.sources)), "of each source")
        conversion.differences[name] = (
            f"Rows are held out by percentage. Set validation_split_percentage to what gives {int(size):,} of them."
        )


def evaluate_on(conversion: Conversion, key: str, source: Source) -> None:
    """Make `source` the validation data of a training source that is read in the same way."""
    if files := source.get("train_file"):
        alike = [each for each in conversion.sources if _columns(each) == _columns(source)]
        if alike:
            alike[0].setdefault("validation_file", []).extend(files)
            return
        if len(conversion.sources) > 1 and not _columns(source):
            conversion.set("validation_file", [*conversion.flags.get("validation_file", ()), *files], key=key)
            return
    for each in conversion.sources if not files else ():
        is_same_dataset = all(each.get(flag) == source.get(flag) for flag in ("dataset_name", *_HUB_KEYS.values()))
        if is_same_dataset and not any("validation" in flag for flag in each):
            each["dataset_validation_split"] = source.get("dataset_train_split", "train")
            return
    conversion.todo[key] = (
        "Validation data is a split of a dataset that is trained on, or a file with the columns of one. Save this "
        "data as such a file, and name it in validation_file."
    )


def evaluates(conversion: Conversion) -> bool:
    return any("validation" in flag for flags in (conversion.flags, *conversion.sources) for flag in flags)


def set_sources(conversion: Conversion) -> None:
    """One source is written with the top-level flags, and several as `datasets`."""
    if len(conversion.sources) > 1:
        conversion.set("datasets", conversion.sources)
        return
    for flag, value in conversion.sources[0].items():
        if flag not in ("weight", "source_name"):
            conversion.set(flag, value)


def _columns(source: Source) -> Source:
    return {flag: value for flag, value in source.items() if flag.endswith("_column")}
