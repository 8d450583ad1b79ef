"""Micro-batches that are sized by a GPU's memory, in whole runs on a CPU with stand-in readings."""

import json
import logging
import os
import re
from dataclasses import dataclass

import pytest
import torch

import engines
from engines.trainer import microbatch_size
from engines.trainer.microbatch_size import MemoryReading
from tests.support import tiny
from tests.support.list_shards import stream_of, write_shards
from tests.support.model_parallel import PIPELINE
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve
from tests.support.runs import AUTO, Signal, assert_identical, history, train

GB = 10**9
# A CPU's limit starts at 1,024 tokens, and a step here is four times that.
ROWS = [{"input_ids": torch.randint(256, (64,), generator=torch.Generator().manual_seed(n))} for n in range(128)]
RUN = {"global_batch_size": 64, "max_steps": 4, "max_tokens_per_microbatch": None, "save_steps": 0}


@dataclass
class StandIn:
    """A step of 1,024 tokens needs 10 GB beside the resting 20: 60 GB have room for 2,048 tokens, and 80 for 4,096."""

    gigabytes: int
    name: str = "a stand-in"

    def describe(self):
        return self.name

    def read_memory(self, peak):
        return MemoryReading(20 * GB, 30 * GB, self.gigabytes * GB)


class Sizes(engines.Callback):
    """The most tokens that the model was given at once, in each step after a process's first, and in evaluation."""

    def __init__(self):
        self.steps, self.evaluation, self._seen = {}, None, None

    def on_step(self, record, model):
        if self._seen is None:
            model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: self._seen.append(ids[0].numel()))
        else:
            self.steps[record["step"]] = max(self._seen)
        self._seen = []

    def on_evaluate(self, record, model):
        self.evaluation = max(self._seen)


def run(folder, gpu, settings=None, *, layout="ddp", model="llama", rows=ROWS, callbacks=(), **extras):
    sizes = Sizes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(microbatch_size.Gpu, "of", lambda device: gpu)
        train(layout, folder, RUN | (settings or {}), {"callbacks": [sizes, *callbacks], **extras}, model, rows)
    return sizes


def stored_size(checkpoint):
    stored = json.loads((checkpoint / "checkpoint.json").read_text())["micro_batch"]
    return stored and stored["tokens"]


