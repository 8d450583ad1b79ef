"""A shard gives the examples that the cache would, from any position, and says when its file is bad or has changed."""

import os

import pytest

from engines.errors import DamagedData, UsageError
from finetune.inputs.clm import entries
from finetune.inputs.clm.options import ClmDataOptions
from tests.support.streams import as_lists, documents, examples_of, read, write_shard

CHATS = [
    {"messages": [{"role": "user", "content": f"Question {number}?"}, {"role": "assistant", "content": "Yes."}]}
    for number in range(30)
]
LINES = [row["text"] for row in documents(30)]
CASES = {
    "a.jsonl": (documents(30), {}),
    "a.jsonl.gz": (CHATS, {"max_length": 64}),
    "a.jsonl.bz2": (documents(30), {"group_texts": True}),
    "a.jsonl.zst": (documents(30), {"group_texts": True, "attend_across_documents": True}),
    "a.txt.xz": (LINES, {}),
    "a.parquet": (documents(40), {"group_texts": True}),
    "b.parquet": ([row | {"id": 1} for row in CHATS], {"max_length": 64}),
}


def assert_restarts_anywhere(shard, step=1):
    whole = read(shard)
    for number in range(0, len(whole), step):
        assert read(shard, whole[number][1]) == whole[number:]


@pytest.mark.parametrize("name", CASES)
def test_a_shard_gives_the_cached_examples_from_any_position(name, shards, load, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "_PIECE_CHARACTERS", 200)
    monkeypatch.setattr(entries, "_CONTEXT_CHARACTERS", 20)
    rows, flags = CASES[name]
    path = write_shard(tmp_path / name, rows, row_group_size=7)
    cached = load((str(path),), tokenizer, **{"max_length": 24, **flags}).train
    (shard,) = shards(path, **flags)
    assert examples_of(shard) == [as_lists(example) for example in cached]
    assert_restarts_anywhere(shard, step=4)


def test_a_bad_row_is_named_or_leaves_its_place_empty(shards, tmp_path, said):
    rows = [{"text": f"Row {number}."} for number in range(12)]
    good = write_shard(tmp_path / "good.jsonl", rows)
    bad = write_shard(tmp_path / "bad.jsonl", [*rows[:3], '{"text": "cut', *rows[4:8], {"text": [1]}, *rows[9:]])
    with pytest.raises(DamagedData, match=r"(?s)bad.jsonl, line 4: not valid JSON.*--skip_bad_rows"):
        read(shards(bad, good)[0])

    skipping, whole = shards(bad, good, skip_bad_rows=True)
    expected = [None if number in (3, 8) else example for number, example in enumerate(examples_of(whole))]
    assert examples_of(skipping) == expected
    assert "Skipped a bad row (2 so far): " in said.text
    assert_restarts_anywhere(skipping)
    assert_restarts_anywhere(shards(bad, good, skip_bad_rows=True, group_texts=True)[0])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_shard_that_changed_is_named(name, shards, tmp_path):
    plain = {"compression": None, "write_statistics": False}
    path = write_shard(tmp_path / name, documents(20), **plain)
    (shard,) = shards(path)
    position = read(shard)[15][1]
    write_shard(path, [{"text": "Doc 0:"}, *documents(20)[1:]], **plain)
    os.utime(path, (0, 0))
    with pytest.raises(DamagedData, match=f"{name} has changed"):
        read(shard)

    (relisted,) = shards(path)
    assert relisted.version == shard.version
    with pytest.raises(DamagedData, match=f"{name} has changed.*--resume_with_changes data"):
        read(relisted, position)
    assert read(relisted, position, verify=False) == read(relisted)[15:]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst", "a.parquet"])
def test_a_truncated_shard_is_not_taken_for_a_short_one(name, shards, tmp_path):
    path = write_shard(tmp_path / name, documents(40))
    os.truncate(path, path.stat().st_size - 20)
    with pytest.raises(DamagedData, match=f"{name} .*truncated"):
        read(shards(path, write_shard(tmp_path / "last.jsonl", documents(2)))[0])


def test_listing_opens_only_the_last_shard_with_rows_and_names_survive_a_move(shards, tmp_path):
    for name in ("x/part-2.jsonl", "x/part-10.jsonl", "README.md"):
        write_shard(tmp_path / "corpus" / name, ["not read"])
    write_shard(tmp_path / "corpus/y/part-1.jsonl", documents(3))
    write_shard(tmp_path / "corpus/y/part-2.jsonl", [])
    names = ["x/part-2.jsonl", "x/part-10.jsonl", "y/part-1.jsonl", "y/part-2.jsonl"]
    listed = shards(tmp_path / "corpus")
    assert ([shard.name for shard in listed], read(listed[-1])) == (names, [])
    moved = (tmp_path / "corpus").rename(tmp_path / "moved")
    assert [shard.name for shard in shards(moved / "x/*", moved / "y/part-{1..2}.jsonl")] == names


def test_each_thing_is_said_once_however_many_shards_have_it(shards, tmp_path, said):
    for number in range(4):
        write_shard(tmp_path / f"corpus/{number}.jsonl", [*CHATS[:5], *["bad"] * 3 * (number < 3), {"messages": []}])
    examples_of(*shards(tmp_path / "corpus", max_length=28, skip_bad_rows=True, train_on_prompt=True))
    assert [said.text.count(words) for words in ("the shape is", "is truncated at", "Skipped a bad row")] == [1, 1, 6]


@pytest.mark.parametrize("flag", ["validation_split_percentage", "max_train_samples"])
def test_what_needs_the_rows_counted_is_refused(flag):
    with pytest.raises(UsageError, match=r"--streaming .*(--max_steps|--validation_file)"):
        ClmDataOptions(streaming=True, train_file=("a.jsonl",), **{flag: 5})
