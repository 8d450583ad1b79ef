"""`finetune reward` from end to end: its models score, in every form, as they do in plain transformers."""

import json

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from engines import UsageError
from finetune import classify, reward
from finetune.commands.export import command as export
from finetune.commands.predict import command as predict
from finetune.jobs import job_for_model, jobs_supporting
from finetune.modeling.options import ModelOptions
from tests.support import classifiers, tiny
from tests.support.clm_job import ROOT, plan_of

CHATS = [json.loads(line) for line in (ROOT / "data/dpo_validation.jsonl").read_text().splitlines()[:6]]
TEXTS = [{key: messages[0]["content"] for key, messages in row.items()} for row in CHATS]
SIDES = ("chosen", "rejected")


def run(module, *words):
    module.main([*map(str, words), *(() if module is export else ("--bf16", "false"))])


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def train(base, folder, rows, *flags):
    data = write(folder / "pairs.jsonl", rows)
    flags = (*flags, "--max_steps", 2, "--global_batch_size", 3, "--learning_rate", 1e-2, "--save_steps", 1)
    flags = (*flags, "--train_file", data, "--validation_file", data, "--max_length", 200)
    run(reward, "--model_name_or_path", base, "--output_dir", folder / "run", *flags)
    return folder / "run"


def scored(model, rows, folder, *flags):
    run(predict, model, write(folder / "rows.jsonl", rows), "--output_file", folder / "scored.jsonl", *flags)
    return [json.loads(line) for line in (folder / "scored.jsonl").read_text().splitlines()]


@torch.no_grad()
def plain_scores(folder, side, model=None):
    """All chats in one padded batch, as a user would score them."""
    model, tokenizer = model or AutoModelForSequenceClassification.from_pretrained(folder), tokenizer_of(folder)
    inputs = tokenizer.apply_chat_template([row["prompt"] + row[side] for row in CHATS], padding=True)
    return pytest.approx(model(**inputs.convert_to_tensors("pt")).logits[:, 0].tolist(), abs=1e-5)


def tokenizer_of(folder):
    return AutoTokenizer.from_pretrained(folder)


def results(folder):
    return json.loads((folder / "all_results.json").read_text())


def job_of(folder):
    job, _ = job_for_model(ModelOptions(model_name_or_path=str(folder)), list(jobs_supporting("predict").values()))
    return job.name


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return tiny.save_causal_lm(tmp_path_factory.mktemp("decoder"), initializer_range=0.2)


@pytest.fixture(scope="module")
def trained(decoder, tmp_path_factory):
    """Its prompts and answers are texts, which go through a template only because the flag says so."""
    return train(decoder, tmp_path_factory.mktemp("reward"), TEXTS, "--chat_template", "plain")


def test_pairs_score_as_in_plain_transformers_and_as_in_training(trained, tmp_path):
    rows = scored(trained, TEXTS, tmp_path)
    assert [list(row) for row in rows] == [["prompt", *SIDES, "chosen_reward", "rejected_reward"]] * len(TEXTS)
    for side in SIDES:
        assert [row[f"{side}_reward"] for row in rows] == plain_scores(trained, side)
    margins = [row["chosen_reward"] - row["rejected_reward"] for row in rows]
    assert results(trained)["eval_margin"] == pytest.approx(sum(margins) / len(rows), abs=1e-5)
    assert results(trained)["eval_accuracy"] == sum(margin > 0 for margin in margins) / len(rows)


def test_a_single_answer_scores_as_it_does_in_a_pair_and_a_long_one_is_a_bad_row(trained, tmp_path):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in TEXTS[:3]]
    rows += [{"messages": row["prompt"] + row["chosen"]} for row in CHATS[3:]]
    rows.insert(1, {"prompt": "Say it again.", "completion": "again " * 40})
    with pytest.raises(UsageError, match=r"rows\.jsonl, line 2: it is longer than the limit of 200 tokens"):
        scored(trained, rows, tmp_path)
    rewards = [row["reward"] for row in scored(trained, rows, tmp_path, "--skip_bad_rows")]
    assert rewards.pop(1) is None
    assert rewards == plain_scores(trained, "chosen")


