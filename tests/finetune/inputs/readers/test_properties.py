"""Any rows, written by the usual libraries in any form, read back equal."""

import csv
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.errors import UsageError
from tests.support.reading import read, write

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

AWKWARD = st.sampled_from(
    [*",;|\t\n\"' \\{[#", "NA", "null", "007", "text", "label", "1,5", "é", "\u2028", "\U0001f600"]
)
TEXT = st.lists(AWKWARD | st.characters(exclude_categories=("Cs", "Cc", "Cn")), max_size=8).map("".join)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
LINE_ENDS = st.sampled_from(["\n", "\r\n"])


def tables(text):
    # A row that is empty, or equals the header, is by design not a row.
    row = st.builds(lambda *cells: dict(zip(["text", "label"], cells, strict=True)), text.filter(str.strip), text)
    return st.lists(row.filter(lambda row: list(row.values()) != list(row)), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@seeded
@given(
    rows=tables(TEXT),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from(["", "Monthly report\n\n"]),
    encoding=ENCODINGS,
    line_end=LINE_ENDS,
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_delimited_text_reads_back_equal(folder, rows, delimiter, quoting, title, encoding, line_end, pack):
    out = io.StringIO()
    writer = csv.DictWriter(out, ["text", "label"], delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    content = (title + out.getvalue()).replace("\n", line_end).encode(encoding)
    # A cell with both a tab and a line break is the one thing that unquoted TSV could also have produced.
    settled = {"quoted_cells": True} if any("\n" in cell for row in rows for cell in row.values()) else {}
    assert read(write(folder, "a.csv", pack(content)), **(settled if delimiter == "\t" else {})) == rows


@seeded
@given(rows=tables(TEXT.filter(lambda text: not {"\t", "\n"} & set(text))), line_end=LINE_ENDS)
def test_tsv_with_no_quoting_reads_back_equal(folder, rows, line_end):
    rows = [*rows, {"text": 'a 5" disk', "label": "x"}]
    lines = ["text\tlabel", *("\t".join(row.values()) for row in rows)]
    assert read(write(folder, "a.tsv", line_end.join(lines))) == rows


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)


@settings(seeded, max_examples=60)
@given(
    rows=st.lists(st.fixed_dictionaries({"text": TEXT}, optional={"extra": VALUES}), min_size=1, max_size=4),
    is_array=st.booleans(),
    indent=st.sampled_from([None, 0, 2]),
    ensure_ascii=st.booleans(),
    encoding=ENCODINGS,
)
def test_json_reads_back_equal(folder, rows, is_array, indent, ensure_ascii, encoding):
    parts = [json.dumps(value, indent=indent, ensure_ascii=ensure_ascii) for value in ([rows] if is_array else rows)]
    assert read(write(folder, "a.json", "\n".join(parts).encode(encoding))) == rows


@settings(seeded, max_examples=25)
@given(rows=tables(TEXT.filter(lambda text: not text.startswith("="))))
def test_workbooks_and_parquet_read_back_equal(folder, rows):
    book = openpyxl.Workbook()
    for cells in [rows[0].keys(), *(row.values() for row in rows)]:
        book.active.append(list(cells))
    book.save(folder / "a.xlsx")
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
    assert read(folder / "a.xlsx") == read(folder / "a.parquet") == rows


@seeded
@given(text=TEXT, encoding=ENCODINGS, line_end=LINE_ENDS)
def test_plain_text_loses_nothing(folder, text, encoding, line_end):
    path = write(folder, "a.txt", f"It said: {text}".replace("\n", line_end).encode(encoding))
    assert "".join(row["text"] for row in read(path)) == f"It said: {text}"


@settings(seeded, max_examples=300)
@given(
    content=st.binary(max_size=40) | st.lists(AWKWARD, max_size=30).map("".join),
    suffix=st.sampled_from(["csv", "tsv", "json", "txt", "xlsx", "parquet", "arrow"]),
    skip_bad_rows=st.booleans(),
)
def test_any_bytes_give_rows_or_a_message(folder, content, suffix, skip_bad_rows):
    try:
        read(write(folder, f"noise.{suffix}", content), skip_bad_rows=skip_bad_rows)
    except UsageError as error:
        assert f"noise.{suffix}" in str(error)
