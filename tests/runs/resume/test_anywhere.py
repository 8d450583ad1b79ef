"""A checkpoint of any layout resumes on any other, and one of another run is refused."""

import logging
import shutil

import pytest

import engines
from tests.support import tiny
from tests.support.ranks import Ranks, on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.runs import AUTO, assert_identical, contents, history, train, train_here, weights

PLACES = ["ddp-1", "ddp-2", "zero1-2", "zero2-1", "zero2_offload-2", "zero3-2", "zero3_offload-3"]
# Any two places meet once. Each saves for three others, and resumes from the other three.
MOVES = [(place, PLACES[(number + step) % 7]) for number, place in enumerate(PLACES) for step in (1, 2, 4)]
# Shards this small split the optimizer state of most tensors into several slices.
SMALL_SHARDS = {"max_shard_megabytes": 0.02}


def train_at(place, folder, settings):
    layout, ranks = place.split("-")
    return on_ranks(int(ranks), train, layout, folder, settings)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A whole run at each place."""
    folder = tmp_path_factory.mktemp("unbroken")
    for place in PLACES:
        train_at(place, folder / place, SMALL_SHARDS)
    return folder


@pytest.mark.parametrize(("saved", "resumed"), MOVES)
def test_a_checkpoint_follows_the_unbroken_curve_on_another_layout(saved, resumed, unbroken, tmp_path):
    train_at(resumed, tmp_path, {"resume_from_checkpoint": unbroken / saved / "checkpoint-4", "save_steps": 0})
    assert_same_curve(history(tmp_path), history(unbroken / saved))
    assert_same_weights(weights(tmp_path), weights(unbroken / saved))


def told(layout, folder, settings):
    logging.basicConfig()
    return train(layout, folder, settings)


def test_per_device_flags_keep_their_global_batch_on_another_number_of_ranks(unbroken, tmp_path):
    flags = {"global_batch_size": None, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    train_at("zero2-2", tmp_path / "two", flags)
    resume = {"resume_from_checkpoint": tmp_path / "two/checkpoint-4"}
    with Ranks(1, told, "zero3", tmp_path / "one", flags | resume) as ranks:
        ranks.outcomes()
        assert "would give a global batch size of 2. The run keeps the checkpoint's 4" in ranks.output()
    assert_same_curve(history(tmp_path / "one"), history(unbroken / "ddp-1"))


def test_8_bit_adamw_is_refused_on_another_layout(tmp_path):
    train_at("zero2-2", tmp_path / "run", {"optim": "adamw_8bit"})
    with pytest.raises(engines.UsageError, match="only on the layout that saved it, ZeRO-2 on 2 ranks, and not on one"):
        train_here(tmp_path / "next", optim="adamw_8bit", resume_from_checkpoint=tmp_path / "run/checkpoint-4")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rows": tiny.rows(10, seed=1)}, "the training data changed"),
        ({"rows": tiny.rows(11)}, "the number of training examples was 10 and is now 11"),
        ({"model": "qwen"}, "the model's class was LlamaForCausalLM and is now Qwen3ForCausalLM"),
        ({"model": tiny.causal_lm("llama_tied", rms_norm_eps=0.1)}, "rms_norm_eps was 1e-06 and is now 0.1"),
        ({"global_batch_size": 2}, "global_batch_size was 4 and is now 2"),
        ({"lr_scheduler_type": "linear"}, "lr_scheduler_type was cosine and is now linear"),
        ({"max_steps": 12}, "max_steps was 8 and is now 12"),
        ({"seed": 1}, "seed was 42 and is now 1"),
    ],
)
@pytest.mark.parametrize("wanted", ["auto", "checkpoint-4"])
def test_a_changed_run_is_refused_by_name_and_nothing_is_touched(change, named, wanted, unbroken):
    folder = unbroken / "ddp-1"
    before = contents(folder)
    with pytest.raises(engines.UsageError, match=f"{named}.*--resume_with_changes"):
        train_here(folder, resume_from_checkpoint=wanted if wanted == "auto" else folder / wanted, **change)
    assert contents(folder) == before


class Unhashed(list):
    """A dataset that cannot be fingerprinted whole."""


def test_changed_data_is_noticed_in_a_dataset_with_no_fingerprint(tmp_path):
    train_here(tmp_path, rows=Unhashed(tiny.rows(10)))
    with pytest.raises(engines.UsageError, match="the training data changed"):
        train_here(tmp_path, rows=Unhashed(tiny.rows(10, seed=1)), resume_from_checkpoint=tmp_path / "checkpoint-4")


def test_another_base_model_of_the_same_shape_is_refused(tmp_path):
    base = tiny.save_causal_lm(tmp_path / "base")
    train_here(tmp_path / "run", model=engines.Pretrained(base))
    moved = shutil.move(base, tmp_path / "moved")
    train_here(tmp_path / "run", model=engines.Pretrained(moved), **AUTO)
    with pytest.raises(engines.UsageError, match="the base model's weights changed"):
        train_here(tmp_path / "run", model=engines.Pretrained(tiny.save_causal_lm(base, seed=1)), **AUTO)


def test_a_finished_run_trains_for_longer_when_that_is_deliberate(tmp_path):
    train_here(tmp_path / "extended", lr_scheduler_type="constant")
    train_here(tmp_path / "extended", lr_scheduler_type="constant", max_steps=12, resume_with_changes=True, **AUTO)
    train_here(tmp_path / "unbroken", lr_scheduler_type="constant", max_steps=12)
    assert_identical(tmp_path / "extended", tmp_path / "unbroken")


def test_a_deliberately_changed_batch_goes_on_from_the_same_example(tmp_path):
    settings = {"max_steps": -1, "num_train_epochs": 2}
    train_here(tmp_path, **settings)
    resume = {"resume_from_checkpoint": tmp_path / "checkpoint-2", "resume_with_changes": True}
    metrics = train_here(tmp_path, global_batch_size=5, **settings, **resume)
    assert [line["epoch"] for line in history(tmp_path)] == [0.4, 0.8, 1.0, 1.5, 2.0]
    assert metrics["train_tokens"] == 2 * sum(len(row["input_ids"]) for row in tiny.rows(10))


def test_resuming_with_a_new_optimizer_leaves_the_checkpoint_as_it_was(tmp_path):
    train_here(tmp_path)
    before = contents(tmp_path / "checkpoint-8")
    train_here(tmp_path, optim="sgd", max_steps=9, resume_with_changes=True, **AUTO)
    assert contents(tmp_path / "checkpoint-8") == before


def test_a_jsons_adamw_block_that_says_nothing_new_does_not_tie_a_run_to_that_json(unbroken, tmp_path):
    block = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
    settings = {"deepspeed": {"zero_optimization": {"stage": 2}, "optimizer": block}}
    train_at("zero2-1", tmp_path, settings | {"resume_from_checkpoint": unbroken / "ddp-1/checkpoint-4"})
    assert_same_curve(history(tmp_path), history(unbroken / "ddp-1"))


class RemovesTheBase(engines.Callback):
    def on_save(self, checkpoint):
        shutil.rmtree(checkpoint.parent.with_name("base"), ignore_errors=True)


def test_a_run_outlives_its_base_models_files(unbroken, tmp_path):
    base = engines.Pretrained(tiny.save_causal_lm(tmp_path / "base", "llama_tied"))
    train_here(tmp_path / "run", model=base, extras={"callbacks": [RemovesTheBase()]})
    assert_same_weights(weights(tmp_path / "run"), weights(unbroken / "ddp-1"))
