"""A dataset on the Hugging Face Hub, or a folder laid out like one. `datasets` takes seconds to import."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.errors import UsageError
from finetune.inputs.options import VALIDATION_SPLITS, DataOptions, SplitName
from finetune.inputs.readers.columnar import BATCH_ROWS, class_names_in
from finetune.inputs.readers.paths import resolve
from finetune.inputs.readers.reading import column_keys, known_keys
from finetune.inputs.rows import Place, Row, RowErrors, with_nested_fields

logger = logging.getLogger(__name__)

_STREAMED_BUILDERS = ("json", "parquet", "text", "csv", "arrow")
# The fields of a builder's config that have no effect on which rows its files give.
_NEUTRAL_FIELDS = ("name", "version", "data_dir", "data_files", "description", "features")


@dataclass(frozen=True)
class HubSplit:
    name: str
    dataset: Any
    files: tuple[Path, ...] = ()

    @property
    def identity(self) -> Mapping[str, Any]:
        # `datasets` has no public name for it.
        return {"fingerprint": self.dataset._fingerprint}

    def rows(self, errors: RowErrors, *, known_columns: Iterable[str] = (), plain_text: bool = True) -> Iterator[Row]:
        known = known_keys(known_columns)
        return with_nested_fields(self._rows(known), known)

    def class_names(self) -> Mapping[str, Sequence[str]]:
        return class_names_in(self.dataset.features.to_dict())

    def _rows(self, known: frozenset[str]) -> Iterator[Row]:
        keys = column_keys(self.dataset.column_names, known, self.name)
        # `save_to_disk` keeps the format, which would give tensors, or only some of the columns.
        batches = self.dataset.with_format(None).iter(BATCH_ROWS)
        records = (values for batch in batches for values in zip(*batch.values(), strict=True))
        for number, values in enumerate(records, 1):
            yield Row(dict(zip(keys, values, strict=True)), Place(self.name, number, "row"))


def open_hub_split(options: DataOptions, split: SplitName, cache_dir: str | None) -> HubSplit | None:
    wanted = getattr(options, f"dataset_{split}_split")
    if wanted is None and (split == "test" or options.validation_split_percentage):
        return None
    (name,) = options.dataset_name
    load = functools.partial(_load, name, options.dataset_config_name, options.dataset_revision, cache_dir)
    is_streamed = options.streams_training_data and not _is_saved(name)
    splits = _files_by_split(_builder(options, cache_dir)) if is_streamed else load()
    wanted = wanted or next((usual for usual in VALIDATION_SPLITS if usual in splits), None)
    if wanted is None:
        other = "--validation_split_percentage 5 holds some rows out"
        logger.info(
            "%s has no validation split, so it is not evaluated. %s, or --dataset_validation_split names one of: %s.",
            *(name, "--validation_file names files" if options.streams_training_data else other, ", ".join(splits)),
        )
        return None
    if wanted not in splits and wanted.isidentifier():
        raise UsageError(f'{name} has no split "{wanted}". Pass --dataset_{split}_split, one of: {", ".join(splits)}.')
    if not is_streamed:
        return HubSplit(f"{name} ({wanted})", splits[wanted] if wanted in splits else load(wanted))
    # `datasets` downloads all the splits that it knows of, whichever is asked for.
    named = {part.partition("[")[0].strip() for part in wanted.split("+")}
    if options.dataset_train_split in named or not named <= splits.keys():
        raise UsageError(
            f"--dataset_{split}_split {wanted}: with --streaming it must name other splits than the streamed one, "
            f"which would have to be downloaded. {name} has: {', '.join(splits)}."
        )
    files = {each: splits[each] for each in sorted(named)}
    return HubSplit(f"{name} ({wanted})", load(wanted, data_files=files, verification_mode="no_checks"))


def training_files(options: DataOptions, cache_dir: str | None) -> tuple[list[str], bool]:
    """The paths or URLs of the training split's files, and whether they are text files with a row on each line."""
    (name,), wanted = options.dataset_name, options.dataset_train_split
    if "[" in wanted:
        raise UsageError(
            f"--dataset_train_split {wanted} takes a slice, but a stream's rows are not counted. Name the whole "
            "split, and limit the run with --max_steps."
        )
    if _is_saved(name):
        splits, is_text = _saved_files(name), False
    else:
        builder = _builder(options, cache_dir)
        _check_streamable(builder, name)
        splits, is_text = _files_by_split(builder), builder.info.builder_name == "text"
    parts = [part.strip() for part in wanted.split("+")]
    if missing := [part for part in parts if part not in splits]:
        raise UsageError(
            f'{name} has no split "{missing[0]}". Pass --dataset_train_split, one of: {", ".join(splits)}.'
        )
    return [file for part in parts for file in splits[part]], is_text


def _builder(options: DataOptions, cache_dir: str | None) -> Any:
    """It has listed the dataset's files, and read none of them."""
    import datasets

    (name,) = options.dataset_name
    with _as_usage_error(name):
        return datasets.load_dataset_builder(
            name, options.dataset_config_name, revision=options.dataset_revision, cache_dir=cache_dir
        )


def _files_by_split(builder: Any) -> dict[str, list[str]]:
    return {str(split): list(files) for split, files in builder.config.data_files.items()}


def _check_streamable(builder: Any, name: str) -> None:
    config, kind = builder.config, builder.info.builder_name
    if kind not in _STREAMED_BUILDERS:
        raise UsageError(f"--streaming reads JSON, Parquet, Arrow, CSV and text files, and {name} is a {kind} dataset.")
    for field in dataclasses.fields(config):
        if field.name not in _NEUTRAL_FIELDS and getattr(config, field.name) != field.default:
            raise UsageError(
                f"the card of {name} sets `{field.name}`, which --streaming does not apply. Leave --streaming out, or "
                "name the files themselves with --train_file."
            )


def _is_saved(name: str) -> bool:
    return any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json"))


def _saved_files(name: str) -> dict[str, list[str]]:
    """The files of each split that `save_to_disk` wrote."""
    folders = {state.parent.name: state.parent for state in sorted(Path(name).glob("*/state.json"))}
    if Path(name, "state.json").is_file():
        folders = {"train": Path(name)}
    return {split: [*map(str, resolve([str(folder)], flag="--dataset_name"))] for split, folder in folders.items()}


def _load(
    name: str, config: str | None, revision: str | None, cache_dir: str | None, split: str | None = None, **more: Any
) -> Any:
    """All the splits by name, or the one that a slice such as `train[:10%]` describes."""
    import datasets

    with _as_usage_error(name):
        if not _is_saved(name):
            return datasets.load_dataset(name, config, split=split, revision=revision, cache_dir=cache_dir, **more)
        saved = datasets.load_from_disk(name)
    if split is not None:
        raise UsageError(
            f"{name} was written by save_to_disk, and cannot be sliced as {split}. Name a split without a slice."
        )
    return saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}


@contextmanager
def _as_usage_error(name: str) -> Iterator[None]:
    from datasets.exceptions import DatasetsError

    if Path(name).is_file():
        raise UsageError(f"--dataset_name {name} is a file. Pass it as --train_file.")
    try:
        yield
    except (DatasetsError, OSError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split()) + (f" ({error.__cause__})" if error.__cause__ else "")
        raise UsageError(f"--dataset_name {name}: {cause}") from error
