"""A preference run keeps its reference log-probabilities, so a resume anywhere has the same reference."""

import shutil
import signal

import numpy as np
import pytest

import engines
from engines.trainer import reference as reference_pass
from tests.support import tiny
from tests.support.preferences import examples_for, pairs, train_on
from tests.support.ranks import Ranks, on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.runs import AUTO, RUN, Signal, assert_identical, flip_a_bit, history, saved_steps, status, weights

FILE = "reference_logps.npz"


def train(layout, folder, settings=None, options=None, model="llama", count=10):
    options = {"eval_data": examples_for((options or {}).get("loss_type", ""), 3, seed=1), **(options or {})}
    examples = examples_for(options.get("loss_type", ""), count)
    train_on(layout, model, examples, options, **RUN | {"output_dir": folder} | (settings or {}))


def stop(folder, step, settings=None, options=None, **others):
    with pytest.raises(engines.TrainingStopped):
        train("ddp", folder, settings, {"callbacks": [Signal(step)], **(options or {})}, **others)


def computed(folder):
    with np.load(folder / FILE) as archive:
        return sorted(int(np.isfinite(archive[key][:, 0]).sum()) for key in archive if key != "origin")


@pytest.mark.parametrize("loss_type", ["sigmoid", "kto"])
def test_a_killed_run_resumes_on_another_layout_from_a_checkpoint_alone(loss_type, tmp_path):
    options = {"loss_type": loss_type}
    train("ddp", tmp_path / "whole", options=options)
    killed = options | {"callbacks": [Signal(3, signal.SIGKILL)]}
    with Ranks(1, train, "ddp", tmp_path / "killed", None, killed) as ranks:
        assert ranks.outcomes() == [None]
    moved = shutil.move(tmp_path / "killed" / "checkpoint-2", tmp_path / "moved")
    # The weights that it is given must not matter, since those of step 0 were the reference.
    other = tiny.causal_lm(seed=5)
    on_ranks(2, train, "zero3", tmp_path / "resumed", {"resume_from_checkpoint": moved}, options, other)
    assert_same_curve(history(tmp_path / "resumed"), history(tmp_path / "whole")[2:])
    assert_same_weights(weights(tmp_path / "resumed"), weights(tmp_path / "whole"))


def test_a_resume_is_exact_and_does_not_load_the_reference_model(tmp_path):
    folder = tiny.save_causal_lm(tmp_path / "reference", seed=1)
    options = {"ref_model": engines.Pretrained(folder)}
    train("ddp", tmp_path / "whole", options=options)
    stop(tmp_path / "run", 3, options=options)
    shutil.rmtree(folder)
    with pytest.raises(engines.UsageError, match="ref_model_name_or_path was"):
        train("ddp", tmp_path / "run", AUTO)
    with pytest.raises(engines.UsageError, match=r"beta was 0\.1 and is now 0\.2"):
        train("ddp", tmp_path / "run", AUTO, options | {"beta": 0.2})
    train("ddp", tmp_path / "run", AUTO, options)
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_only_the_examples_that_a_run_reads_are_scored_and_a_longer_run_adds_to_them(tmp_path):
    settings = {"lr_scheduler_type": "constant", "warmup_steps": 0, "max_steps": 4}
    train("ddp", tmp_path / "whole", settings, count=30)
    train("ddp", tmp_path / "run", settings | {"max_steps": 2}, count=30)
    assert computed(tmp_path / "run") == [3, 8]
    longer = settings | AUTO | {"resume_with_changes": ["max_steps"]}
    with pytest.raises(engines.UsageError, match="are not those of its reference"):
        train("ddp", tmp_path / "run", longer, model=tiny.causal_lm(seed=5), count=30)
    train("ddp", tmp_path / "run", longer, count=30)
    assert computed(tmp_path / "run") == [3, 16]
    assert_same_curve(history(tmp_path / "run"), history(tmp_path / "whole"))


