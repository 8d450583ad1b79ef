"""`finetune tag` from end to end: it trains as plain PyTorch does, and scores as seqeval does."""

import json
import shutil

import pytest
import torch
from seqeval.metrics import classification_report
from seqeval.metrics.sequence_labeling import get_entities
from transformers import AutoModelForTokenClassification, pipeline

from finetune import cli
from tests.support import classifiers, runs, tagged
from tests.support.job_runs import LAYOUTS, evaluation, layout_flags, run, run_all
from tests.support.parity import LR, PLAIN
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights

ROWS, TOKENIZER = tagged.sentences(9), tagged.tokenizer()
ROOM, STRIDE, BATCH = 30, 8, 7


def plain_windows(row):
    """A token is labelled in the window in which it is furthest from an end that cuts the text."""
    example = tagged.plain_example(TOKENIZER, row)
    (first, *ids, last), labels = example["input_ids"], example["labels"][1:-1]
    starts = range(0, max(len(ids) - STRIDE, 1), ROOM - STRIDE)
    best = [max(starts, key=lambda start, n=n: min(n - start, start + ROOM - 1 - n)) for n in range(len(ids))]
    for start in starts:
        own = [label if best[n] == start else -100 for n, label in enumerate(labels)][start : start + ROOM]
        if set(own) != {-100}:
            yield {"input_ids": [first, *ids[start : start + ROOM], last], "labels": [-100, *own, -100]}


WINDOWS = [window for row in ROWS for window in plain_windows(row)]


def word_logits(model, windows):
    labels = torch.tensor([label for window in windows for label in window["labels"]])
    logits = torch.cat([model(torch.tensor([window["input_ids"]])).logits[0] for window in windows])
    return logits[labels != -100], labels[labels != -100]


def loss_of(model, windows):
    return torch.nn.functional.cross_entropy(*word_logits(model, windows))


def plain_training(base):
    model = AutoModelForTokenClassification.from_pretrained(base)
    return classifiers.plain_training(model, WINDOWS, loss_of, lr=LR, batch_size=BATCH, epochs=1), model.eval()


def plain_tags(model):
    return [[tagged.TAGS[n] for n in word_logits(model, list(plain_windows(row)))[0].argmax(dim=1)] for row in ROWS]


def save_base(folder, name):
    """It has a head already, so that plain PyTorch starts from the same one."""
    changes = {"id2label": dict(enumerate(tagged.TAGS)), "classifier_dropout": 0.0}
    config = classifiers.classifier(name, len(tagged.TAGS), **changes).config
    AutoModelForTokenClassification.from_config(config).save_pretrained(folder / name)
    TOKENIZER.save_pretrained(folder / name)
    (folder / "rows.conll").write_text(tagged.as_conll(ROWS))
    return folder / name


def training(base, folder, **changes):
    data = base.parent / "rows.conll"
    flags = PLAIN | {"model_name_or_path": base, "train_file": data, "validation_file": data, "output_dir": folder}
    flags |= {"max_seq_length": ROOM + 2, "doc_stride": STRIDE, "global_batch_size": BATCH, "num_train_epochs": 1}
    flags |= {"max_tokens_per_microbatch": 80, "bf16": False}
    return ["tag", *(word for name, value in (flags | changes).items() for word in (f"--{name}", value))]


