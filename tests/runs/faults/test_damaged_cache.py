"""A data cache that is damaged during a run."""

import os

import pytest
import torch

from engines.errors import DamagedData
from finetune.inputs.clm.examples import ClmDataset
from tests.support import runs, tiny
from tests.support.cached_tables import flip, table_of
from tests.support.ranks import on_ranks


def train_through_damage(folder, workers):
    """The sixth example, which one rank reads for the second step, goes bad after the table was opened."""
    # Each example's spans fill one page of 4,096 bytes with its checksum.
    rows = [{"ids": row["input_ids"], "trained": [1, len(row["input_ids"])] * 2044} for row in tiny.rows(10)]
    settings = {"shuffle": False, "max_steps": 3, "save_steps": 0, "dataloader_num_workers": workers} | runs.AUTO
    table = table_of(folder / "cache", rows)
    runs.train("ddp", folder / "whole", settings, rows=ClmDataset(table))
    if os.environ.get("RANK", "0") == "0":
        flip(table.folder / "trained.values", 5 * 4096)
    with pytest.raises(DamagedData, match="does not match its checksum") as raised:
        runs.train("ddp", folder / "run", settings, rows=ClmDataset(table))
    assert "Traceback" not in str(raised.value)
    assert runs.saved_steps(folder / "run") == [1]
    runs.train("ddp", folder / "run", settings, rows=ClmDataset(table_of(folder / "cache", rows)))


def test_a_run_that_meets_damage_saves_first_and_resumes_to_the_same_weights(tmp_path):
    on_ranks(2, train_through_damage, tmp_path, 1)
    torch.testing.assert_close(runs.weights(tmp_path / "run"), runs.weights(tmp_path / "whole"), rtol=0, atol=0)
