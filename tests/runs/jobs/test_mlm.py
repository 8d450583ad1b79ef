"""`finetune mlm` and its commands, from a command line to a folder that plain transformers loads."""

import json
import math
import re

import pytest
import torch
import transformers
from peft import AutoPeftModel, LoraConfig, get_peft_model
from safetensors.torch import load_file

from finetune import cli
from finetune.commands.plan.command import planner_for
from finetune.jobs import JOBS, job_for_model
from finetune.modeling.options import ModelOptions
from tests.support import runs, tiny
from tests.support.clm_job import ROOT
from tests.support.masked_lms import save_masked_lm

TRAIN, VALIDATION = ROOT / "data/mlm_train.txt", ROOT / "data/mlm_validation.txt"
SHORT = ["--max_steps", 3, "--global_batch_size", 4, "--bf16", "false"]
DATA = ["--train_file", TRAIN, "--validation_file", VALIDATION, "--max_seq_length", 48]


def finetune(*words, status=0):
    assert cli.main([str(word) for word in words]) == status


def results(folder):
    return json.loads((folder / "all_results.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a base model, a full run and a LoRA run."""
    folder = tmp_path_factory.mktemp("mlm")
    common = ["mlm", "--model_name_or_path", save_masked_lm(folder / "base"), *DATA, *SHORT, "--learning_rate", 0.01]
    finetune(*common, "--whole_word_mask", "--output_dir", folder / "full")
    finetune(*common, "--use_peft", "--added_tokens", "sprocket", "--output_dir", folder / "lora")
    finetune("export", folder / "lora", "--merge", "--output_dir", folder / "merged")
    return folder


def test_evaluation_has_the_same_masks_with_any_seed_and_training_lowers_its_loss(folder, tmp_path):
    trained = results(folder / "full")
    for name in ("base", "full"):
        flags = ["--validation_file", VALIDATION, "--max_seq_length", 48, "--whole_word_mask", "--bf16", "false"]
        flags += ["--do_eval", "--seed", 1, "--output_dir", tmp_path / name]
        # A run that misses its target fails, and still has its metrics.
        flags += ["--target_metric", f"perplexity={1.001 * trained['eval_perplexity']}"]
        finetune("mlm", "--model_name_or_path", folder / name, *flags, status=int(name == "base"))
    assert results(tmp_path / "full")["eval_loss"] == pytest.approx(trained["eval_loss"], rel=1e-5)
    assert results(tmp_path / "base")["eval_loss"] > trained["eval_loss"]
    assert trained["eval_perplexity"] == pytest.approx(math.exp(trained["eval_loss"]))


def test_inspect_shows_the_masks_that_the_first_step_trains_on(folder, tmp_path, capsys):
    flags = ["--model_name_or_path", folder / "base", "--train_file", TRAIN, "--line_by_line", "--mlm_probability", 0.3]
    finetune("inspect", "mlm", *flags)
    assert re.search(r"\[CLS\] .*\[\[\S+ \(masked\)\]\]", capsys.readouterr().out)
    finetune("inspect", "mlm", *flags, "--json")
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    finetune("mlm", *flags, *SHORT, "--max_steps", 1, "--shuffle", "false", "--output_dir", tmp_path)
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder / "base")
    counts = [sum(label >= 0 for label in row["labels"]) for row in rows[:4]]
    losses = [model(**{key: torch.tensor([ids]) for key, ids in row.items()}).loss.item() for row in rows[:4]]
    expected = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    assert len(rows) == 48
    assert runs.history(tmp_path)[0]["loss"] == pytest.approx(expected, rel=1e-5)


def predicted(model, texts, path, *flags):
    path.write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts))
    finetune("predict", model, path, "--output_file", path.with_name("out.jsonl"), "--bf16", "false", *flags)
    return [json.loads(line) for line in path.with_name("out.jsonl").read_text().splitlines()]


