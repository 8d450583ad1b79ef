import bz2
import gzip
import json
import lzma
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engines.errors import UsageError
from finetune.inputs.options import DataOptions
from finetune.inputs.readers import decoding, open_split, plain_text
from finetune.inputs.rows import RowErrors
from tests.support.reading import read, read_rows, write

ROWS = [{"text": "a", "label": 0}, {"text": "b", "label": 1}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
COMPRESSORS = {
    "gz": gzip.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


def one_row(folder, name):
    return write(folder, name, json.dumps({"text": name}))


def texts(source, **flags):
    return [row["text"] for row in read(source, **flags)]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_whole_or_refused(tmp_path, suffix):
    packed = COMPRESSORS[suffix](LINES)
    assert read(write(tmp_path, f"a.jsonl.{suffix}", packed * 2)) == ROWS * 2
    assert read(write(tmp_path, "misnamed.jsonl", packed)) == ROWS
    with pytest.raises(UsageError, match="damaged or truncated"):
        read(write(tmp_path, f"cut.jsonl.{suffix}", packed[:-10]))


def test_parquet_and_both_arrow_formats_keep_their_types(tmp_path):
    rows = [{"text": "NA", "label": [1, 2], "turns": [{"Role": "user"}]}, {"text": None, "label": [], "turns": None}]
    table = pa.Table.from_pylist(rows).rename_columns(["Text", "label", "turns"])
    pq.write_table(table, tmp_path / "a.parquet")
    write(tmp_path, "b.parquet.gz", gzip.compress((tmp_path / "a.parquet").read_bytes()))
    for name, opener in (("file.arrow", pa.ipc.new_file), ("stream.arrow", pa.ipc.new_stream)):
        with opener(tmp_path / name, table.schema) as writer:
            writer.write(table)
    assert read(tmp_path) == rows * 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *((f"a.{suffix}", "", "has no rows") for suffix in ("csv", "tsv", "json", "txt")),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.json", "[]", "has no rows"),
        ("a.parquet", "nonsense", "not Parquet"),
        ("a.arrow", "nonsense", "not Arrow"),
        ("a.xlsx", "nonsense", "not a workbook"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "Save it as plain .xlsx"),
        ("a.txt", bytes(100), "not a text file"),
        ("a.dat", "words", "--file_format"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read(write(tmp_path, name, content))


def test_files_come_in_the_order_given_and_shards_in_the_order_of_their_numbers(tmp_path):
    names = ["z.jsonl", "parts/part-2.jsonl", "parts/part-10.jsonl", "more/a[1].json", "more/deep/b.json"]
    for name in [*names, "parts/README.md", "parts/.hidden.jsonl", "parts/notes.pdf"]:
        one_row(tmp_path, name)
    assert texts([tmp_path / "z.jsonl", tmp_path / "parts", tmp_path / "more/**/*.json", tmp_path / "z.jsonl"]) == names
    assert texts(tmp_path / "more/a[1].json") == ["more/a[1].json"]


@pytest.mark.parametrize("name", ["{}.jsonl", "{}/a.jsonl", "data/{}-00000-of-00001.jsonl", "wiki.{}.raw"])
def test_a_folder_with_a_test_set_in_it_is_not_trained_on(tmp_path, name):
    for split in ("train", "test"):
        one_row(tmp_path, name.format(split))
    with pytest.raises(UsageError, match="holds several splits"):
        read(tmp_path)


def test_documents_that_mention_splits_in_their_names_are_not_splits(tmp_path):
    names = ["how-to-train.jsonl", "test-plan.jsonl"]
    for name in names:
        one_row(tmp_path, name)
    assert texts(tmp_path) == names


@pytest.mark.parametrize(("delimiter", "encoding"), [("\t", "utf-16"), ("\t", "cp1252"), (",", "utf-8-sig")])
def test_a_table_saved_as_txt_is_a_table(tmp_path, delimiter, encoding):
    path = write(tmp_path, "a.txt", f"Question{delimiter}Answer\r\nWho?{delimiter}Zoë\r\n".encode(encoding))
    assert read(path) == [{"question": "Who?", "answer": "Zoë"}]
    assert len(texts(path, file_format="text")) == 2


@pytest.mark.parametrize("line", ["Question, please", "Question\tWhere do you keep the tea?", "Text"])
def test_prose_that_starts_with_a_columns_name_stays_text(tmp_path, line):
    assert texts(write(tmp_path, "a.txt", line)) == [line]


def test_a_date_that_python_cannot_hold_does_not_stop_a_parquet_file(tmp_path):
    pq.write_table(pa.table({"text": ["a"], "until": pa.array([2**62], pa.timestamp("us"))}), tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet") == ["a"]


def test_a_missing_file_gets_a_suggestion(tmp_path):
    one_row(tmp_path, "train.jsonl")
    with pytest.raises(UsageError, match=r"--train_file .*train.json: no such file. Did you mean .*train.jsonl\?"):
        read(tmp_path / "train.json")


def test_the_rows_of_plain_text_join_to_the_whole_file(tmp_path):
    files = [write(tmp_path, "a.txt", "\ufeffOne,\ttwo\r\n\r\n \x0c three"), write(tmp_path, "b.txt", "four\n")]
    rows = [(row.fields["text"], row.place.number, row.continues) for row in read_rows(files)]
    assert rows == [("One,\ttwo\n", 1, True), ("\n", 2, True), (" \x0c three", 3, False), ("four\n", 1, False)]


def test_an_endless_line_of_plain_text_is_cut_between_words(tmp_path, monkeypatch):
    monkeypatch.setattr(plain_text, "PIECE_CHARACTERS", 10)
    assert texts(write(tmp_path, "a.txt", "one two three four five six")) == ["one two", " three", " four", " five six"]


def test_the_encoding_is_judged_where_the_first_accent_is(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 64)
    western = ("plain\n" * 100 + "café\n" + "plain\n" * 100).encode("cp1252")
    assert texts(write(tmp_path, "a.txt", western))[100] == "café\n"
    with pytest.raises(UsageError, match="mixes UTF-8 with another"):
        read(write(tmp_path, "b.txt", western + "déjà vu\n".encode()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line", ["Zoë", "It costs £5 or €6", "Acme™ © 2020", "déjà vu, très bien", "plain"])
@pytest.mark.parametrize("lines_before", [1, 20_000])
def test_every_promised_encoding_reads_back_equal(tmp_path, monkeypatch, encoding, line, lines_before):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 1 << 15)
    text = "Some words.\n" * lines_before + line
    assert "".join(texts(write(tmp_path, "a.txt.gz", gzip.compress(text.encode(encoding), 1)))) == text


@pytest.mark.parametrize("text", ["text\ncafé\n", "a,b\nñ,1\n", "ÉTÉ À PARIS"])
def test_a_few_accents_are_not_taken_for_another_script(tmp_path, text):
    assert "".join(texts(write(tmp_path, "a.txt", text.encode("cp1252")))) == text


@pytest.mark.parametrize(("text", "encoding"), [("مرحبا بالعالم", "cp1256"), ("Καλημέρα κόσμε", "cp1253")])
def test_a_few_words_of_another_script_are_not_taken_for_accents(tmp_path, text, encoding):
    with pytest.raises(UsageError, match="does not look like Windows-1252"):
        read(write(tmp_path, "a.txt", text.encode(encoding)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line", ["Zoë\n", "今天天气很好\n"])
def test_utf8_with_a_damaged_byte_is_never_read_as_another_encoding(tmp_path, encoding, line):
    path = write(tmp_path, "a.txt", line.encode(encoding) + b"caf\xe9\n")
    with pytest.raises(UsageError, match="line 2: the row has bytes that are not text"):
        read(path)
    assert texts(path, skip_bad_rows=True) == [line]


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("a.jsonl", "", '{{"text": "{}"}}\n', ""),
        ("a.json", "[", '{{"text": "{}"}},', "]"),
        ("a.csv", "text,label\n", "{},1\n", ""),
        ("a.txt", "", "{} ", ""),
    ],
)
def test_a_file_is_streamed_and_not_held(tmp_path, monkeypatch, name, start, row, end):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 1 << 14)
    monkeypatch.setattr(plain_text, "PIECE_CHARACTERS", 1 << 14)
    path = write(tmp_path, name, start + row.format("x" * 1000) * 6000 + end)
    tracemalloc.start()
    try:
        rows = open_split(DataOptions(train_file=path), "train").rows(RowErrors(), known_columns=["text"])
        assert sum(row.fields["text"].count("x") for row in rows) == 6_000_000
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_a_data_set_folder_gives_its_splits_slices_and_class_names(tmp_path):
    import datasets

    features = datasets.Features({"Text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])})
    train = datasets.Dataset.from_dict({"Text": ["a", "b"], "label": [0, 1]}, features)
    splits = datasets.DatasetDict(train=train, validation=train.select([1]))
    splits.save_to_disk(tmp_path / "saved")
    for name, dataset in splits.items():
        dataset.to_parquet(tmp_path / "hub" / f"{name}.parquet")

    def opened(folder, split, **flags):
        return open_split(
            DataOptions(dataset_name=tmp_path / folder, **flags), split, cache_dir=str(tmp_path / "cache")
        )

    def fields(split):
        return [row.fields for row in split.rows(RowErrors())]

    for folder in ("hub", "saved"):
        assert fields(opened(folder, "train")) == ROWS
        assert fields(opened(folder, "validation")) == ROWS[1:]
        assert opened(folder, "test") is None
        assert opened(folder, "train").class_names() == {"label": ["no", "yes"]}
        assert opened(folder, "train").identity == opened(folder, "train").identity
        assert opened(folder, "train").identity != opened(folder, "validation").identity
    assert fields(opened("hub", "train", dataset_train_split="train[:1]")) == ROWS[:1]
    with pytest.raises(UsageError, match="--dataset_test_split, one of: train, validation"):
        opened("hub", "test", dataset_test_split="test")
    as_files = open_split(DataOptions(train_file=tmp_path / "saved/train"), "train")
    assert (fields(as_files), as_files.class_names()) == (ROWS, {"label": ["no", "yes"]})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"validation_file": "a", "validation_split_percentage": 5}, "Pass one of them"),
        ({"dataset_config_name": "a"}, "needs --dataset_name"),
        ({"encoding": "klingon"}, "not a text encoding"),
        ({"encoding": "base64"}, "not a text encoding"),
        ({"delimiter": "::"}, "one character"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        DataOptions(**flags)


def test_the_readers_import_no_heavy_library_until_a_file_needs_it():
    code = "import sys, finetune.jobs.classify.inspect; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numpy", "pyarrow", "datasets", "openpyxl", "transformers"}.intersection(modules)


@pytest.mark.parametrize(
    ("pattern", "count"),
    {
        "glue/MRPC/train.tsv": 3668,
        "glue/MRPC/dev.tsv": 408,
        "glue/CoLA/train.tsv": 8551,
        "glue/CoLA/dev.tsv": 1043,
        "glue/SST-2/train.tsv": 67349,
        "glue/SST-2/dev.tsv": 872,
        "glue/STS-B/train.tsv": 5749,
        "glue/STS-B/dev.tsv": 1500,
        "glue/QNLI/train.tsv": 32,
        "glue/QNLI/dev.tsv": 5463,
        "glue/MNLI/train.tsv": 48,
        "glue/MNLI/dev_matched.tsv": 1,
        "glue/MNLI/dev_mismatched.tsv": 1,
        "glue/QQP/train.tsv": 32,
        "glue/QQP/dev.tsv": 32,
        "dolly/train_*.json": 4480,
        "dolly/test.json": 80,
        "dolly/bench_64.jsonl": 64,
        "gsm8k/test.jsonl": 1319,
        "wikitext-2-raw/wiki.valid.raw": 3760,
        "chat/dummy_conversation.json": 500,
        "chat/toy_chat_fine_tuning.jsonl": 10,
        "chat/weather_chat_fine_tuning.jsonl": 10,
        "thucnews/dev.txt": 10000,
        "thucnews/test.txt": 10000,
        "banking77/train.csv": 10003,
        "banking77/test.csv": 3080,
    }.items(),
)
def test_public_files_have_their_published_row_counts(shared_data, pattern, count):
    assert len(read_rows(shared_data / pattern, plain_text="wikitext" in pattern)) == count