@pytest.mark.parametrize("change", [None, "damage", "another model", "another RoPE"])
def test_an_unfinished_reference_pass_is_taken_up_only_if_it_is_sound(change, tmp_path, monkeypatch, capsys):
    settings = {"max_steps": 2, "global_batch_size": 40, "max_tokens_per_microbatch": 4000}
    checked, calls = reference_pass._checked, []

    def fail_in_the_second_batch(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return checked(*arguments)

    train("ddp", tmp_path / "whole", settings, count=70)
    monkeypatch.setattr(reference_pass, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(reference_pass, "_checked", fail_in_the_second_batch)
    others = {"another model": {"seed": 1}, "another RoPE": {"rope_parameters": {"rope_theta": 50.0}}}
    with pytest.raises(KeyboardInterrupt):
        train("ddp", tmp_path / "run", settings, model=tiny.causal_lm(**others.get(change, {})), count=70)
    assert computed(tmp_path / "run") == [0, 64]
    if change == "damage":
        flip_a_bit(tmp_path / "run" / FILE)
    capsys.readouterr()
    train("ddp", tmp_path / "run", settings | AUTO, count=70)
    assert ("reference: 9/9 examples" if change is None else "reference: 73/73 examples") in capsys.readouterr().out
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_a_time_limit_stops_the_reference_pass_and_each_job_goes_further(tmp_path):
    settings = {"max_steps": 2, "global_batch_size": 40, "max_tokens_per_microbatch": 4000}
    options = {"ref_model": tiny.causal_lm(seed=1)}
    train("ddp", tmp_path / "whole", settings, options, count=70)
    for expected in ([0, 64], [0, 70], [3, 70]):
        with pytest.raises(engines.TrainingStopped, match="time limit in its reference pass") as stopped:
            train("ddp", tmp_path / "run", settings | AUTO | {"time_limit_minutes": 1e-9}, options, count=70)
        assert (stopped.value.signal, status(tmp_path / "run")) == (signal.SIGALRM, "stopped")
        assert computed(tmp_path / "run") == expected
    train("ddp", tmp_path / "run", settings | AUTO, options, count=70)
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_a_branch_that_a_signal_stops_in_its_reference_pass_resumes_as_that_branch(tmp_path, monkeypatch):
    settings = {"lr_scheduler_type": "constant", "warmup_steps": 0, "max_steps": 4, "resume_with_changes": True}
    train("ddp", tmp_path / "trunk", settings | {"max_steps": 2}, count=30)
    start = tmp_path / "trunk" / "checkpoint-2"
    with monkeypatch.context() as patch:
        patch.setattr(reference_pass.PassDisplay, "advance", lambda *_: signal.raise_signal(signal.SIGUSR1))
        with pytest.raises(engines.TrainingStopped, match="SIGUSR1 in its reference pass"):
            train("ddp", tmp_path / "run", settings | {"resume_from_checkpoint": start}, count=30)
    train("ddp", tmp_path / "run", settings | AUTO, count=30)
    assert saved_steps(tmp_path / "run") == [4]
    assert [line["step"] for line in history(tmp_path / "run") if "loss" in line] == [1, 2, 3, 4]


def test_a_checkpoint_with_damaged_values_is_not_resumed(tmp_path):
    train("ddp", tmp_path / "whole")
    stop(tmp_path / "run", 3)
    flip_a_bit(tmp_path / "run" / "checkpoint-3" / FILE)
    train("ddp", tmp_path / "run", AUTO)
    assert_identical(tmp_path / "run", tmp_path / "whole")


class Limited(list):
    max_length = 40


def test_kto_takes_another_max_length_for_other_data_since_it_cuts_the_partners(tmp_path, monkeypatch):
    examples, options = Limited(examples_for("kto", 10)), {"loss_type": "kto"}
    with pytest.raises(engines.TrainingStopped):
        train_on("ddp", "llama", examples, options | {"callbacks": [Signal(1)]}, **RUN, output_dir=tmp_path)
    monkeypatch.setattr(Limited, "max_length", 25)
    with pytest.raises(engines.UsageError, match="the training data changed"):
        train_on("ddp", "llama", examples, options, **RUN | AUTO, output_dir=tmp_path)


class Shuffled:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return pairs(1)[0] | {"chosen_ids": np.random.permutation(9).tolist()}


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        (Shuffled(), {}, "other tokens each time example 0 is read"),
        (tiny.rows(2), {}, "train_data, example 0 must be a dict with prompt_ids, chosen_ids, rejected_ids"),
        (pairs(2), {"loss_type": "kto"}, "must be a dict with prompt_ids, completion_ids, label"),
        ([*pairs(5), pairs(1)[0] | {"rejected_ids": []}], {}, "example 5 has an answer with no token"),
        ([pairs(1)[0] | {"chosen_ids": [999]}], {}, "example 0 has token 999"),
        ([pairs(1)[0] | {"ref_chosen_logps": -1.0}], {}, "computes its own reference"),
        ([{"prompt_ids": [1], "completion_ids": [2], "label": "no"}], {"loss_type": "kto"}, "must be true or false"),
        (pairs(2), {"data_collator": lambda rows: rows}, "Pass no data_collator"),
        (pairs(2), {"loss_type": "orpo", "ref_model": object()}, "orpo uses none"),
        (pairs(2), {"loss_type": ["kto", "sft"]}, "cannot be added"),
        (pairs(2), {"loss_type": ["simpo", "ipo"]}, "Pass --beta"),
        (pairs(2), {"label_smoothing": 0.1}, "only with --loss_type robust"),
        (pairs(2), {"loss_weights": [1, 2]}, "one weight for each loss"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_its_cause(examples, options, message, tmp_path):
    with pytest.raises(engines.UsageError, match=message):
        train_on("ddp", "llama", examples, options, output_dir=tmp_path)
