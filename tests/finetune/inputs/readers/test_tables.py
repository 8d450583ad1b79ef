import datetime
import logging

import openpyxl
import pytest

from engines.errors import UsageError
from tests.support.reading import read, read_rows, write

ROWS = [{"text": "Café au lait, “chaud”", "label": "NA"}, {"text": "null", "label": "007"}]
CLEAN = 'text,label\n"Café au lait, “chaud”",NA\nnull,007\n'
BODY = CLEAN.removeprefix("text,label\n")
SENTENCES = ["The parcel never came.", "I was charged twice.", "It crashes on start.", "Where is my order?"]

SAME_AS_CLEAN = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "semicolons": "text;label\nCafé au lait, “chaud”;NA\nnull;007\n",
    "tabs": "text\tlabel\nCafé au lait, “chaud”\tNA\nnull\t007\n",
    "bars": "text|label\nCafé au lait, “chaud”|NA\nnull|007\n",
    "excel's hint": "sep=;\ntext;label\nCafé au lait, “chaud”;NA\nnull;007\n",
    "all quoted": '"text","label"\n"Café au lait, “chaud”","NA"\n"null","007"\n',
    "spaces after commas": 'text, label\n"Café au lait, “chaud”", NA\nnull, 007\n',
    "header case and spaces": " TEXT ,Label \n" + BODY,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,\n  \n"),
    "empty trailing columns": CLEAN.replace("\n", ",,\n"),
    "trailing delimiter below the header": "text,label\n" + BODY.replace("\n", ",\n"),
    "title": "Tickets of March\n\n" + CLEAN,
    "padded title": "Tickets of March,\n,\n" + CLEAN,
    "metadata with a known name": "Title,Tickets\nExported,2024-03-01\n" + CLEAN,
    "repeated header": CLEAN.replace("null", "text,label\nnull"),
}


@pytest.fixture(autouse=True)
def _show_guesses(caplog):
    caplog.set_level(logging.INFO, "finetune")


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_a_csv_file_gives_the_same_rows_however_it_was_saved(tmp_path, form):
    assert read(write(tmp_path, "a.csv", SAME_AS_CLEAN[form])) == ROWS


@pytest.mark.parametrize(
    ("form", "guess"),
    [("windows-1252", "Windows-1252 (--encoding"), ("semicolons", "semicolons (--delimiter)"), ("title", "line 3 as")],
)
def test_a_guess_is_printed_with_its_flag(tmp_path, caplog, form, guess):
    read(write(tmp_path, "a.csv", SAME_AS_CLEAN[form]))
    assert guess in caplog.text


def test_a_clean_file_is_read_without_a_word(tmp_path, caplog):
    read(write(tmp_path, "a.csv", CLEAN))
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (",text,label\n0,a,x\n1,b,y\n", {"column_1": "1", "text": "b", "label": "y"}),
        (",text\n0,a\n1,b\n", {"column_1": "1", "text": "b"}),
        ('"text","label"\n"1","a","x"\n"2","b","y"\n', {"column_1": "2", "text": "b", "label": "y"}),
        ("Gold Label,reviewText,text\nx,a,b\ny,c,d\n", {"gold_label": "y", "review_text": "c", "text": "d"}),
        ("text,note,note\na,1,2\nb,x,\n", {"text": "b", "note": "x", "note_3": ""}),
        ("text;label\ngood;1,5\nbad;0,25\n", {"text": "bad", "label": "0,25"}),
        ("text\nOne, two.\nThree, four; five.\n", {"text": "Three, four; five."}),
        ("My corpus\n\ntext\nThe first document.\nThe second document.\n", {"text": "The second document."}),
        ("Exported,2024\ntext,team\nIt never came.,a\nIt broke in two.,b\n", {"text": "It broke in two.", "team": "b"}),
    ],
)
def test_columns_are_named_and_cells_kept_exactly(tmp_path, content, expected):
    first, second = read(write(tmp_path, "a.csv", content))
    assert second == expected
    assert first.keys() == expected.keys()


def test_a_line_break_inside_quotes_is_kept_and_later_lines_are_numbered_truly(tmp_path):
    rows = read_rows(write(tmp_path, "a.csv", 'text,label\r\n"one\r\n\r\n""two""",a\r\nthree,b\r\n'))
    assert [(row.fields["text"], row.place.number) for row in rows] == [('one\n\n"two"', 2), ("three", 5)]


def test_a_long_document_fits_in_a_cell(tmp_path):
    assert read(write(tmp_path, "a.csv", f"text,label\n{'x' * 500_000},a\n"))[0]["text"] == "x" * 500_000


@pytest.mark.parametrize("labels", ["0101", "abab", ["question", "answer"] * 2, ["answer", "question"] * 2])
def test_with_no_header_the_first_row_is_data(tmp_path, labels):
    content = "".join(f"{text}\t{label}\n" for text, label in zip(SENTENCES, labels, strict=True))
    expected = [{"column_1": text, "column_2": label} for text, label in zip(SENTENCES, labels, strict=True)]
    assert read(write(tmp_path, "a.txt", content), plain_text=False) == expected


def test_a_header_with_unknown_names_is_told_from_the_data(tmp_path):
    content = "Anfrage,Team\n" + "".join(f"{text},{index % 2}\n" for index, text in enumerate(SENTENCES))
    assert read(write(tmp_path, "a.csv", content))[0] == {"anfrage": SENTENCES[0], "team": "0"}


