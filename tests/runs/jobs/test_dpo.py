"""The preference tuning job, from its flags to a folder whose margins plain transformers and PEFT reproduce."""

import json
import math
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

import engines
from engines.models.pretrained import PretrainedHandle
from finetune import cli, dpo
from finetune.jobs.dpo import setup
from finetune.jobs.dpo.flags import DpoJob
from tests.support import plain_peft, tiny
from tests.support.adapter_jobs import NO_TRIAL, export, read_json
from tests.support.clm_job import plan_of
from tests.support.report_page import Page
from tests.support.runs import assert_identical, history

PAIRS = [{"prompt": f"Count to {n}:", "chosen": " 1 2 3 4"[: 2 * n], "rejected": " no" * (5 - n)} for n in range(1, 5)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_causal_lm(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.save_causal_lm(tmp_path_factory.mktemp("other"), "gpt2", seed=1)


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    """It changes the base model's outputs, as an adapter from supervised fine-tuning does."""
    torch.manual_seed(2)
    config = LoraConfig(r=4, target_modules=["v_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(loaded(base), config).save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder


def tune(model, folder, *flags, rows=PAIRS, fast_paths=NO_TRIAL):
    data = folder.with_name("pairs.jsonl")
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["--model_name_or_path", model, "--train_file", data, "--validation_file", data, "--output_dir", folder]
    words += ["--max_steps", 2, "--learning_rate", 0.01, "--lr_scheduler_type", "constant", "--bf16", "false"]
    dpo.main([str(word) for word in (*words, "--sample_answers", 0, *fast_paths, *flags)])
    return folder


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def chosen_minus_rejected(model):
    """The mean over the pairs of the difference between their answers' log-probabilities."""
    tokenizer, total = tiny.byte_tokenizer(), 0.0
    for pair in PAIRS:
        for side, sign in (("chosen", 1), ("rejected", -1)):
            ids, start = tokenizer.encode(pair["prompt"] + pair[side] + tokenizer.eos_token), len(pair["prompt"])
            logits = plain_peft.logits(model, torch.tensor([ids]))[0, start - 1 : -1]
            total += sign * logits.double().log_softmax(-1).gather(1, torch.tensor(ids[start:])[:, None]).sum().item()
    return total / len(PAIRS)


def assert_margin(record, key, model, reference):
    expected = 0.1 * (chosen_minus_rejected(model) - chosen_minus_rejected(reference))
    assert abs(expected) > 1e-3
    assert record[key] == pytest.approx(expected, abs=1e-5)


def assert_final_margin(run, model, reference):
    assert_margin(read_json(run / "all_results.json"), "eval_rewards/margins", model, reference)


def test_a_run_is_reported_tracked_exported_and_generates(base, tmp_path, capsys):
    flags = ["--eval_steps", 1, "--metric_for_best_model", "rewards/margins", "--load_best_model_at_end"]
    run = tune(base, tmp_path / "run", *flags, "--report_to", "tensorboard", "--sample_answers", 1, fast_paths=())
    assert_final_margin(run, loaded(run), loaded(base))
    results = read_json(run / "all_results.json")
    assert (results["best_step"], results["eval_rewards/accuracies"]) == (2, 1)
    assert "eval_rewards/accuracies 1.0000" in capsys.readouterr().out.partition("Metrics: ")[2]
    tags = EventAccumulator(str(run / "runs")).Reload().Tags()["scalars"]
    assert {"train/rewards/margins", "eval/rewards/accuracies"} <= set(tags)

    page = Page(run / "report.html")
    titles = {f"{kind} rewards/{name}" for kind in ("Training", "Validation") for name in ("margins", "accuracies")}
    assert titles <= set(page.texts("figcaption"))
    assert "Validation rewards/margins" in page.texts("th")
    assert {"Count to 1:", " 1<|end|>"} <= {text.removeprefix("\n") for text in page.texts("pre")}

    exported = export(run / "checkpoint-2", tmp_path / "exported")
    assert (run / "checkpoint-2/reference_logps.npz").exists()
    assert not list(exported.glob("*.npz"))
    card = (exported / "README.md").read_text()
    assert all(text in card for text in ("text-generation", "| beta | 0.1 |", "eval_rewards/accuracies"))
    assert "It was tuned on preference data with DPO." in card
    assert cli.main(["generate", str(exported), "--prompt", "Count to 2:", "--max_new_tokens", "2"]) == 0


@pytest.mark.parametrize("bits", [None, 4])
def test_the_reference_of_new_adapters_is_their_frozen_base(bits, base, tmp_path):
    run = tune(base, tmp_path / "run", "--use_peft", "--load_in_4bit", bool(bits))
    assert history(run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    untrained = plain_peft.adapted(base, run, bits)
    untrained.base_model.disable_adapter_layers()
    assert_final_margin(run, plain_peft.adapted(base, run, bits), untrained)


def test_the_reference_of_a_continued_adapter_is_that_adapter(base, adapter, tmp_path):
    run = tune(adapter, tmp_path / "run")
    assert_final_margin(run, plain_peft.adapted(base, run), plain_peft.adapted(base, adapter))


def test_the_reference_may_be_an_adapter_of_another_rank(base, adapter, tmp_path):
    run = tune(base, tmp_path / "run", "--use_peft", "--lora_r", 8, "--ref_model_name_or_path", adapter)
    assert_margin(history(run)[0], "rewards/margins", loaded(base), plain_peft.adapted(base, adapter))


def test_a_named_reference_is_quantised_like_the_model(base, tmp_path):
    run = tune(base, tmp_path / "run", "--use_peft", "--load_in_4bit", "--ref_model_name_or_path", base)
    assert history(run)[0]["rewards/chosen"] == pytest.approx(0, abs=1e-6)


def test_the_reference_may_have_other_layers_than_those_that_get_adapters(base, other, tmp_path):
    run = tune(
        base, tmp_path / "run", "--use_peft", "--lora_target_modules", "q_proj", "--ref_model_name_or_path", other
    )
    assert_final_margin(run, plain_peft.adapted(base, run), loaded(other))


def test_a_run_resumes_after_its_reference_is_gone(base, other, tmp_path):
    reference = shutil.copytree(other, tmp_path / "reference")
    flags = ["--ref_model_name_or_path", reference, "--save_steps", 1]
    complete = tune(base, tmp_path / "complete", *flags)
    assert_final_margin(complete, loaded(complete), loaded(other))
    shutil.rmtree(reference)
    resumed = tune(base, tmp_path / "resumed", *flags, "--resume_from_checkpoint", complete / "checkpoint-1")
    assert_identical(resumed, complete)


def test_a_wrong_reference_fails_before_any_weights_load_and_can_be_corrected(base, tmp_path, monkeypatch):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(shutil.copytree(base, tmp_path / "larger"))
    tiny.save_causal_lm(tmp_path / "short", max_position_embeddings=64)
    with monkeypatch.context() as patch:
        patch.setattr(PretrainedHandle, "tensors", lambda *_: pytest.fail("weights were loaded"))
        for name, message in {
            "absent": "no such folder",
            "larger": "'<new>' is token 257 in the reference's, and missing in the model's",
            "short": "has 64 positions, and an example may have 1,024 tokens",
        }.items():
            with pytest.raises(engines.UsageError, match=f"--ref_model_name_or_path .*{name}.*{message}"):
                tune(base, tmp_path / "run", "--ref_model_name_or_path", tmp_path / name)
    tune(base, tmp_path / "run", "--ref_model_name_or_path", tmp_path / "larger", "--added_tokens", "<new>")


def test_kto_learns_from_labelled_rows_and_says_that_they_are_unbalanced(base, tmp_path, caplog):
    rows = [{"prompt": pair["prompt"], "completion": pair["rejected"], "label": False} for pair in PAIRS]
    rows += [{"prompt": pair["prompt"], "completion": pair["chosen"], "label": True} for pair in PAIRS[2:]]
    run = tune(base, tmp_path / "run", "--loss_type", "kto", "--sample_answers", 1, rows=rows)
    assert "2 good and 4 bad rows" in caplog.text
    assert "--desirable_weight from 2.00 to 2.67" in caplog.text
    results = read_json(run / "all_results.json")
    assert results["eval_rewards/margins"] > 0.1
    assert read_json(run / "sample_answers.json")["samples"][0]["expected"] == " 1 2 3<|end|>"


@pytest.mark.parametrize(
    ("good", "bad", "flags", "warns"),
    [
        (10, 10, "--desirable_weight 3", False),
        (13, 10, "", False),
        (14, 10, "", True),
        (9, 10, "", True),
        (10, 30, "--desirable_weight 3", False),
        (30, 10, "--undesirable_weight 2.5", False),
        (10, 0, "", True),
    ],
)
def test_the_good_rows_should_weigh_from_one_to_four_thirds_of_the_bad(good, bad, flags, warns, caplog):
    setup.warn_if_unbalanced(good, bad, DpoJob.parse(["--loss_type", "kto", *flags.split()], "dpo").preference)
    assert bool(caplog.records) == warns


@pytest.mark.parametrize(("loss", "tokens"), [("sigmoid", 127), ("kto", 64)])
def test_a_plan_makes_room_for_the_longest_example(loss, tokens, base, capsys):
    flags = ["--loss_type", loss, "--max_length", "64", "--global_batch_size", "1", "--padding_free"]
    assert cli.main(["plan", str(base), *flags]) == 0
    output = capsys.readouterr().out
    assert f"{tokens} tokens per micro-batch" in output
    assert "finetune dpo --model_name_or_path" in output
    assert "rule of thumb" not in output


def test_a_flag_that_classify_shares_with_dpo_still_plans_a_classifier(base, capsys):
    assert plan_of(capsys, base, "--label_column topic --max_length 16")["job"] == "classify"
