"""The flags that name a job's data and say how its files are to be read."""

import codecs
import json
import math
from dataclasses import dataclass
from typing import Literal

from engines.errors import UsageError
from engines.options import check_options, option

SplitName = Literal["train", "validation", "test"]
FileFormat = Literal["json", "csv", "tsv", "xlsx", "parquet", "arrow", "conll", "text"]

HUB_FLAGS = (
    *("dataset_config_name", "dataset_revision"),
    *("dataset_train_split", "dataset_validation_split", "dataset_test_split"),
)
VALIDATION_SPLITS = ("validation", "valid", "val", "dev")
"""What a hub dataset's validation split is usually called."""

_DATA = "data"
_MIXTURES = "mixtures"
_FILES = "reading files (detected unless given)"
_TAB_SPELLINGS = ("tab", "\\t")


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    file_format: FileFormat | None = option(None, "The file format. json includes JSON Lines.", group=_FILES)
    encoding: str | None = option(None, "The text encoding, by Python's name: utf-8, cp1252, gb18030.", group=_FILES)
    delimiter: str | None = option(None, "The character that separates a table's cells, or `tab`.", group=_FILES)
    quoted_cells: bool | None = option(
        None, "Whether double quotes enclose cells, as in CSV, or are ordinary text, as in GLUE.", group=_FILES
    )
    header_row: int | None = option(
        None,
        "The line or row that holds the column names, counted from 1. 0 means no header.",
        group=_FILES,
        at_least=0,
    )
    column_names: tuple[str, ...] = option((), "Names for a table's columns, from left to right.", group=_FILES)
    sheet: str | None = option(None, "The name of the workbook's sheet to read.", group=_FILES)

    def __post_init__(self) -> None:
        check_options(self)
        if self.delimiter in _TAB_SPELLINGS:
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise UsageError(f"--delimiter must be `tab` or one character other than a quote, not {self.delimiter!r}.")
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise UsageError(f"--encoding {self.encoding} is not a text encoding that Python knows.") from None

    @property
    def expects_conll(self) -> bool:
        """Whether to look for CoNLL among a folder's other data, and in the content of .txt and .tsv files."""
        return False


@dataclass(frozen=True, kw_only=True)
class MixtureOptions(ReadingOptions):
    """`sources.training_sources` reads these, together with the flags that name the data."""

    train_weights: tuple[float, ...] = option(
        (),
        "Each source's share of the examples: one weight for each --train_file entry, then each --dataset_name. "
        "Default: every example once an epoch.",
        group=_MIXTURES,
        above=0,
    )
    datasets: tuple[str, ...] = option(
        (),
        "Sources that each have their own weight, split, columns and cap: a list in --config, or JSON objects such as "
        """'{"train_file": "a.jsonl", "weight": 3}'.""",
        group=_MIXTURES,
    )

    def __post_init__(self) -> None:
        if isinstance(self.train_weights, tuple):
            for number, weight in enumerate(self.train_weights, 1):
                check_weight(weight, f"weight {number} of --train_weights")
        super().__post_init__()
        for flag in ("train_file", "dataset_name"):
            if self.datasets and getattr(self, flag, None):
                raise UsageError(f"--{flag} and datasets both name the training data. Make it an entry of datasets.")


