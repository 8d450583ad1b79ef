"""Mixtures and streams give the same run on any ranks, and across a resume."""

import json
import os
import signal
import time

import datasets
import pytest
import torch

import engines
from engines.data.mixture import Mixture
from engines.system.workers import Worker
from tests.support import reference, tiny
from tests.support.list_shards import stream_of, write_shards
from tests.support.ranks import on_ranks
from tests.support.runs import AUTO, Signal, assert_identical, history, saved_steps, train, train_here, weights

ROWS = tiny.rows(40)


def iterable(rows=ROWS, shards=5):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=shards)


def mixtures(folder):
    streams = {"lists": stream_of(folder / "shards"), "iterable": iterable(ROWS[:6], 2)}
    return {"datasets": Mixture({"large": ROWS[:9], "small": ROWS[9:11]}, [1, 3]), "streams": Mixture(streams, [3, 1])}


def run_both(layout, folder, name, stop=None):
    results = {}
    for kind, mixture in mixtures(folder).items():
        try:
            results[kind] = train(layout, folder / name / kind, AUTO, {"callbacks": [Signal(stop)]}, rows=mixture)
        except engines.TrainingStopped:
            assert stop
    return results


def test_a_mixture_resumes_on_other_ranks(tmp_path):
    write_shards(tmp_path / "shards", [ROWS[:7], [None, *ROWS[7:9]], ROWS[9:20]])
    unbroken = run_both("ddp", tmp_path, "unbroken")
    on_ranks(2, run_both, "zero2", tmp_path, "resumed", 3)
    resumed = on_ranks(3, run_both, "ddp", tmp_path, "resumed")
    for kind, metrics in unbroken.items():
        reference.assert_same_curve(history(tmp_path / "resumed" / kind), history(tmp_path / "unbroken" / kind))
        reference.assert_same_weights(weights(tmp_path / "resumed" / kind), weights(tmp_path / "unbroken" / kind))
        assert all(rank[kind]["train_sources"] == metrics["train_sources"] for rank in resumed)
        assert sum(source["tokens"] for source in metrics["train_sources"].values()) == metrics["train_tokens"]
    # Two epochs of eleven examples, and two steps of four.
    small = unbroken["datasets"]["train_sources"]["small"]
    assert (small["share"], small["size"], small["examples"], small["epochs"]) == (0.75, 2, 22, 11)
    assert (
        '<th scope="row">small</th><td>75.0%</td><td>22</td>' in (tmp_path / "resumed/datasets/report.html").read_text()
    )


def test_an_iterable_dataset_trains_as_plain_pytorch_does(tmp_path):
    model = tiny.causal_lm("llama_tied")
    expected = reference.plain_training(model, ROWS[:12], batch_size=4, epochs=2, make_optimizer=reference.sgd(1e-2))
    settings = {
        "shuffle": False,
        "max_steps": 6,
        "warmup_steps": 0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
    }
    extras = {"optimizer": lambda parameters: torch.optim.SGD(parameters, lr=1e-2)}
    metrics = train_here(tmp_path, rows=iterable(ROWS[:12], 3), extras=extras, **settings)
    reference.assert_same_curve(history(tmp_path), expected)
    assert metrics["train_sources"]["train_data"]["epochs"] == 2


def test_a_bad_row_saves_the_run_which_goes_on_as_if_it_had_been_skipped(tmp_path):
    def run(name, bad, **settings):
        rows = stream_of(write_shards(tmp_path / "shards", [[*ROWS[:22], bad, *ROWS[22:]]]), window=16)
        return train_here(tmp_path / name, rows=rows, shuffle=False, save_steps=0, **settings)

    run("skipped", None)
    # The text takes as many bytes as null, so the shard's version is the same.
    with pytest.raises(engines.UsageError, match=r"00\.json, row 22: no"):
        run("stopped", "no")
    assert saved_steps(tmp_path / "stopped") == [3]
    run("stopped", None, **AUTO)
    assert_identical(tmp_path / "stopped", tmp_path / "skipped")


@pytest.mark.parametrize(("rows", "saved"), [(0, []), (7, [1])])
def test_a_signal_stops_a_run_whose_stream_is_stalled(rows, saved, tmp_path, monkeypatch):
    stream, waits = stream_of(write_shards(tmp_path / "shards", [ROWS]), window=16), Worker.answers_within
    trainer = os.getpid()

    def stalling(start, verify):
        # Windows of one, two and four examples, and the one that a reader looks ahead.
        yield from ((row, number) for number, row in enumerate(ROWS[: rows + 1]))
        if os.getpid() != trainer:
            (tmp_path / "stalled").touch()
            time.sleep(600)

    def signalling(worker, seconds):
        has_answered = waits(worker, 0.05)
        if not has_answered and (tmp_path / "stalled").exists():
            os.kill(trainer, signal.SIGTERM)
        return has_answered

    stream.shards[0].read = stalling
    monkeypatch.setattr(Worker, "answers_within", signalling)
    with pytest.raises(engines.TrainingStopped):
        train_here(tmp_path / "run", rows=stream, shuffle=False, save_steps=0)
    assert saved_steps(tmp_path / "run") == saved


