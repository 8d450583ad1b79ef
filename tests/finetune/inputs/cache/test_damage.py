"""A damaged cache never trains, and a dead worker never hangs."""

import os
import signal
import threading

import numpy as np
import pytest

from engines.errors import DamagedData, TrainingFailed
from finetune.inputs.cache import folder
from finetune.inputs.cache.workers import map_in_order
from tests.support.cached_tables import ROWS, flip, table_of


def contents(table):
    return [{name: cell.tolist() for name, cell in row.items()} for row in table], table.notes["answer"]


def test_the_fingerprint_is_the_one_that_released_checkpoints_hold(tmp_path):
    assert table_of(tmp_path).fingerprint == "6b96126024b86698e5f68d39f37da57e"


def test_a_flipped_bit_in_any_file_has_the_table_built_again(tmp_path):
    for path in sorted(table_of(tmp_path).folder.iterdir()):
        size = path.stat().st_size
        for position in range(size - 1, -1, -max(size // 8, 1)):
            flip(path, position, position % 8)
            assert contents(table_of(tmp_path)) == (ROWS, 42)


@pytest.mark.parametrize("name", ["ids.values", "ids.offsets", "digests", "*/rows"])
def test_a_large_table_is_checked_as_it_is_read_and_built_again_by_the_next_run(tmp_path, monkeypatch, name):
    monkeypatch.setattr(folder, "_MAX_BYTES_CHECKED_ON_OPENING", 0)
    rows = ROWS * 1100

    def selection():
        return table_of(tmp_path, rows).select("all but the first", lambda: [np.arange(len(rows)) > 0])

    (path,) = selection().folder.glob(name)
    flip(path, path.stat().st_size - 9)
    table = selection()
    assert table[0]["ids"].tolist() == [65535, 4]
    reads = [lambda: table[-1], lambda: table.values("ids"), lambda: table.lengths("ids")[-1]]
    for read in {"ids.values": reads[:2], "digests": [lambda: table.fingerprint]}.get(name, reads):
        with pytest.raises(DamagedData, match="does not match its checksum"):
            read()
    assert contents(selection()) == (rows[1:], 42)


def test_pages_that_swapped_places_or_were_cut_off_under_a_run_are_noticed(tmp_path):
    table = table_of(tmp_path, ROWS * 1100)
    path = table.folder / "ids.values"
    content = path.read_bytes()
    for damaged in (content[4096:8192] + content[:4096] + content[8192:], b""):
        path.write_bytes(damaged)
        with pytest.raises(DamagedData):
            table[0]


@pytest.mark.timeout(30)
@pytest.mark.parametrize("is_answering", [False, True])
def test_a_killed_worker_is_an_error_at_once(is_answering):
    def work(number):
        if number == 3:
            # An answer this large waits in the pipe for as long as the parent does not read it.
            threading.Timer(0.1 * is_answering, os.kill, (os.getpid(), signal.SIGKILL)).start()
            threading.Event().wait(0 if is_answering else 30)
        return bytes(4_000_000)

    def batches():
        yield from range(4)
        threading.Event().wait(0.5)
        yield from range(4, 8)

    with pytest.raises(TrainingFailed, match=r"killed by signal 9.*--preprocessing_num_workers"):
        list(map_in_order(work, batches(), workers=2))


def test_an_error_in_a_worker_is_raised_in_its_place_among_the_results():
    results = map_in_order(lambda number: 12 // (4 - number), range(9), workers=2)
    assert [next(results) for _ in range(4)] == [3, 4, 6, 12]
    with pytest.raises(ZeroDivisionError):
        next(results)