@dataclass(frozen=True, kw_only=True)
class DataOptions(MixtureOptions):
    train_file: tuple[str, ...] = option((), "The training data: files, folders or globs.", group=_DATA)
    validation_file: tuple[str, ...] = option((), "The data to evaluate on during training.", group=_DATA)
    test_file: tuple[str, ...] = option((), "The data to evaluate on once, after training.", group=_DATA)
    dataset_name: tuple[str, ...] = option(
        (), "Datasets on the Hugging Face Hub, or local folders that each hold one.", group=_DATA
    )
    dataset_config_name: str | None = option(None, "The configuration of that dataset.", group=_DATA)
    dataset_revision: str | None = option(None, "The branch, tag or commit of that dataset.", group=_DATA)
    dataset_train_split: str = option("train", "The split to train on. train[:10%] takes a slice.", group=_DATA)
    dataset_validation_split: str | None = option(
        None, "The split to evaluate on. Default: validation, valid, val or dev, if there is one.", group=_DATA
    )
    dataset_test_split: str | None = option(
        None, "The split to evaluate on after training. Default: none.", group=_DATA
    )
    validation_split_percentage: float | None = option(
        None, "Hold out this percentage of the training rows for validation.", group=_DATA, above=0, below=100
    )
    max_length: int | None = option(
        None, "The maximum number of tokens in an example.", group=_DATA, aliases=("max_seq_length",), at_least=2
    )
    max_train_samples: int | None = option(
        None, "Train on the first N examples only, of each source in a mixture.", group=_DATA, at_least=1
    )
    max_eval_samples: int | None = option(None, "Evaluate on the first N examples only.", group=_DATA, at_least=1)
    skip_bad_rows: bool = option(
        False, "Skip and count the rows that cannot be used, instead of stopping.", group=_DATA
    )
    preprocessing_num_workers: int | None = option(
        None, "The number of tokenising processes. Default: one for each core, up to 16.", group=_DATA, at_least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # Scripts pass an empty name for none.
        object.__setattr__(self, "dataset_name", tuple(filter(None, self.dataset_name)))
        self._check_sources()

    @property
    def names_data(self) -> bool:
        """Whether the user named any data. If not, a job uses its bundled sample data."""
        return bool(self.train_file or self.validation_file or self.test_file or self.dataset_name or self.datasets)

    @property
    def streams_training_data(self) -> bool:
        return False

    def max_samples(self, split: SplitName) -> int | None:
        return self.max_train_samples if split == "train" else self.max_eval_samples

    def _check_sources(self) -> None:
        for flag in ("dataset_config_name", "dataset_revision", "dataset_validation_split", "dataset_test_split"):
            if getattr(self, flag) and not self._reads_the_hub():
                raise UsageError(f"--{flag} needs --dataset_name.")
        for exclusive in (
            ("validation_file", "dataset_validation_split", "validation_split_percentage"),
            ("test_file", "dataset_test_split"),
        ):
            given = [flag for flag in exclusive if getattr(self, flag)]
            if len(given) > 1:
                raise UsageError(f"--{given[0]} and --{given[1]} both say what to evaluate on. Pass one of them.")

    def _reads_the_hub(self) -> bool:
        return bool(self.dataset_name) or any("dataset_name" in json.loads(entry) for entry in self.datasets)


@dataclass(frozen=True, kw_only=True)
class PredictedDataOptions(DataOptions):
    """For a job that has `--do_predict`."""

    max_predict_samples: int | None = option(
        None, "Use the first N rows of the test set only. Default: --max_eval_samples.", group=_DATA, at_least=1
    )

    def max_samples(self, split: SplitName) -> int | None:
        return (self.max_predict_samples if split == "test" else None) or super().max_samples(split)


def check_weight(weight: float, where: str) -> None:
    if not 0 < weight < math.inf:
        advice = " To train without a source, leave it out." if weight == 0 else ""
        raise UsageError(f"{where} must be a finite number above 0, not {weight:g}.{advice}")


def check_max_length(max_length: int, model_limit: int | None, advice: str = "Lower it.") -> None:
    if model_limit is not None and max_length > model_limit:
        raise UsageError(f"--max_length {max_length} is more than the model's {model_limit} positions. {advice}")


def max_length_or_default(wanted: int | None, default: int, model_limit: int | None) -> int:
    if wanted is None:
        return min(default, model_limit or default)
    check_max_length(wanted, model_limit, "Lower it, or extend a model that has RoPE: --rope_scaling, --rope_theta.")
    return wanted
