"""The order of a stream, and reading on from any cursor in it."""

import json
from contextlib import closing
from dataclasses import asdict
from datetime import date, datetime

import numpy as np
import pytest
import torch

from engines.data.serialising import deserialise, serialise
from engines.data.stream_reader import Cursor, StreamReader
from engines.errors import DamagedData, UsageError
from tests.support.list_shards import stream_of, take_opened, write_shards

SIZES = (9, 1, 0, 14, 5, 8, 3)
SHARDS = [[100 * shard + row for row in range(size)] for shard, size in enumerate(SIZES)]


def read(folder, count, cursor=None, shuffle=True, seed=0):
    """Gives the examples, and the cursor after each as a checkpoint would give it back."""
    stream, examples, cursors = stream_of(folder), [], []
    cursor = cursor or Cursor.first(stream, shuffle)
    with closing(StreamReader("data", stream, cursor, seed=seed, shuffle=shuffle, length=int, verify=True)) as reader:
        for _ in range(count):
            example = reader.take()
            examples.append(example and deserialise(example[1]))
            cursors.append(Cursor.from_record(json.loads(json.dumps(asdict(reader.cursor)))))
    return examples, cursors


def test_each_epoch_holds_each_example_once_in_an_order_of_its_own(tmp_path):
    write_shards(tmp_path, SHARDS)
    in_order, size = [row for shard in SHARDS for row in shard], sum(SIZES)
    examples, _ = read(tmp_path, 2 * size)
    assert sorted(examples[:size]) == sorted(examples[size:]) == in_order
    assert in_order != examples[:size] != examples[size:]
    assert read(tmp_path, size, seed=1)[0] != examples[:size]
    assert read(tmp_path, 2 * size, shuffle=False)[0] == 2 * in_order


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_cursor_goes_on_exactly_and_opens_no_finished_shard(shuffle, tmp_path):
    write_shards(tmp_path, SHARDS)
    examples, cursors = read(tmp_path, sum(SIZES), shuffle=shuffle)
    # Near the epoch's end, the workers already read the next epoch's shards.
    for done in range(3, 24, 4):
        take_opened(tmp_path)
        assert read(tmp_path, 1, cursors[done - 1], shuffle)[0] == [examples[done]]
        finished = {number for number, rows in enumerate(SHARDS) if rows and set(rows) <= set(examples[:done])}
        assert not finished & take_opened(tmp_path)
    assert finished
    assert read(tmp_path, len(examples) - done, cursors[done - 1], shuffle)[0] == examples[done:]


def test_a_bad_row_leaves_its_place_empty_and_moves_nothing(tmp_path):
    good, _ = read(write_shards(tmp_path / "good", SHARDS), 60)
    damaged = [[None if row in (4, 305) else row for row in shard] for shard in SHARDS]
    assert read(write_shards(tmp_path / "bad", damaged), 60)[0] == [None if row in (4, 305) else row for row in good]


def test_a_stream_with_no_example_is_an_error_and_not_an_endless_search(tmp_path):
    with pytest.raises(DamagedData, match="data has no example"):
        read(write_shards(tmp_path, [[], []]), 1)


def test_an_example_keeps_its_values_and_types_on_the_way_to_the_ranks():
    example = {"ids": np.arange(6, dtype="u2").reshape(2, 3).T, "x": torch.ones(2, 1).bfloat16(), "y": torch.tensor(3)}
    example |= {"none": torch.empty(0, 2), "label": np.float32(0.5), "list": [1, 2]}
    torch.testing.assert_close(deserialise(serialise(example)), example, check_dtype=False, rtol=0, atol=0)
    assert [deserialise(serialise(example[key])).dtype for key in ("ids", "x")] == [np.uint16, torch.bfloat16]
    dates = [datetime(2019, 4, 25, 12, 57, 54), date(2019, 4, 25)]
    assert deserialise(serialise(dates)) == dates
    with pytest.raises(UsageError, match="holds a set"):
        serialise({"tags": {1}})
