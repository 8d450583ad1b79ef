import json

import pytest

from engines.errors import UsageError
from finetune.inputs.readers import decoding, json_rows
from finetune.inputs.readers.reading import MAX_NESTING, MAX_ROW_CHARACTERS
from tests.support.reading import read, read_rows, write

ROWS = [
    {"text": "naïve\u2028\U0001f600", "label": "007", "extra": 1},
    {"text": "NA", "label": 2, "extra": [{"A": None}]},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "lines": LINES,
    "escaped": "".join(json.dumps(row) + "\n" for row in ROWS),
    "bom, crlf and blank lines": ("\n" + LINES.replace("\n", "\r\n \r\n")).encode("utf-8-sig"),
    "joined files with marks": "".join(f"\ufeff{json.dumps(row)}\n" for row in ROWS),
    "utf-16": LINES.encode("utf-16"),
    "commas after lines": LINES.replace("\n", ",\n"),
    "keys in another case": LINES.replace('"text"', '" Text"'),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "array with a last comma": json.dumps(ROWS)[:-1] + ",]",
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped": json.dumps({"version": 1, "data": ROWS}),
    "wrapped and indented": json.dumps({"data": ROWS}, indent=2),
    "columns as lists": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas, by column": json.dumps({name: {"7": ROWS[0][name], "3": ROWS[1][name]} for name in ROWS[0]}),
    "pandas, by index": json.dumps(dict(enumerate(ROWS))),
    "pandas, split": json.dumps({"columns": list(ROWS[0]), "index": [0, 1], "data": [[*row.values()] for row in ROWS]}),
}


@pytest.mark.parametrize("name", ["a.json", "a.JSONL", "a.txt"])
@pytest.mark.parametrize("form", FORMS)
def test_json_gives_the_same_rows_in_any_form_under_any_suffix(tmp_path, form, name):
    assert read(write(tmp_path, name, FORMS[form])) == ROWS


@pytest.mark.parametrize("size", range(4, 24))
def test_it_does_not_matter_where_a_chunk_ends(tmp_path, monkeypatch, size):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", size)
    rows = [*ROWS, {"text": "\\", "extra": [-1.5e-7, True, False, float("-inf")]}]
    for ensure_ascii in (True, False):
        content = json.dumps(rows, indent=1, ensure_ascii=ensure_ascii).replace("\n", "\r\n")
        assert read(write(tmp_path, "a.json", content)) == rows


@pytest.mark.parametrize("row", [{"messages": [{"role": "user", "text": "Hi"}]}, {"input_ids": [1], "tokens": ["a"]}])
def test_a_lone_row_of_lists_is_not_taken_apart(tmp_path, row):
    known = ["messages", "text", "input_ids"]
    assert read(write(tmp_path, "a.json", json.dumps(row, indent=2)), known=known) == [row]


def test_an_item_of_an_array_is_placed_by_line_and_number(tmp_path):
    path = write(tmp_path, "a.json", '[\n{"text": "a"},\n\n{"text": "b"}, {"text": "c"}]')
    places = [str(row.place).removeprefix(f"{path}, ") for row in read_rows(path)]
    assert places == ["line 2, item 1", "line 4, item 2", "line 4, item 3"]


BAD_LINES = {
    b'{"text": "cut': "not valid JSON",
    b"{'text': 'python'}": "not valid JSON",
    b'"bare"': "the row is a string, and must be an object",
    b'{"text": "\\ud83d"}': "the row has half of a",
    b'{"text": "caf\xe9"}': "the row has bytes that are not text",
    b'{"text": ' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b"}": "the row nests deeper than the limit of 64",
    b'{"text": ' + b"[" * 100_000 + b"1": "the row nests deeper than the limit of 64",
    b'{"text": ' + b"9" * 10_000 + b"}": "not valid JSON",
}


@pytest.mark.parametrize("line", BAD_LINES, ids=range(len(BAD_LINES)))
def test_a_bad_line_is_named_or_else_skipped_and_counted(tmp_path, caplog, line):
    good = '{"text": "déjà"}\n'.encode()
    path = write(tmp_path, "a.jsonl", line + b"\n" + good * 2)
    with pytest.raises(UsageError, match=f"a.jsonl, line 1: {BAD_LINES[line]}(.|\n)*--skip_bad_rows"):
        read(path)
    assert read(path, skip_bad_rows=True) == [{"text": "déjà"}] * 2
    assert "Skipped 1 bad row" in caplog.text


def test_nesting_up_to_the_limit_is_read(tmp_path):
    depth = MAX_NESTING - 1
    assert len(read(write(tmp_path, "a.jsonl", f'{{"a": [], "text": {"[" * depth}{"]" * depth}}}'))) == 1


def test_a_file_that_is_all_wrong_is_refused_without_reading_it_all(tmp_path):
    with pytest.raises(UsageError, match="at least 100 rows") as raised:
        read(write(tmp_path, "a.jsonl", "oops\n" * 1000))
    assert str(raised.value).count("not valid JSON") == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"text": "a"},\n{"text": "b"}', "line 2: the file ends before"),
        ('[{"text": "a"},\n{"text": "b', "line 2: not valid JSON"),
        ('[{"text": "a"}\n{"text": "b"}]', "line 2: a comma is missing after item 1"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "line 2: more follows the end"),
        ("[" * 100_000, "nests deeper"),
    ],
    ids=range(5),
)
def test_a_broken_array_is_refused_even_when_skipping(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read(write(tmp_path, "a.json", content), skip_bad_rows=True)


@pytest.mark.parametrize("start", ['{"text": "a"}\n{"text": "', '[{"text": "a"},\n{"text": "'])
def test_an_endless_row_is_refused_at_the_limit(tmp_path, monkeypatch, start):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 100)
    for module in (decoding, json_rows):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(UsageError, match=f"line 2: the row is longer than the limit of {MAX_ROW_CHARACTERS:,}"):
        read(write(tmp_path, "a.json", start + "x" * 2000))