def test_predict_on_an_adapter_equals_the_pipeline_on_its_merged_export(folder, tmp_path):
    texts = ["the [MASK] sprocket is worn", "<mask> brake and [MASK] wheel"]
    one, two = predicted(folder / "lora", texts, tmp_path / "in.jsonl", "--top_k", 3)
    pipeline = transformers.pipeline("fill-mask", folder / "merged", top_k=3)
    expected = [pipeline(texts[0]), *pipeline(texts[1].replace("<mask>", "[MASK]"))]
    for found, own in zip([*one["candidates"], *two["candidates"]], expected, strict=True):
        assert [each["token"] for each in found] == [each["token_str"].removeprefix("##") for each in own]
        assert [each["score"] for each in found] == pytest.approx([each["score"] for each in own], rel=1e-4)
    assert two["predicted_text"] == "{} brake and {} wheel".format(*two["predicted_tokens"])
    assert "pipeline_tag: fill-mask" in (folder / "merged/README.md").read_text()


def test_an_exported_adapter_loads_as_its_card_says(folder, tmp_path):
    finetune("export", folder / "lora", "--output_dir", tmp_path / "adapter")
    assert 'AutoPeftModel.from_pretrained("adapter")' in (tmp_path / "adapter/README.md").read_text()
    ids = torch.tensor([[2, 9, 4, 30, 3]])
    merged = transformers.AutoModelForMaskedLM.from_pretrained(folder / "merged")(ids).logits
    # peft draws the added token's bias anew.
    torch.testing.assert_close(
        AutoPeftModel.from_pretrained(tmp_path / "adapter")(ids).logits[..., :-1], merged[..., :-1]
    )


def test_each_mask_of_a_long_text_is_filled_once_and_a_text_without_one_is_a_bad_row(folder, tmp_path, capsys):
    texts = ["the chain [MASK] " * 30, "no mask"]
    long, none = predicted(folder / "full", texts, tmp_path / "in.jsonl", "--max_length", 16, "--skip_bad_rows")
    assert (len(long["predicted_tokens"]), none["predicted_text"]) == (30, None)
    finetune("predict", folder / "full", tmp_path / "in.jsonl", status=2)
    assert "in.jsonl, line 2: the text has no [MASK] to fill" in capsys.readouterr().err


def test_a_new_head_that_trained_with_adapters_is_merged_whole(folder, tmp_path):
    transformers.AutoModel.from_pretrained(folder / "base").save_pretrained(tmp_path / "headless")
    model = ["--model_name_or_path", tmp_path / "headless", "--tokenizer_name", folder / "base"]
    finetune("mlm", *model, *DATA, *SHORT, "--use_peft", "--learning_rate", 0.01, "--output_dir", tmp_path / "run")
    finetune("export", tmp_path / "run", "--merge", "--output_dir", tmp_path / "merged")
    flags = [*DATA, *SHORT, "--do_train", "false", "--output_dir", tmp_path / "scores"]
    finetune("mlm", "--model_name_or_path", tmp_path / "merged", *flags)
    assert results(tmp_path / "scores")["eval_loss"] == pytest.approx(results(tmp_path / "run")["eval_loss"], rel=1e-5)


TASKS = {"classify": "classify_validation.csv", "tag": "tag_validation.jsonl", "qa": "qa_validation.json"}


def one_step_of(job, base, output, *flags):
    """Its learning rate is too low to change a weight."""
    data = ["--train_file", ROOT / "data" / TASKS[job], "--max_train_samples", 4]
    step = [*SHORT, "--max_steps", 1, "--learning_rate", 1e-9]
    finetune(job, "--model_name_or_path", base, *data, *step, *flags, "--output_dir", output)
    return runs.history(output)[0]


