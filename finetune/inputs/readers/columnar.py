"""Parquet and Arrow files, a batch at a time. pyarrow is imported late, since most runs never need it here."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engines.errors import UsageError
from finetune.inputs.readers.decoding import seekable
from finetune.inputs.readers.reading import MAX_ROW_CHARACTERS, TOO_LONG, Reading, column_keys
from finetune.inputs.rows import Place, Row, column_key

BATCH_ROWS = 1024


def read_columnar(reading: Reading, kind: str) -> Iterator[Row]:
    source, number = str(reading.path), 0
    with _opened(reading.path, kind) as (schema, batches):
        keys = column_keys(schema.names, reading.known, source)
        for batch in batches:
            for start in range(0, batch.num_rows, BATCH_ROWS):
                part = batch.slice(start, BATCH_ROWS).rename_columns(list(keys))
                may_be_too_long = part.nbytes > MAX_ROW_CHARACTERS
                for fields in _as_python(part):
                    number += 1
                    place = Place(source, number, "row")
                    if may_be_too_long and _characters(fields) > MAX_ROW_CHARACTERS:
                        reading.faults.add(place, TOO_LONG)
                    else:
                        yield Row(fields, place, spellings=keys)


def columnar_class_names(path: Path, kind: str) -> dict[str, list[str]]:
    """The names of `ClassLabel` columns, which `datasets` records in the schema of a file that it writes."""
    with _opened(path, kind) as (schema, _):
        recorded = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return class_names_in(recorded.get("info", {}).get("features", {}))


def class_names_in(features: dict[str, Any]) -> dict[str, list[str]]:
    """`features` is `datasets.Features.to_dict()`. A list of class labels counts, as a multi-label column."""
    items = {name: feature.get("feature", feature) for name, feature in features.items() if isinstance(feature, dict)}
    return {
        column_key(name): item["names"]
        for name, item in items.items()
        if isinstance(item, dict) and item.get("_type") == "ClassLabel"
    }


@contextmanager
def _opened(path: Path, kind: str) -> Iterator[tuple[Any, Iterable[Any]]]:
    import pyarrow
    import pyarrow.parquet

    with seekable(path) as file:
        is_random_access = file.read(6) == b"ARROW1"
        file.seek(0)
        try:
            if kind == "parquet":
                # Without a buffer size, a whole row group is read at once, and a file may be one row group.
                reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                yield reader.schema_arrow, reader.iter_batches(BATCH_ROWS, use_threads=False)
            elif is_random_access:
                reader = pyarrow.ipc.open_file(file)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pyarrow.ipc.open_stream(file)
                yield reader.schema, reader
        except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
            raise UsageError(f"{path} is damaged, cut short, or not {kind.title()}: {error}") from error


def _as_python(batch: Any) -> list[dict[str, Any]]:
    try:
        return batch.to_pylist()
    except OverflowError:
        import pyarrow

        # Databases write "never" as a date past the year 9999, at which Python's dates end.
        columns = [each.cast("string") if pyarrow.types.is_temporal(each.type) else each for each in batch.columns]
        return pyarrow.record_batch(columns, names=batch.schema.names).to_pylist()


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
