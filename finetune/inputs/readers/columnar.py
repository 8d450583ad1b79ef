"""Parquet and Arrow files, a batch at a time. pyarrow is imported late, since most runs never need it here."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engines.errors import UsageError
from engines.system.nesting import load_json
from finetune.inputs.readers.decoding import is_undecodable, seekable
from finetune.inputs.readers.reading import MAX_ROW_CHARACTERS, TOO_LONG, DataFile, Reading, column_keys
from finetune.inputs.rows import Place, Row, column_key

BATCH_ROWS = 1024

_Decoder = Callable[[Any], Any]


def read_columnar(reading: Reading, kind: str) -> Iterator[Row]:
    with _opened(reading.path, kind) as (schema, batches):
        yield from rows_of_batches(reading, schema, batches)


def rows_of_batches(reading: Reading, schema: Any, batches: Iterable[Any], first: int = 1) -> Iterator[Row]:
    """`first` is the number of the first row."""
    source, number = str(reading.path), first - 1
    keys = column_keys(schema.names, reading.known, source)
    decode = _struct_decoder(zip(keys, schema.types, strict=True))
    for batch in batches:
        for start in range(0, batch.num_rows, BATCH_ROWS):
            part = batch.slice(start, BATCH_ROWS).rename_columns(list(keys))
            may_be_too_long = part.nbytes > MAX_ROW_CHARACTERS
            for fields in _as_python(part):
                number += 1
                place = Place(source, number, "row")
                if may_be_too_long and _characters(fields) > MAX_ROW_CHARACTERS:
                    reading.errors.add(place, TOO_LONG)
                else:
                    yield Row(decode(fields) if decode else fields, place, spellings=keys)


def open_parquet(file: Any, buffer_bytes: int = 1 << 20) -> Any:
    import pyarrow.parquet

    # Without a buffer size, a whole row group is read at once, and a file may be one row group.
    return pyarrow.parquet.ParquetFile(file, buffer_size=buffer_bytes, pre_buffer=False)


@contextmanager
def as_damaged_file(path: DataFile, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise UsageError(f"{path} is damaged, truncated, or not {kind.title()}: {error}") from error


def columnar_class_names(path: Path, kind: str) -> dict[str, list[str]]:
    """The names of `ClassLabel` columns, which `datasets` records in the schema of a file that it writes."""
    with _opened(path, kind) as (schema, _):
        try:
            recorded = load_json((schema.metadata or {}).get(b"huggingface", "{}"))
        except ValueError as error:
            raise UsageError(f"{path} has a damaged description of its columns: {error}. Write it again.") from error
    return class_names_in(recorded.get("info", {}).get("features", {}))


def class_names_in(features: dict[str, Any]) -> dict[str, list[str]]:
    """Class names by column or dotted path, from `datasets.Features.to_dict()`. Lists of class labels count too."""
    names = {}
    for name, feature in features.items():
        is_list = isinstance(feature, dict) and "_type" in feature and "feature" in feature
        item = feature["feature"] if is_list else feature
        if not isinstance(item, dict):
            continue
        if item.get("_type") == "ClassLabel":
            names[column_key(name)] = item["names"]
        elif "_type" not in item:
            names |= {f"{column_key(name)}.{path}": nested for path, nested in class_names_in(item).items()}
    return names


@contextmanager
def _opened(path: DataFile, kind: str) -> Iterator[tuple[Any, Iterable[Any]]]:
    import pyarrow

    with seekable(path) as file:
        is_random_access = file.read(6) == b"ARROW1"
        file.seek(0)
        with as_damaged_file(path, kind):
            if kind == "parquet":
                reader = open_parquet(file)
                yield reader.schema_arrow, reader.iter_batches(BATCH_ROWS, use_threads=False)
            elif is_random_access:
                reader = pyarrow.ipc.open_file(file)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pyarrow.ipc.open_stream(file)
                yield reader.schema, reader


def _as_python(batch: Any) -> list[dict[str, Any]]:
    try:
        return batch.to_pylist()
    except OverflowError:
        import pyarrow

        # Databases write "never" as a date past the year 9999, at which Python's dates end.
        columns = [each.cast("string") if pyarrow.types.is_temporal(each.type) else each for each in batch.columns]
        return pyarrow.record_batch(columns, names=batch.schema.names).to_pylist()


def _decoder(arrow_type: Any) -> _Decoder | None:
    """pyarrow gives the `Json()` of `datasets` as text, and Spark's maps as pairs. None for a type with neither."""
    import pyarrow

    if isinstance(arrow_type, pyarrow.JsonType):
        return _from_json
    if pyarrow.types.is_struct(arrow_type):
        return _struct_decoder((field.name, field.type) for field in arrow_type)
    if pyarrow.types.is_map(arrow_type):
        decode_value = _decoder(arrow_type.item_type)
        return lambda pairs: {str(key): _decoded(value, decode_value) for key, value in pairs}
    if pyarrow.types.is_nested(arrow_type) and hasattr(arrow_type, "value_type"):
        decode_item = _decoder(arrow_type.value_type)
        if decode_item is not None:
            return lambda items: [_decoded(item, decode_item) for item in items]
    return None


def _struct_decoder(types: Iterable[tuple[str, Any]]) -> _Decoder | None:
    decoders = {name: decode for name, arrow_type in types if (decode := _decoder(arrow_type))}
    if not decoders:
        return None
    return lambda fields: {name: _decoded(value, decoders.get(name)) for name, value in fields.items()}


def _decoded(value: Any, decode: _Decoder | None) -> Any:
    return value if value is None or decode is None else decode(value)


def _from_json(text: str) -> Any:
    """What cannot be decoded stays text, as in `datasets`. The job may not even use it."""
    try:
        value = load_json(text)
    except ValueError:
        return text
    return text if "\\u" in text and is_undecodable(json.dumps(value, ensure_ascii=False)) else value


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
