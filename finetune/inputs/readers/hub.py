"""A dataset on the Hugging Face Hub, or a folder laid out like one. `datasets` takes seconds to import."""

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
from finetune.inputs.readers.reading import column_keys, known_keys
from finetune.inputs.rows import Place, Row, RowErrors, with_nested_fields

logger = logging.getLogger(__name__)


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
    splits = load()
    wanted = wanted or next((usual for usual in VALIDATION_SPLITS if usual in splits), None)
    if wanted is None:
        logger.info(
            "%s has no validation split, so it is not evaluated. --validation_split_percentage 5 holds some rows "
            "out, or --dataset_validation_split names one of: %s.",
            *(name, ", ".join(splits)),
        )
        return None
    if wanted not in splits and wanted.isidentifier():
        raise UsageError(f'{name} has no split "{wanted}". Pass --dataset_{split}_split, one of: {", ".join(splits)}.')
    return HubSplit(f"{name} ({wanted})", splits[wanted] if wanted in splits else load(wanted))


def _load(name: str, config: str | None, revision: str | None, cache_dir: str | None, split: str | None = None) -> Any:
    """All the splits by name, or the one that a slice such as `train[:10%]` describes."""
    import datasets

    if Path(name).is_file():
        raise UsageError(f"--dataset_name {name} is a file. Pass it as --train_file.")
    with _as_usage_error(name):
        if not any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json")):
            return datasets.load_dataset(name, config, split=split, revision=revision, cache_dir=cache_dir)
        saved = datasets.load_from_disk(name)
    if split is not None:
        raise UsageError(
            f"{name} was written by save_to_disk, and cannot be sliced as {split}. Name a split without a slice."
        )
    return saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}


@contextmanager
def _as_usage_error(name: str) -> Iterator[None]:
    from datasets.exceptions import DatasetsError

    try:
        yield
    except (DatasetsError, OSError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split()) + (f" ({error.__cause__})" if error.__cause__ else "")
        raise UsageError(f"--dataset_name {name}: {cause}") from error