def test_column_names_name_a_bare_table_or_replace_a_header(tmp_path):
    assert read(write(tmp_path, "a.csv", BODY), column_names=["text", "label"]) == ROWS
    assert read(write(tmp_path, "b.csv", CLEAN), column_names=["text", "label"]) == ROWS
    assert read(write(tmp_path, "c.csv", "x,y\n" + BODY), column_names=["text", "label"], header_row=1) == ROWS


@pytest.mark.parametrize(
    ("content", "message", "flags", "first"),
    [
        ("cat,chat\ndog,chien\nhen,poule\n", "--header_row 0", {"header_row": 0}, ["cat", "chat"]),
        ("cat,chat\ndog,chien\nhen,poule\n", "--header_row 1", {"header_row": 1}, ["dog", "chien"]),
        ("It is good.;1,5\nIt is bad.;0,5\n", "--delimiter ';'", {"delimiter": ";"}, ["It is good.", "1,5"]),
        ("text\n今天天气很好\n".encode("gb18030"), "--encoding", {"encoding": "gb18030"}, ["今天天气很好"]),
        ("text\nюжный ключ\n".encode("cp1251"), "--encoding", {"encoding": "cp1251"}, ["южный ключ"]),
        ('text,label\n"Hi" he said,a\n', "--quoted_cells false", {"quoted_cells": False}, ['"Hi" he said', "a"]),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(tmp_path, content, message, flags, first):
    path = write(tmp_path, "a.csv", content)
    with pytest.raises(UsageError, match=message):
        read(path)
    assert list(read(path, **flags)[0].values()) == first


@pytest.mark.parametrize(
    ("body", "texts"),
    [
        ('"open\t0\nplain\t1\n', ['"open', "plain"]),
        ('"open\t0\nclosed"\t1\n', ['"open', 'closed"']),
        ('"whole"\t0\nsay "hi"\t1\n', ['"whole"', 'say "hi"']),
        ('"say ""hi"""\t0\n"two\nlines"\t1\n', ['say "hi"', "two\nlines"]),
        ('"a\ttab"\t0\nplain\t1\n', ["a\ttab", "plain"]),
        ("plain\t0\n" * 300 + '"open\t1\nplain\t0\n', ["plain"] * 300 + ['"open', "plain"]),
    ],
    ids=["unbalanced", "paired across rows", "bare", "pandas", "tab in a cell", "first quote late"],
)
def test_quotes_in_tsv_enclose_cells_only_where_they_follow_the_rules_of_csv(tmp_path, body, texts):
    assert [row["text"] for row in read(write(tmp_path, "a.tsv", "text\tlabel\n" + body))] == texts


def test_broken_rows_are_listed_together_by_line(tmp_path):
    path = write(tmp_path, "a.csv", 'text,label\na,1\nb,c,2\nd,1\ne\nf,2\n"g,3\nh,1\nTotal,10\n')
    with pytest.raises(UsageError) as raised:
        read(path)
    for error in ("line 3: the row has 3 cells", "line 5: the row has 1 cell", "line 7: a double", "line 9: the last"):
        assert f"{path}, {error}" in str(raised.value)


def test_skipping_an_unclosed_quote_loses_no_other_row(tmp_path, caplog):
    path = write(tmp_path, "a.csv", 'text,label\na,1\n"b,2\nc,3\n"d, e",4\n')
    assert [row["text"] for row in read(path, skip_bad_rows=True)] == ["a", "c", "d, e"]
    assert "Skipped 1 bad row" in caplog.text


def test_two_columns_with_a_needed_name_are_refused(tmp_path):
    with pytest.raises(UsageError, match='"text" and "Text" have the same name'):
        read(write(tmp_path, "a.csv", "text,Text,label\na,b,c\n"))


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(folder / "a.xlsx")
    return folder / "a.xlsx"


TABLE = [["Text", "Label"], *(list(row.values()) for row in ROWS)]


def test_the_sheet_with_the_data_is_found_and_its_rows_numbered_as_in_excel(tmp_path):
    path = workbook(tmp_path, Notes=[["Read me first"]], Data=[["Tickets"], [], *TABLE], Empty=[])
    rows = read_rows(path)
    assert [row.fields for row in rows] == ROWS
    assert str(rows[1].place) == f'{path}, sheet "Data", row 5'


def test_between_two_sheets_of_data_the_user_chooses(tmp_path):
    path = workbook(tmp_path, Train=TABLE, Test=TABLE[:2])
    with pytest.raises(UsageError, match='--sheet: "Train", "Test"'):
        read(path)
    assert read(path, sheet="test") == ROWS[:1]
    with pytest.raises(UsageError, match="no such sheet"):
        read(path, sheet="dev")


def test_a_sheets_cells_are_read_as_they_are_shown(tmp_path):
    values = [3, 3.0, 0.1 + 0.2, True, datetime.datetime(2024, 3, 1), "a_x000D_\nb", None]
    path = workbook(tmp_path, Data=[["text", "label"], *(["x", value] for value in values)])
    assert [row["label"] for row in read(path)] == ["3", "3", "0.3", "TRUE", "2024-03-01", "a\nb", ""]


def test_a_number_that_its_format_pads_with_zeros_keeps_them(tmp_path):
    book = openpyxl.Workbook()
    for row in (["text", "label"], [7, 7]):
        book.active.append(row)
    book.active["A2"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [{"text": "007", "label": "7"}]
