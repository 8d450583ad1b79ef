"""A table is built once, is complete or absent, and reads back what was written."""

import logging
import multiprocessing
import os
import pickle
import signal
import time

import numpy as np
import pytest

from engines.errors import UsageError
from finetune.inputs.cache import store
from finetune.inputs.cache.store import Cache
from finetune.inputs.cache.table import Chunk, compact_dtype
from finetune.inputs.cache.workers import map_in_order

COLUMNS = {"ids": "<u2"}
ROWS = [[1, 2, 3], [], [65535], [4, 5]]

processes = multiprocessing.get_context("fork")


def writing(rows, columns=COLUMNS):
    def build(writer):
        for row in rows:
            writer.append(Chunk.of([{"ids": row}], columns))
        return {"answer": 42}

    return build


def cells(table):
    return [row["ids"].tolist() for row in table]


def never(writer):
    raise AssertionError("the table was built again")


@pytest.fixture
def cache(tmp_path):
    return Cache(str(tmp_path))


def test_rows_and_notes_read_back_without_a_second_build(cache):
    cache.table({}, COLUMNS, writing(ROWS))
    table = cache.table({}, COLUMNS, never)
    assert cells(table) == ROWS
    assert list(table.lengths("ids")) == np.asarray(table.lengths("ids")).tolist() == [3, 0, 1, 2]
    assert table.notes["answer"] == 42


def test_a_selection_is_like_a_table_of_those_rows_however_they_are_stored(cache):
    table = cache.table({}, COLUMNS, writing([[9], [4, 5], [], [1, 2, 3], [8]]))
    selection = pickle.loads(pickle.dumps(table.select("some", lambda: [[0, 1], [0, 1, 1]]).first(2)))
    wide = {"ids": "<u4"}
    assert cells(selection) == [[4, 5], [1, 2, 3]]
    assert selection.values("ids").tolist() == [4, 5, 1, 2, 3]
    assert (list(selection.lengths("ids")), selection.total_length("ids")) == ([2, 3], 5)
    assert selection.fingerprint == cache.table({"a": 1}, wide, writing([[4, 5], [1, 2, 3]], wide)).fingerprint
    assert selection.fingerprint != cache.table({"a": 2}, COLUMNS, writing([[4], [5, 1, 2, 3]])).fingerprint


def test_ids_take_the_fewest_bytes_that_hold_the_vocabulary():
    assert [np.dtype(compact_dtype(size)).itemsize for size in (256, 257, 65536, 65537)] == [1, 2, 2, 4]


def test_a_file_is_hashed_once_until_it_changes_even_with_its_time_put_back(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_CLOCK_TICK_SECONDS", -1)
    path = tmp_path / "data"
    path.write_text("old")
    status, first = path.stat(), cache.content_digest(path)
    with monkeypatch.context() as patch:
        patch.setattr(store, "file_checksum", never)
        assert cache.content_digest(path) == first
    time.sleep(0.02)
    path.write_text("new")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert cache.content_digest(path) != first


def test_of_several_ranks_one_builds_and_a_silent_builder_still_records_its_messages(
    cache, tmp_path, caplog, monkeypatch
):
    def slowly(writer):
        (tmp_path / f"builder-{os.getpid()}").touch()
        logging.getLogger("finetune.inputs.test").info("a guess")
        time.sleep(0.3)
        return writing(ROWS)(writer)

    def rank():
        logging.getLogger("finetune").setLevel(logging.ERROR)
        assert cells(cache.table({}, COLUMNS, slowly)) == ROWS

    ranks = [processes.Process(target=rank) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0, 0]
    assert len(list(tmp_path.glob("builder-*"))) == 1

    monkeypatch.setattr(logging.getLogger("finetune"), "propagate", True)
    caplog.set_level(logging.INFO, "finetune")
    cache.table({}, COLUMNS, never)
    assert caplog.messages == ["a guess"]


@pytest.mark.timeout(30)
def test_a_builder_killed_among_its_workers_leaves_no_table_and_no_lock(cache):
    def until_killed(writer):
        for number in map_in_order(abs, range(100), workers=2):
            writer.append(Chunk.of([{"ids": [number]}], COLUMNS))
            if number == 20:
                os.kill(os.getpid(), signal.SIGKILL)

    builder = processes.Process(target=cache.table, args=({}, COLUMNS, until_killed))
    builder.start()
    builder.join()
    assert builder.exitcode == -signal.SIGKILL
    assert cells(cache.table({}, COLUMNS, writing(ROWS))) == ROWS
    assert not list(cache.folder.glob("*.partial"))


def test_a_damaged_table_is_built_again(cache):
    os.truncate(cache.table({}, COLUMNS, writing(ROWS)).folder / "ids.values", 2)
    assert cells(cache.table({}, COLUMNS, writing(ROWS))) == ROWS


def test_a_cache_that_cannot_be_written_names_the_flag(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"cannot write the data cache.*--cache_dir"):
        Cache(str(tmp_path / "file")).table({}, COLUMNS, writing(ROWS))


def test_the_default_place_follows_hugging_faces_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "sets"))
    assert Cache(None).folder.parent == tmp_path / "sets"
    monkeypatch.delenv("HF_DATASETS_CACHE")
    assert Cache(None).folder.parent == tmp_path / "home" / "datasets"


def test_workers_keep_the_order_and_read_only_a_little_ahead():
    source = iter(range(1000))
    results = map_in_order(lambda number: (number, os.getpid()), source, workers=2)
    numbers, pids = zip(*(next(results) for _ in range(30)), strict=True)
    results.close()
    assert numbers == tuple(range(30))
    assert set(pids) - {os.getpid()}
    assert next(source) < 40