def test_a_classifier_trains_all_of_the_encoder_of_a_full_run_or_of_an_adapter(folder, tmp_path):
    steps = {base: one_step_of("classify", folder / base, tmp_path / base) for base in ("merged", "lora")}
    assert (steps["lora"]["loss"], steps["lora"]["grad_norm"]) == (
        steps["merged"]["loss"],
        steps["merged"]["grad_norm"],
    )
    weights = runs.weights(tmp_path / "lora")
    torch.testing.assert_close(weights, runs.weights(tmp_path / "merged"), atol=0, rtol=0)
    encoder = {key: each for key, each in load_file(folder / "merged/model.safetensors").items() if "bert." in key}
    torch.testing.assert_close({key: weights[key] for key in encoder}, encoder)


@pytest.mark.parametrize("job", TASKS)
def test_with_use_peft_an_adapter_trains_on_under_another_jobs_head(folder, job, tmp_path):
    one_step_of(job, folder / "lora", tmp_path / "run", "--use_peft")
    assert (tmp_path / "run/adapter_config.json").exists()
    finetune("export", tmp_path / "run", "--merge", "--output_dir", tmp_path / "export")
    exported, start = (load_file(each / "model.safetensors") for each in (tmp_path / "export", folder / "merged"))
    encoder = {key: tensor for key, tensor in start.items() if key.startswith("bert.")}
    torch.testing.assert_close({key: exported[key] for key in encoder}, encoder)


def test_an_adapter_of_plain_peft_is_merged_as_a_masked_language_model(folder, tmp_path):
    base = transformers.AutoModelForMaskedLM.from_pretrained(folder / "base")
    model = get_peft_model(base, LoraConfig(target_modules=["query"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    finetune("export", tmp_path / "adapter", "--merge", "--output_dir", tmp_path / "merged")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "merged").architectures == ["BertForMaskedLM"]


def test_evaluation_refuses_a_model_whose_head_would_be_random(folder, tmp_path, capsys):
    flags = ["--tokenizer_name", folder / "base", "--validation_file", VALIDATION, "--do_train", "false"]
    for kind, status in (("PreTraining", 0), ("TokenClassification", 2)):
        getattr(transformers, f"BertFor{kind}").from_pretrained(folder / "base").save_pretrained(tmp_path / kind)
        finetune(
            "mlm", "--model_name_or_path", tmp_path / kind, *flags, "--output_dir", tmp_path / "out", status=status
        )
    assert "it is a model for `finetune tag`" in capsys.readouterr().err


def test_a_model_for_another_job_is_refused_with_that_jobs_name(folder, tmp_path, capsys):
    tiny.save_causal_lm(tmp_path / "llama")
    finetune("mlm", "--model_name_or_path", tmp_path / "llama", *DATA, status=2)
    assert "it is a model for `finetune clm`" in capsys.readouterr().err
    finetune("clm", "--model_name_or_path", folder / "full", "--train_file", TRAIN, status=2)
    assert "it is a model for `finetune mlm`" in capsys.readouterr().err


def test_a_command_for_run_mlm_holds_out_validation_data_as_that_script_does(folder, tmp_path):
    flags = "--do_train --do_eval --line_by_line --pad_to_max_length --overwrite_cache --per_device_train_batch_size 4"
    own = ["--model_name_or_path", folder / "base", "--train_file", TRAIN, "--output_dir", tmp_path]
    finetune("mlm", *own, *flags.split(), "--max_steps", 1, "--target_metric", "accuracy=1", status=1)
    assert results(tmp_path)["eval_samples"] == 2


def test_plan_takes_a_base_model_for_a_classifier_unless_told_otherwise(folder):
    assert job_for_model(ModelOptions(model_name_or_path=str(folder / "base")), JOBS)[0].name == "classify"
    for flags, is_adapter in ([], False), (["--use_peft"], True), (["--mlm_probability", "0.3"], True):
        planner, _ = planner_for([str(folder / "lora"), "--max_length", "16", *flags])
        assert planner.as_given().method.is_adapter == is_adapter
