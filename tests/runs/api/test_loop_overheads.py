"""What a step costs besides its computing: messages between the ranks, and reading the next step."""

import json
import os
import random
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

import engines
from engines.distributed import world
from tests.support import tiny
from tests.support.model_parallel import PIPELINE, TENSOR
from tests.support.ranks import Ranks, on_ranks
from tests.support.runs import AUTO, assert_identical, history, saved_steps, status, train, train_here

# Tensor and pipeline parallelism also all-reduce the gradient's norm, and a pipeline the bytes that crossed its links.
# gloo counts transfers too: a stage has one each way for each of a step's four micro-batches.
COLLECTIVES = {
    "ddp": ("ddp", {}, 2),
    "zero2": ("zero2", {}, 2),
    "zero3": ("zero3", {}, 2),
    "tensor": ("ddp", TENSOR, 3),
    "pipeline": ("ddp", PIPELINE, 4 + 2 * 4),
}


class HostCollectives(engines.Callback):
    """Reads gloo's own count of the collectives on the ranks' host group."""

    def __init__(self):
        self.group, self.counts = world.launched(60).group, []

    def on_step(self, record, model):
        self.counts.append(self.group._get_sequence_number_for_group())


def count_collectives(folder):
    counts, rows = {}, tiny.rows(8)
    for name, (layout, settings, _) in COLLECTIVES.items():
        counter = HostCollectives()
        train(layout, folder / name, settings | {"max_steps": 4, "save_steps": 0}, {"callbacks": [counter]}, rows=rows)
        counts[name] = [after - before for before, after in pairwise(counter.counts)]
    return counts


def test_a_step_with_no_save_or_evaluation_has_two_host_collectives(tmp_path):
    counts = on_ranks(2, count_collectives, tmp_path)[0]
    assert counts == {name: [count] * 3 for name, (_, _, count) in COLLECTIVES.items()}


class Watched(list):
    """Rows that note when they are read, and of which one may be unreadable."""

    def __init__(self, rows, events=None, unreadable=None):
        super().__init__(rows)
        self.events, self.unreadable = [] if events is None else events, unreadable
        self.lengths, self.fingerprint = [len(row["input_ids"]) for row in rows], "watched"

    def __getitem__(self, index):
        if index == self.unreadable:
            raise OSError(f"row {index} is on a disk that has gone")
        self.events.append(f"read {index}")
        return super().__getitem__(index)


def test_the_next_step_is_read_between_the_backward_pass_and_the_update(tmp_path):
    events, model = [], tiny.causal_lm()
    model.model.norm.weight.register_hook(lambda _: events.append("backward"))

    def optimizer(parameters):
        made = torch.optim.SGD(parameters, lr=0.1)
        made.register_step_pre_hook(lambda *_: events.append("update"))
        return made

    settings = engines.Settings(output_dir=tmp_path, bf16=False, global_batch_size=1, max_steps=2, shuffle=False)
    engines.train_clm(model, Watched(tiny.rows(3), events), settings, optimizer=optimizer)
    assert events == ["read 0", "backward", "read 1", "update", "backward", "update"]


class Draws(engines.Callback):
    def __init__(self):
        self.drawn = []

    def on_step(self, record, model):
        self.drawn.append((torch.rand(()).item(), random.random()))


def test_reading_ahead_leaves_the_generators_as_a_worker_does(tmp_path):
    here, in_a_worker = Draws(), Draws()
    for workers, draws in enumerate((here, in_a_worker)):
        settings = {"max_steps": 3, "save_steps": 0, "dataloader_num_workers": workers}
        train_here(tmp_path / str(workers), model="gpt2_dropout", extras={"callbacks": [draws]}, **settings)
    assert here.drawn == in_a_worker.drawn
    assert_identical(tmp_path / "0", tmp_path / "1")


def with_an_unreadable_row(folder):
    settings, rows = {"shuffle": False, "max_steps": 4}, tiny.rows(16)
    train("zero2", folder / "unbroken", settings, rows=Watched(rows))
    # Row 9 is in step 3, and only one rank reads it.
    with pytest.raises((OSError, engines.TrainingFailed), match="row 9 is on a disk that has gone") as caught:
        train("zero2", folder / "broken", settings, rows=Watched(rows, unreadable=9))
    dist.barrier()
    left = (
        [line["step"] for line in history(folder / "broken")],
        saved_steps(folder / "broken"),
        status(folder / "broken"),
    )
    train("zero2", folder / "broken", settings | AUTO, rows=Watched(rows))
    return type(caught.value).__name__, left


def test_a_step_is_recorded_and_saved_although_one_rank_cannot_read_the_next(tmp_path):
    errors, left = zip(*on_ranks(2, with_an_unreadable_row, tmp_path), strict=True)
    assert sorted(errors) == ["OSError", "TrainingFailed"]
    assert left[0] == ([1, 2], [2], "failed")
    assert_identical(tmp_path / "broken", tmp_path / "unbroken")


def test_a_run_that_finishes_early_never_meets_the_error_of_the_step_after(tmp_path):
    class Finish(engines.Callback):
        def on_step(self, record, model):
            return record["step"] == 2

    rows = Watched(tiny.rows(16), unreadable=9)
    assert train_here(tmp_path, rows=rows, extras={"callbacks": [Finish()]}, shuffle=False)["step"] == 2
    assert saved_steps(tmp_path) == [2]


class BreaksTheEventLog(engines.Callback):
    """It also holds a collective, which every rank must reach."""

    def __init__(self, folder):
        self.folder = folder

    def on_step(self, record, model):
        dist.barrier()
        if record["step"] == 1 and os.environ["RANK"] == "0":
            (self.folder / "events.jsonl").unlink()
            (self.folder / "events.jsonl").symlink_to(self.folder / "gone/events.jsonl")


def test_a_failed_write_of_a_steps_record_ends_all_ranks_with_the_cause(tmp_path):
    with Ranks(2, train, "ddp", tmp_path, None, {"callbacks": [BreaksTheEventLog(tmp_path)]}) as ranks:
        errors = ranks.outcomes(timeout=100)
    assert all(isinstance(error, engines.TrainingFailed) and "could not write" in str(error) for error in errors)
    assert saved_steps(tmp_path) == []


def with_a_large_second_rank(folder):
    if os.environ["RANK"] == "1":
        torch.ones(300_000_000, dtype=torch.uint8)
    return train("ddp", folder, {"max_steps": 1, "save_steps": 0})["peak_memory_bytes"]


def test_a_steps_peak_memory_is_the_largest_ranks(tmp_path):
    of_the_run, _ = on_ranks(2, with_a_large_second_rank, tmp_path)
    assert json.loads((tmp_path / "events.jsonl").read_text())["peak_memory_bytes"] == of_the_run
