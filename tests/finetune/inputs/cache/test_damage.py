"""A damaged cache never trains, and a dead worker never hangs."""

import os
import signal
import threading

import pytest

from engines.errors import DamagedData, TrainingFailed
from finetune.inputs.cache import table as table_module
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


def test_a_large_table_is_checked_as_it_is_read_and_built_again_by_the_next_run(tmp_path, monkeypatch):
    monkeypatch.setattr(table_module, "_MAX_BYTES_CHECKED_ON_OPENING", 0)
    flip(table_of(tmp_path).folder / "ids.values", 6)
    table = table_of(tmp_path)
    assert table[0]["ids"].tolist() == [1, 2, 3]
    for read in (lambda: table[1], lambda: table.values("ids")):
        with pytest.raises(DamagedData, match="does not match its checksum"):
            read()
    assert contents(table_of(tmp_path)) == (ROWS, 42)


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