def predicted(model, path):
    run("predict", model, path, "--output_file", path.parent / "tagged.jsonl", "--bf16", "false")
    return [json.loads(line) for line in (path.parent / "tagged.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("tag"), "bert")


@pytest.fixture(scope="module")
def plain(base):
    return plain_training(base)


@pytest.fixture(scope="module")
def trained(base):
    run(*training(base, base.parent / "alone", save_steps=1))
    return base.parent / "alone"


@pytest.fixture(scope="module")
def on_two_ranks(base):
    folder = base.parent
    on_ranks(2, run_all, [training(base, folder / name, **layout_flags(name, folder)) for name in LAYOUTS])
    return folder


@pytest.mark.parametrize("layout", ["alone", *LAYOUTS])
def test_every_layout_matches_plain_pytorch_and_gives_the_same_metrics(trained, on_two_ranks, plain, layout):
    (history, model), folder = plain, on_two_ranks / layout
    assert len(WINDOWS) > len(ROWS)
    assert_same_curve(runs.history(folder), history)
    assert_same_weights(AutoModelForTokenClassification.from_pretrained(folder).state_dict(), model.state_dict())
    expected = evaluation(trained)
    assert evaluation(folder) == expected | {"eval_loss": pytest.approx(expected["eval_loss"], rel=1e-5)}


@pytest.mark.parametrize("name", ["modernbert", "deberta_v3", "distilbert", "llama"])
def test_other_families_match_plain_pytorch_with_gradient_checkpointing(name, tmp_path):
    base = save_base(tmp_path, name)
    run(*training(base, tmp_path / "run", gradient_checkpointing=True))
    assert_same_curve(runs.history(tmp_path / "run"), plain_training(base)[0])


def test_a_resumed_run_is_identical(trained, base, tmp_path):
    shutil.copytree(trained / "checkpoint-1", tmp_path / "run/checkpoint-1")
    run(*training(base, tmp_path / "run", save_steps=1, resume_from_checkpoint="auto"))
    assert_same_weights(runs.weights(tmp_path / "run"), runs.weights(trained), tolerance=0)
    assert evaluation(tmp_path / "run") == evaluation(trained)


def test_a_command_for_run_ner_gives_seqevals_scores_and_the_predictions(trained, plain, tmp_path):
    data = tagged.write_rows(tmp_path / "a.json", [{"w": row["tokens"], "t": row["ner_tags"]} for row in ROWS])
    run(
        *("tag", "--model_name_or_path", trained, "--validation_file", data, "--test_file", data, "--task_name", "ner"),
        *("--text_column_name", "w", "--label_column_name", "t", "--do_eval", "--do_predict", "--pad_to_max_length"),
        *(
            "--max_predict_samples",
            4,
            "--return_entity_level_metrics",
            "--bf16",
            "false",
            "--output_dir",
            tmp_path / "o",
        ),
    )
    tags, metrics = plain_tags(plain[1]), evaluation(tmp_path / "o")
    report = classification_report([row["ner_tags"] for row in ROWS], tags, output_dict=True, zero_division=0)
    assert metrics["eval_f1"] == metrics["eval_overall_f1"] == pytest.approx(report["micro avg"]["f1-score"])
    assert metrics["eval_f1"] > 0
    assert metrics["eval_PER_recall"] == pytest.approx(report["PER"]["recall"])
    assert metrics["eval_loss"] == pytest.approx(loss_of(plain[1], WINDOWS).item(), rel=1e-5)
    assert (tmp_path / "o/predictions.txt").read_text().splitlines() == list(map(" ".join, tags[:4]))


def test_predict_tags_every_word_and_gives_each_entitys_characters(trained, plain, base):
    for row, tags in zip(predicted(trained, base.parent / "rows.conll"), plain_tags(plain[1]), strict=True):
        assert row["predicted_tags"] == tags
        expected = [(kind, " ".join(row["tokens"][first : last + 1])) for kind, first, last in get_entities(tags)]
        text = " ".join(row["tokens"])
        assert [(each["label"], text[each["start"] : each["end"]]) for each in row["predicted_entities"]] == expected


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
def test_an_exported_adapter_finds_the_same_entities_in_transformers_pipeline(base, tmp_path):
    run(*training(base, tmp_path / "run", use_peft=True))
    run("export", tmp_path / "run", "--merge", "--output_dir", tmp_path / "merged")
    text = "Ada  Lovelace saw Bo, in Oslo."
    (tmp_path / "texts.txt").write_text(f"{text}\n\n")
    ours, blank = (row["predicted_entities"] for row in predicted(tmp_path / "run", tmp_path / "texts.txt"))
    theirs = pipeline("token-classification", str(tmp_path / "merged"), aggregation_strategy="first")(text)
    assert ours
    assert not blank
    assert [(each["start"], each["end"], each["label"], each["score"]) for each in ours] == [
        (each["start"], each["end"], each["entity_group"], pytest.approx(each["score"], rel=1e-4)) for each in theirs
    ]


def test_inspect_shows_tags_in_place_and_plan_needs_no_data(trained, base, tmp_path, capsys):
    (tmp_path / "a.conll").write_text("Lovelace B-PER\nsaw O\n")
    run("inspect", "tag", "--model_name_or_path", base, "--train_file", tmp_path / "a.conll")
    assert "[CLS] [[Lovelace B-PER]] saw [SEP]" in capsys.readouterr().out
    run("plan", trained, "--devices", 1, "--device_memory", "24GB")
    assert "tag" in capsys.readouterr().out.split()


def test_data_and_models_for_another_job_name_it(trained, base, tmp_path, capsys):
    data, output = base.parent / "rows.conll", ["--output_dir", str(tmp_path / "run")]
    assert cli.main(["classify", "--model_name_or_path", str(base), "--train_file", str(data), *output]) == 2
    assert "for `finetune tag`" in capsys.readouterr().err
    classifiers.save_base(tmp_path / "classifier")
    classifiers.classifier().save_pretrained(tmp_path / "classifier")
    flags = ["--model_name_or_path", str(tmp_path / "classifier"), "--validation_file", str(data), "--do_eval"]
    assert cli.main(["tag", *flags, *output]) == 2
    assert "for `finetune classify`" in capsys.readouterr().err