def test_a_shard_that_changed_is_named(tmp_path):
    shards = [ROWS[:20], ROWS[20:]]
    for name, rows in (
        ("files", stream_of(write_shards(tmp_path / "shards", shards))),
        ("iterable", iterable(ROWS, 2)),
    ):
        with pytest.raises(engines.TrainingStopped):
            train_here(tmp_path / name, rows=rows, extras={"callbacks": [Signal(3)]})
    changed = stream_of(write_shards(tmp_path / "shards", [ROWS[:20], ROWS[21:]]))
    with pytest.raises(engines.UsageError, match=r"the shard 01\.json changed"):
        train_here(tmp_path / "files", rows=changed, **AUTO)
    with pytest.raises(engines.UsageError, match=r"the shard train_data\[1\] has changed"):
        train_here(tmp_path / "iterable", rows=iterable([*ROWS[:20], *ROWS[:19:-1]], 2), **AUTO)
    with pytest.raises(engines.UsageError, match=r"the shard 02\.json appeared"):
        train_here(tmp_path / "files", rows=stream_of(write_shards(tmp_path / "more", [*shards, ROWS])), **AUTO)
    assert train_here(tmp_path / "files", rows=changed, resume_with_changes="data", **AUTO)["step"] == 8


def test_streams_go_on_where_they_were_when_their_weights_change(tmp_path):
    def mixture(*weights):
        return Mixture({"a": iterable(ROWS[:20], 1), "b": iterable(ROWS[20:], 1)}, weights)

    with pytest.raises(engines.TrainingStopped):
        train_here(tmp_path, rows=mixture(3, 1), shuffle=False, extras={"callbacks": [Signal(4)]})
    with pytest.raises(engines.UsageError, match="--resume_with_changes train_weights"):
        train_here(tmp_path, rows=mixture(1, 3), shuffle=False, **AUTO)
    train_here(tmp_path, rows=mixture(1, 3), shuffle=False, resume_with_changes="train_weights", **AUTO)
    sources = json.loads((tmp_path / "all_results.json").read_text())["train_sources"]
    for name, rows in (("a", ROWS[:16]), ("b", ROWS[20:36])):
        assert sources[name]["tokens"] == sum(len(row["input_ids"]) for row in rows)


def test_the_rows_that_an_iterable_dataset_skips_are_never_trained_on(tmp_path):
    """Sharding it would skip a few rows of each shard, and not the first twelve, which `take` gives to validation."""
    metrics = train_here(tmp_path, rows=iterable().skip(12), max_steps=7)
    assert metrics["train_tokens"] == sum(len(row["input_ids"]) for row in ROWS[12:])


def test_what_cannot_be_streamed_is_refused_with_the_reason(tmp_path):
    from datasets.distributed import split_dataset_by_node

    for arguments, reason in (
        ({"rows": iter(ROWS)}, "an iterator can only go on"),
        ({"rows": iterable(), "max_steps": -1}, "needs --max_steps"),
        ({"rows": ROWS, "extras": {"eval_data": iterable()}}, "eval_data is a stream"),
        ({"rows": split_dataset_by_node(iterable(), 0, 2)}, "Give every rank the whole dataset"),
    ):
        with pytest.raises(engines.UsageError, match=reason):
            train_here(tmp_path, **arguments)


def with_compression(folder):
    mixture = Mixture({"large": ROWS[1:9], "small": ROWS[:1]}, [1, 3])
    for kind in ("none", "delta"):
        flags = {"activation_compression": kind, "forward_bits": 8, "compression_warmup_epochs": 0}
        train("ddp", folder / kind, {"pipeline_parallel_size": 2, "max_steps": 2, **flags}, None, "llama", mixture)


def test_delta_compression_takes_an_example_several_times_in_a_step(tmp_path):
    on_ranks(2, with_compression, tmp_path)
    compressed, exact = ([line["loss"] for line in history(tmp_path / kind)] for kind in ("delta", "none"))
    assert compressed == pytest.approx(exact, rel=1e-3)


def test_a_stream_counts_the_tokens_that_a_collator_makes(tmp_path):
    def tokenise(rows):
        ids = torch.tensor([list(row["text"].encode()) for row in rows])
        return {"input_ids": ids, "labels": ids}

    texts = iterable([{"text": "seven b"}] * 4, 1)
    metrics = train_here(tmp_path, rows=texts, extras={"data_collator": tokenise}, max_steps=1)
    assert metrics["train_sources"]["train_data"]["tokens"] == 4 * 7