def test_micro_batches_grow_after_the_second_update_and_the_curve_stays(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    sizes = run(tmp_path / "grown", StandIn(60), {"dataloader_num_workers": 1}, eval_data=ROWS[:64])
    assert (sizes.steps, sizes.evaluation) == ({2: 1024, 3: 2048, 4: 2048}, 1024)
    assert caplog.text.count("Micro-batches hold up to 2,048 tokens, by the GPU's memory") == 1
    assert "Each GPU gets only" not in caplog.text
    assert run(tmp_path / "fixed", None).steps == {2: 1024, 3: 1024, 4: 1024}
    assert_same_curve(history(tmp_path / "grown")[:4], history(tmp_path / "fixed"))


@pytest.mark.parametrize(
    "settings", [{"max_tokens_per_microbatch": 1024}, {"per_device_train_batch_size": 16}, {"packing": False}], ids=str
)
def test_a_size_that_was_given_stays_and_so_does_that_of_padded_batches(settings, tmp_path):
    assert run(tmp_path, StandIn(80), settings | {"max_steps": 3}).steps == {2: 1024, 3: 1024}


def test_micro_batches_do_not_grow_where_attention_has_a_soft_cap(tmp_path):
    assert run(tmp_path, StandIn(80), {"max_steps": 3}, model="gemma").steps == {2: 1024, 3: 1024}


def test_a_skipped_step_makes_no_optimizer_state_and_so_does_not_count(tmp_path):
    model, spoiled = tiny.causal_lm(), iter([torch.nan])
    model.model.embed_tokens.weight.register_hook(lambda gradient: gradient * next(spoiled, 1))
    assert run(tmp_path, StandIn(80), model=model).steps == {2: 1024, 3: 1024, 4: 4096}


def test_memory_is_set_against_the_measured_steps_own_micro_batches(tmp_path):
    """Step 1's are twice as large, but ran beside no optimizer state. Counting them would allow 4,096 tokens."""
    rows = [*ROWS[:64], *({"input_ids": row["input_ids"][:8]} for row in ROWS[:64]), *ROWS[64:]]
    assert run(tmp_path, StandIn(80), {"shuffle": False, "max_steps": 3}, rows=rows).steps == {2: 512, 3: 2048}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run(folder, StandIn(60), {"save_steps": 1}, model="gpt2_dropout")
    return folder


@pytest.mark.parametrize(("step", "gigabytes_now"), [(1, 60), (2, 80)])
def test_a_resume_splits_the_steps_as_the_unbroken_run_did(step, gigabytes_now, unbroken, tmp_path):
    """Step 1's checkpoint has no size yet. Step 2's has, and it holds although more memory is free by now."""
    with pytest.raises(engines.TrainingStopped):
        run(tmp_path, StandIn(60), model="gpt2_dropout", callbacks=[Signal(step)])
    assert stored_size(tmp_path / f"checkpoint-{step}") == {1: None, 2: 2048}[step]
    run(tmp_path, StandIn(gigabytes_now), AUTO, model="gpt2_dropout")
    assert_identical(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("gpu", "settings", "tokens"),
    [
        (StandIn(40, "a smaller one"), {}, 1024),
        (StandIn(80), {"gradient_checkpointing": True}, 4096),
        (StandIn(80), {"max_tokens_per_microbatch": 512}, 512),
        (None, {}, 1024),
    ],
    ids=["another GPU", "other flags", "a given size", "no GPU"],
)
def test_the_checkpoints_size_holds_only_where_it_was_found(gpu, settings, tokens, unbroken, tmp_path):
    settings = settings | {"resume_from_checkpoint": unbroken / "checkpoint-2"}
    assert run(tmp_path, gpu, settings, model="gpt2_dropout").steps == {4: tokens}


def on_unequal_gpus(folder):
    rank = int(os.environ["RANK"])
    gpu, settings = StandIn((80, 60)[rank], f"kind {rank}"), {"global_batch_size": 128, "max_steps": 3}
    tokens = run(folder / "zero", gpu, settings, layout="zero2").steps[3]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(microbatch_size.Gpu, "of", lambda device: gpu)
        train("ddp", folder / "pipeline", RUN | PIPELINE | {"max_steps": 2, "save_steps": 2}, rows=ROWS)
    return tokens


def test_all_ranks_take_the_least_size_and_a_pipeline_keeps_its_own(tmp_path):
    assert on_ranks(2, on_unequal_gpus, tmp_path) == [2048, 2048]
    assert stored_size(tmp_path / "pipeline/checkpoint-2") is None


def test_the_advice_after_running_out_of_memory_is_a_size_below_the_one_in_use(tmp_path):
    def refuse_large(_, ids):
        if ids[0].numel() > 1024:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model = tiny.causal_lm()
    model.get_input_embeddings().register_forward_pre_hook(refuse_large)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        run(tmp_path, StandIn(80), {"save_steps": 2}, model=model)
    advised = int(re.search(r"--max_tokens_per_microbatch (\d+)", raised.value.__notes__[0])[1])
    assert run(tmp_path, StandIn(80), AUTO | {"max_tokens_per_microbatch": advised}).steps[4] == advised <= 1024


def test_a_gpu_with_few_tokens_a_step_is_warned_of_once_and_a_cpu_is_named(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    run(tmp_path / "cpu", None, {"global_batch_size": 8, "max_steps": 1})
    assert "Training on the CPU with one device" in caplog.text
    assert "Each GPU" not in caplog.text
    run(tmp_path / "gpu", StandIn(80), {"global_batch_size": 8})
    assert caplog.text.count("Each GPU gets only about 512 tokens a step") == 1
    assert "--global_batch_size of 32 or more" in caplog.text


def test_a_streams_error_in_the_step_that_is_read_anew_still_saves_the_run(tmp_path):
    """The first two windows make two steps, of which the first has only skipped rows. The third has the error."""
    rows = [None] * 3 + [{"input_ids": [1] * 200}] * 5 + ["bad"]
    stream = stream_of(write_shards(tmp_path / "shards", [rows, rows[3:4]]), window=32)
    with pytest.raises(engines.UsageError, match="row 8: bad"):
        run(tmp_path / "run", StandIn(80), {"global_batch_size": 3, "shuffle": False}, rows=stream)
    assert stored_size(tmp_path / "run/checkpoint-2") == 2048
