"""`finetune seq2seq` and the commands around it, against plain transformers."""

import json

import pytest
import sacrebleu
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from finetune import cli
from tests.support import encoder_decoders, tiny

PREFIX = "to German: "
PAIRS = [("a cat", "eine Katze"), ("the old dog", "der alte Hund"), ("no", "nein"), ("a house", "ein Haus")]
LENGTH = 9
# More than the spare rows of the embeddings.
ADDED_TOKENS = ["--added_tokens", *(f"<new{number}>" for number in range(8)), "Katze"]


def finetune(*words):
    return cli.main([str(word) for word in words])


def generated(model, tokenizer, **keywords):
    inputs = (tokenizer(PREFIX + source, return_tensors="pt", return_token_type_ids=False) for source, _ in PAIRS)
    outputs = (model.generate(**each, max_length=LENGTH, **keywords)[0, 1:] for each in inputs)
    return [tokenizer.decode(ids, skip_special_tokens=True) for ids in outputs]


def results(run):
    return json.loads((run / "all_results.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seq2seq")
    rows = ({"translation": {"en": source, "de": target}} for source, target in PAIRS)
    (folder / "pairs.json").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for name in ("flan-t5", "marian", "mbart"):
        encoder_decoders.save(folder / name, name)
    return folder


def data_flags(folder):
    return (
        "--train_file",
        folder / "pairs.json",
        "--source_lang",
        "en",
        "--target_lang",
        "de",
        "--source_prefix",
        PREFIX,
    )


@pytest.fixture(scope="module")
def run(folder):
    """From a command for run_translation.py."""
    status = finetune(
        *("seq2seq", "--model_name_or_path", folder / "flan-t5", *data_flags(folder), "--do_train", "--do_predict"),
        *("--test_file", folder / "pairs.json", "--predict_with_generate", "--num_beams", 2, "--sortish_sampler"),
        *("--max_source_length", 40, "--val_max_target_length", LENGTH, "--ignore_pad_token_for_loss", "True"),
        *("--per_device_train_batch_size", 4, "--max_steps", 25, "--learning_rate", 0.03, "--bf16", "false"),
        *("--label_smoothing_factor", 0.05, "--output_dir", folder / "run", "--overwrite_output_dir"),
        *("--max_eval_samples", 1, "--max_predict_samples", len(PAIRS)),
    )
    assert status == 0
    return folder / "run"


def test_the_test_sets_texts_and_scores_are_those_of_plain_generate(run):
    texts = generated(AutoModelForSeq2SeqLM.from_pretrained(run), AutoTokenizer.from_pretrained(run), num_beams=2)
    assert (run / "generated_predictions.txt").read_text().splitlines() == [text.strip() for text in texts]
    expected = sacrebleu.corpus_chrf(texts, [[target for _, target in PAIRS]]).score
    assert results(run)["test_chrf"] == pytest.approx(expected)
    assert expected > 0
    assert json.loads((run / "sample_answers.json").read_text())["samples"][0]["prompt"] == f"{PREFIX}no"


def test_generate_remembers_the_prefix_and_the_language(run, folder, capsys):
    texts = generated(AutoModelForSeq2SeqLM.from_pretrained(run), AutoTokenizer.from_pretrained(run), num_beams=2)
    flags = "generate", run, "--max_new_tokens", LENGTH - 1, "--num_beams", 2
    capsys.readouterr()
    assert finetune(*flags, "--prompt_file", folder / "pairs.json") == 0
    assert [json.loads(line)["generated"] for line in capsys.readouterr().out.splitlines()] == texts
    assert finetune(*flags, "--prompt", PAIRS[0][0]) == 0
    assert capsys.readouterr().out == f"{texts[0]}\n"


def test_an_evaluation_alone_reads_the_data_as_training_did(run, folder, tmp_path):
    flags = "--do_eval", "--validation_file", folder / "pairs.json", "--bf16", "false", "--output_dir", tmp_path
    assert finetune("seq2seq", "--model_name_or_path", run, *flags) == 0
    assert results(tmp_path)["eval_loss"] == pytest.approx(results(run)["test_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("flan-t5", ["--use_peft"]), ("mbart", ["--use_peft", *ADDED_TOKENS]), ("marian", ADDED_TOKENS)],
    ids=["adapter", "adapter-with-tokens", "tokens"],
)
def test_an_export_has_the_runs_loss_in_plain_transformers(folder, tmp_path, name, flags):
    merge = ["--merge"] if "--use_peft" in flags else []
    flags = [*flags, "--max_steps", 2, "--learning_rate", 0.02, "--bf16", "false", "--sample_answers", 0]
    flags += ["--validation_file", folder / "pairs.json", "--output_dir", tmp_path / "run"]
    assert finetune("seq2seq", "--model_name_or_path", folder / name, *data_flags(folder), *flags) == 0
    assert finetune("export", tmp_path / "run", *merge, "--output_dir", tmp_path / "merged") == 0

    model, tokenizer = (auto.from_pretrained(tmp_path / "merged") for auto in (AutoModelForSeq2SeqLM, AutoTokenizer))
    rows = [
        {"input_ids": tokenizer.encode(PREFIX + source), "labels": [*tokenizer.encode(target), tokenizer.eos_token_id]}
        for source, target in PAIRS
    ]
    expected = torch.cat([encoder_decoders.token_losses(model, row) for row in rows]).mean().item()
    assert results(tmp_path / "run")["eval_loss"] == pytest.approx(expected, rel=1e-4)
    assert model.config.ds_finetune["source_prefix"] == PREFIX
    assert f'Start each input with `"{PREFIX}"`' in (tmp_path / "merged/README.md").read_text()
    if name == "marian":
        stored = AutoModelForSeq2SeqLM.from_pretrained(folder / name).final_logits_bias
        assert torch.equal(model.final_logits_bias[:, : tiny.VOCABULARY], stored)


@pytest.mark.parametrize("name", ["flan-t5", "marian"])
def test_an_adapter_refuses_added_tokens_that_peft_would_put_in_the_wrong_tables(folder, tmp_path, capsys, name):
    flags = *data_flags(folder), "--use_peft", *ADDED_TOKENS, "--output_dir", tmp_path
    assert finetune("seq2seq", "--model_name_or_path", folder / name, *flags) == 2
    assert "cannot learn added tokens" in capsys.readouterr().err


def test_inspect_shows_each_source_with_its_target(folder, capsys):
    assert finetune("inspect", "seq2seq", "--model_name_or_path", folder / "marian", *data_flags(folder)) == 0
    assert f"{PREFIX}a cat\n[[eine Katze<|end|>]]" in capsys.readouterr().out


def test_a_model_for_another_job_names_that_job(folder, tmp_path, capsys):
    causal = tiny.save_causal_lm(tmp_path / "causal")
    assert finetune("seq2seq", "--model_name_or_path", causal, *data_flags(folder)) == 2
    assert "`finetune clm`" in capsys.readouterr().err
    assert finetune("clm", "--model_name_or_path", folder / "marian", "--train_file", folder / "pairs.json") == 2
    assert "`finetune seq2seq`" in capsys.readouterr().err