def test_evaluation_alone_reads_the_data_as_training_did(trained, tmp_path):
    flags = ("--do_train", "false", "--validation_file", trained.parent / "pairs.jsonl", "--output_dir", tmp_path)
    run(reward, "--model_name_or_path", trained, *flags)
    assert results(tmp_path) == pytest.approx({key: results(trained)[key] for key in results(tmp_path)}, abs=1e-5)


def test_an_encoder_scores_plain_texts_in_columns_of_any_name(tmp_path):
    model = train(classifiers.save_base(tmp_path / "base"), tmp_path, TEXTS)
    texts = [row["prompt"] + row["chosen"] for row in TEXTS]
    expected = classifiers.plain_logits(model, [f"{text}<|end|>" for text in texts])[:, 0].tolist()
    rows = scored(model, [{"text": text} for text in texts], tmp_path)
    assert [row["reward"] for row in rows] == pytest.approx(expected, abs=1e-5)
    flags = ("--prompt_column", "Asked", "--chosen_column", "a", "--rejected_column", "b")
    rows = scored(model, [dict(zip(flags[1::2], row.values(), strict=True)) for row in TEXTS], tmp_path, *flags)
    assert [row["chosen_reward"] for row in rows] == pytest.approx(expected, abs=1e-5)


def test_an_adapter_has_a_trained_head_and_is_a_reward_model_in_every_form(decoder, tmp_path):
    adapter = train(decoder, tmp_path, CHATS, "--use_peft")
    run(export, adapter, "--output_dir", tmp_path / "exported")
    run(export, adapter, "--merge", "--output_dir", tmp_path / "merged")
    forms = (adapter, adapter / "checkpoint-1", tmp_path / "exported", tmp_path / "merged")
    assert [job_of(folder) for folder in forms] == ["reward"] * len(forms)
    rewards = [row["chosen_reward"] for row in scored(adapter, CHATS, tmp_path)]
    assert rewards == plain_scores(tmp_path / "merged", "chosen")
    first, last = (
        AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=1, pad_token_id=256)
        for folder in forms[1:3]
    )
    assert rewards == plain_scores(adapter, "chosen", last)
    assert not torch.equal(first.score.weight, last.score.weight)
    for folder in forms[2:]:
        card = (folder / "README.md").read_text()
        assert all(words in card for words in ("It is a reward model", "- reward-model", "| eval_accuracy |"))


def test_a_regressor_is_not_a_reward_model_even_if_it_started_as_one(trained, tmp_path):
    data = write(tmp_path / "rated.jsonl", [{"text": row["chosen"], "label": n / 7} for n, row in enumerate(TEXTS)])
    flags = ("--train_file", data, "--max_steps", 1, "--output_dir", tmp_path / "regressor")
    run(classify, "--model_name_or_path", trained, *flags)
    assert job_of(tmp_path / "regressor") == "classify"
    with pytest.raises(UsageError, match=r"--prompt_column is set, but .* is not a reward model"):
        scored(tmp_path / "regressor", TEXTS, tmp_path, "--prompt_column", "prompt")


def test_a_classifier_with_one_output_that_was_trained_elsewhere_is_evaluated(tmp_path):
    model = classifiers.save_base(tmp_path / "model")
    classifiers.classifier(num_labels=1).save_pretrained(model)
    flags = ("--do_train", "false", "--validation_file", write(tmp_path / "pairs.jsonl", TEXTS))
    run(reward, "--model_name_or_path", model, *flags, "--output_dir", tmp_path / "run")
    chosen, rejected = (
        classifiers.plain_logits(model, [f"{row['prompt']}{row[side]}<|end|>" for row in TEXTS]) for side in SIDES
    )
    assert results(tmp_path / "run")["eval_margin"] == pytest.approx((chosen - rejected).mean().item(), abs=1e-5)


def test_a_model_with_no_head_cannot_be_evaluated(decoder, tmp_path):
    data = write(tmp_path / "pairs.jsonl", TEXTS)
    with pytest.raises(UsageError, match="is not a reward model: it has no head"):
        run(reward, "--model_name_or_path", decoder, "--do_train", "false", "--test_file", data)


def test_a_plan_finds_the_job_from_the_model(trained, capsys):
    assert plan_of(capsys, trained, "--max_length 16")["job"] == "reward"
