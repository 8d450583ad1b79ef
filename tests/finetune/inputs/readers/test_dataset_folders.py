"""Folders and files as `datasets`, Spark and pandas write them, compared with what those libraries read back."""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engines.errors import UsageError
from finetune.inputs.options import DataOptions
from finetune.inputs.readers import open_split
from finetune.inputs.rows import RowErrors, nested_field, nested_paths
from tests.support.reading import read, read_rows, write

ROWS = [{"text": f"Row {number}.", "label": number % 2} for number in range(4)]
NESTED = {"id": 7, "instances": [{"input": "a", "Gold Output": "b"}, {"input": "c"}], "meta": {"tags": ["x", "y"]}}


def from_dataset_name(folder, known=()):
    split = open_split(DataOptions(dataset_name=str(folder)), "train")
    return [dict(row.fields) for row in split.rows(RowErrors(), known_columns=known)]


@pytest.fixture
def saved(tmp_path):
    """With the shard of an earlier save beside it, and what later calls on it have cached."""
    folder = tmp_path / "saved"
    datasets.Dataset.from_list([{"text": "stale", "label": 0}]).save_to_disk(folder)
    datasets.Dataset.from_list(ROWS).save_to_disk(folder, num_shards=2)
    datasets.load_from_disk(folder).map(lambda row: {"text": "draft"}).shuffle(seed=0)
    assert len(list(folder.glob("*.arrow"))) == 5
    return folder


def test_a_saved_data_set_gives_only_its_own_rows_however_it_is_named(saved):
    for source in (saved, f"{saved}/*.arrow", f"{saved}/*", sorted(saved.iterdir())):
        assert read(source) == datasets.load_from_disk(saved).to_list() == ROWS


def test_a_cache_file_that_is_named_alone_is_read(saved):
    drafts = [path for path in saved.glob("cache-*") if "text" in read(path)[0]]
    assert [row["text"] for row in read(drafts)] == ["draft"] * 4


def test_a_saved_data_set_says_which_shard_it_has_lost(saved, caplog):
    (saved / "data-00001-of-00002.arrow").unlink()
    assert read(saved) == ROWS[:2]
    assert "data-00001-of-00002.arrow" in caplog.text


@pytest.mark.parametrize("format_", [{"type": "numpy"}, {"type": "pandas"}, {"type": "torch", "columns": ["ids"]}])
def test_a_saved_tensor_format_gives_plain_values(tmp_path, format_):
    rows = [{"ids": [1, 2], "text": "a"}, {"ids": [3, 4], "text": "b"}]
    datasets.Dataset.from_list(rows).with_format(**format_).save_to_disk(tmp_path)
    assert json.dumps(from_dataset_name(tmp_path)) == json.dumps(rows)


def test_json_features_are_decoded_at_any_depth(tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": "a"}, {"calls": [1]}], "meta": {"extra": {"k": 1}}, "any": [1, "b"]},
        {"messages": None, "meta": {"extra": None}, "any": "plain"},
    ]
    features = {"messages": datasets.List(datasets.Json()), "meta": {"extra": datasets.Json()}, "any": datasets.Json()}
    dataset = datasets.Dataset.from_list(rows, datasets.Features(features))
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "saved") == list(dataset) == rows


def test_sparks_maps_are_objects(tmp_path):
    messages = pa.array([[{"role": "user", "content": "a"}]], pa.list_(pa.map_(pa.string(), pa.string())))
    pq.write_table(pa.table({"messages": messages}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [{"messages": [{"role": "user", "content": "a"}]}]


def test_sparks_markers_and_empty_parts_are_passed_over(tmp_path, caplog):
    lines = "".join(json.dumps(row) + "\n" for row in ROWS)
    files = {"part-00000.json": "", "part-00001.json": lines, "_SUCCESS": "", ".part-00001.json.crc": "crc"}
    files |= {"_committed_123": '{"added": []}', "_started_123": "", "_temporary/0/part-00001.json": lines}
    for name, content in files.items():
        write(tmp_path, name, content)
    assert read(tmp_path) == read(tmp_path, file_format="json") == read(f"{tmp_path}/*") == ROWS
    assert "1 file with no rows" in caplog.text


def test_shards_that_all_have_no_rows_are_refused(tmp_path):
    for name in "ab":
        pq.write_table(pa.Table.from_pylist(ROWS).slice(0, 0), tmp_path / f"{name}.parquet")
    with pytest.raises(UsageError, match="have no rows"):
        read(tmp_path)
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "c.parquet")
    assert read(tmp_path) == ROWS


def test_a_partition_column_comes_back_from_the_folders_names_and_is_part_of_the_caches_key(tmp_path):
    pd.DataFrame({"text": ["a", "b"], "label": ["bug/crash", "other"]}).to_parquet(tmp_path, partition_cols=["label"])
    assert read(tmp_path) == pd.read_parquet(tmp_path).to_dict("records")
    before = open_split(DataOptions(train_file=tmp_path), "train").identity
    (tmp_path / "label=other").rename(tmp_path / "label=rest")
    assert open_split(DataOptions(train_file=tmp_path), "train").identity != before


def test_a_delta_table_and_sparks_backslashes_are_refused_by_name(tmp_path):
    with pytest.raises(UsageError, match=r"line 3 .* as Spark does"):
        read(write(tmp_path, "a.csv", 'text,label\nplain,0\n"say \\"no\\" twice",1\n'))
    write(tmp_path, "_delta_log/0.json", "{}")
    with pytest.raises(UsageError, match="is a Delta table"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("instances.0.input", "a"),
        ("Instances.0.gold-output", "b"),
        ("instances.-1.input", "c"),
        ("instances.input", ["a", "c"]),
        ("meta.tags", ["x", "y"]),
        ("meta.tags.1", "y"),
        *((path, None) for path in ("instances.2.input", "instances.nothing", "id.0", "meta.tags.x", "absent.a")),
    ],
)
def test_a_dotted_path_reaches_a_nested_value(path, value):
    assert nested_field(NESTED, path) == value


def test_every_kind_of_split_gives_the_paths_that_a_job_names(tmp_path):
    dataset = datasets.Dataset.from_list([NESTED])
    dataset.save_to_disk(tmp_path / "saved")
    known = ["instances.1.input"]
    (row,) = read_rows(write(tmp_path, "a.jsonl", json.dumps(NESTED)), known=known)
    for fields in (row.fields, *read(tmp_path / "saved", known=known), *from_dataset_name(tmp_path / "saved", known)):
        assert fields["instances.1.input"] == "c"
    assert row.as_written == NESTED
    assert nested_paths(NESTED) == ["instances.0.input", "instances.0.Gold Output", "meta.tags"]


def test_a_column_with_a_dot_in_its_name_comes_before_a_path(tmp_path):
    path = write(tmp_path, "a.jsonl", json.dumps({"a.b": "flat", "a": {"b": "nested"}}))
    assert read(path, known=["a.b"])[0]["a.b"] == "flat"


def test_dataset_validation_split_and_dataset_revision_choose_the_rows(monkeypatch):
    def load_dataset(name, config, *, revision, **_):
        texts = {split: [f"{split} of {revision}"] for split in ("train", "validation", "extra")}
        return {split: datasets.Dataset.from_dict({"text": own}) for split, own in texts.items()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    options = DataOptions(dataset_name="someone/texts", dataset_revision="v1", dataset_validation_split="extra")
    assert [row.fields["text"] for row in open_split(options, "validation").rows(RowErrors())] == ["extra of v1"]
