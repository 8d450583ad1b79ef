"""Folders written by `datasets`, Spark and pandas: their auxiliary files, and their partition columns."""

import functools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from urllib.parse import unquote

from engines.errors import UsageError
from engines.system.nesting import load_json
from finetune.inputs.rows import column_key, listed

logger = logging.getLogger(__name__)

# Spark's, Databricks' and Dask's records of a write, and the folders of unfinished or streamed ones.
MARKER = re.compile(r"_SUCCESS|_(common_|spark_)?metadata|_(committed|started)_\w+|_temporary|.*_\$folder\$")
DELTA_LOG = "_delta_log"
_STATE_FILE = "state.json"
_INFO_FILE = "dataset_info.json"
# What `map`, `filter` and `shuffle` write beside the dataset that they were called on.
_CACHE_FILE = re.compile(r"cache-\w+\.arrow|tmp\w{8}")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def without_auxiliary_files(files: Sequence[Path]) -> list[Path]:
    """Drop the markers, metadata and cache files that a folder or a glob brings along, unless there is no other."""
    saved_files = functools.cache(_saved_files)

    def is_auxiliary(path: Path) -> bool:
        if MARKER.fullmatch(path.name):
            return True
        if path.suffix == ".arrow" and (saved := saved_files(path.parent)) is not None:
            return path not in saved
        is_datasets_own = path.name in (_STATE_FILE, _INFO_FILE) or _CACHE_FILE.fullmatch(path.name)
        return bool(is_datasets_own) and (path.parent / _INFO_FILE).is_file()

    auxiliary = dict.fromkeys(filter(is_auxiliary, files))
    if len(auxiliary) in (0, len(files)):
        return list(files)
    logger.info("Ignoring what is not part of the dataset: %s.", listed(list(auxiliary)))
    return [path for path in files if path not in auxiliary]


def refuse_delta_table(folder: Path, flag: str) -> None:
    if (folder / DELTA_LOG).is_dir():
        raise delta_table_error(str(folder), flag)


def delta_table_error(folder: str, flag: str) -> UsageError:
    return UsageError(
        f"{flag} {folder} is a Delta table, whose files may still hold deleted rows and old versions of others. "
        "Write it out as plain Parquet."
    )


def partition_values(files: Sequence[Path]) -> list[dict[str, str | None]]:
    """For each file, the columns that `partitionBy` moved into the names of its folders, as in label=spam/."""
    folders = [path.absolute().parent for path in files]
    common = os.path.commonpath(folders)
    return [partition_of(folder.relative_to(common)) for folder in folders]


def partition_of(folder: PurePath) -> dict[str, str | None]:
    pairs = (part.split("=", 1) for part in folder.parts if "=" in part)
    return {column_key(unquote(key)): _partition_value(text) for key, text in pairs}


def _partition_value(text: str) -> str | None:
    return None if text == _NULL_PARTITION else unquote(text)


def _saved_files(folder: Path) -> set[Path] | None:
    """The files of the dataset that `save_to_disk` wrote there, if it did."""
    state = folder / _STATE_FILE
    if not (state.is_file() and (folder / _INFO_FILE).is_file()):
        return None
    try:
        saved = {folder / entry["filename"] for entry in load_json(state.read_bytes())["_data_files"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{state} does not list the dataset's files ({error}). Save the dataset again.") from error
    if missing := sorted(path for path in saved if not path.is_file()):
        logger.warning("%s lists files that are missing, so rows are missing too: %s.", state, listed(missing))
    return saved
