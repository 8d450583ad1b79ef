"""Tokenised examples, compared with calling the tokenizer on each row."""

import json
import logging
import pickle

import pytest
from transformers import BertConfig, BertTokenizer, RobertaConfig

from engines.errors import UsageError
from finetune.inputs.classify import caching
from finetune.inputs.classify.examples import load_classify_examples, model_length_limit
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.readers import FileSplit
from finetune.jobs.classify import inspect
from tests.support.reading import write


@pytest.fixture(scope="module")
def tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    return BertTokenizer(vocab={word: number for number, word in enumerate(words)})


@pytest.fixture
def load(tmp_path, tokenizer, caplog):
    caplog.set_level(logging.INFO, "finetune")

    def load(*, model_limit=16, seed=0, **flags):
        for flag, rows in flags.items():
            if flag.endswith("_file") and isinstance(rows, list):
                flags[flag] = write(tmp_path, f"{flag}.jsonl", "\n".join(map(json.dumps, rows)))
        options, cache_dir = ClassifyDataOptions(**flags), str(tmp_path / "cache")
        return load_classify_examples(options, tokenizer, model_limit=model_limit, cache_dir=cache_dir, seed=seed)

    return load


def rows(*labels):
    return [{"text": " ".join("abcdefgh"[: 1 + index % 8]), "label": label} for index, label in enumerate(labels)]


def test_pairs_get_the_tokenizers_own_ids_and_long_ones_are_truncated_and_counted(load, tokenizer, caplog):
    pairs = [("a", "b c"), ("a b c d e f g h", "h g"), ("a b", "c d e")]
    data = [{"premise": a, "hypothesis": b, "label": y} for (a, b), y in zip(pairs, "yxy", strict=True)]
    examples = load(train_file=data, max_length=8)
    expected = [tokenizer(*pair, truncation=True, max_length=8, return_attention_mask=False) for pair in pairs]
    assert list(examples.train) == [{**ids, "labels": label} for ids, label in zip(expected, [1, 0, 1], strict=True)]
    assert list(examples.train.lengths) == [6, 8, 8]
    assert (examples.label_names, examples.class_counts) == (("x", "y"), {"x": 1, "y": 2})
    assert "train: 1 of 3 examples (33.3%) truncated to 8 tokens; the longest has 13." in caplog.text


@pytest.mark.parametrize(
    ("labels", "expected", "width"),
    [
        ([1, 3, 2], [0, 2, 1], 3),
        ([0.1, -2, 1e300], [0.1, -2.0, 1e300], 1),
        ([["b", "c"], [], ["a"]], [[0.0, 1.0, 1.0], [0.0, 0.0, 0.0], [1.0, 0.0, 0.0]], 3),
    ],
)
def test_labels_come_in_the_form_that_the_models_loss_takes(load, labels, expected, width):
    examples = load(train_file=rows(*labels))
    assert repr([example["labels"] for example in examples.train]) == repr(expected)
    assert examples.num_labels == width


def test_workers_keep_the_order_and_the_result(load, monkeypatch, tmp_path):
    data = rows(*"xyz" * 20)
    alone = load(train_file=data, preprocessing_num_workers=1).train
    monkeypatch.setattr(caching, "_BATCH_ROWS", 7)
    shared = load(train_file=data, preprocessing_num_workers=2, skip_bad_rows=True).train
    assert shared.table.folder != alone.table.folder
    assert (list(shared), shared.fingerprint) == (list(alone), alone.fingerprint)
    assert list(pickle.loads(pickle.dumps(shared))) == list(alone)


def test_a_second_run_reads_no_row_and_gives_the_same_warnings(load, caplog, monkeypatch):
    flags = {"train_file": rows("x", "X", None, "y"), "validation_file": rows("x"), "test_file": rows("y")}
    first = load(**flags, skip_bad_rows=True)
    said = sorted(caplog.messages)
    caplog.clear()
    monkeypatch.delattr(FileSplit, "rows")
    second = load(**flags, skip_bad_rows=True)
    assert sorted(caplog.messages) == said
    assert any("Skipped 1 bad row" in message for message in said)
    assert {name: list(data) for name, data in second.sets.items()} == {n: list(data) for n, data in first.sets.items()}


def test_whatever_changes_the_examples_changes_the_cache_and_the_fingerprint(load, tmp_path):
    data = rows(*[0, 1] * 8)
    results = [
        load(train_file=data),
        load(train_file=rows(*[1, 0] * 8)),
        load(train_file=data, max_length=4),
        load(train_file=data, max_train_samples=3),
        load(train_file=data, problem_type="regression"),
        load(train_file=data, validation_split_percentage=25),
        load(train_file=data, validation_split_percentage=25, seed=1),
    ]
    assert len({result.train.fingerprint for result in results}) == len(results)
    for names in (("no", "yes"), ("off", "on")):
        write(tmp_path, "class.txt", "\n".join(names))
        assert load(train_file=data).label_names == names


def test_overlap_with_training_and_classes_with_no_example_get_warnings(load, caplog):
    load(train_file=rows("x", "x", "y"), validation_file=rows("x", "y"), max_train_samples=2)
    assert "validation: 1 of 2 examples also in the training set" in caplog.text
    assert "No training example is in 1 of the 2 classes: y" in caplog.text


def test_a_glue_task_brings_its_classes_and_official_metrics(load):
    examples = load(train_file=[{"sentence1": "a", "sentence2": "b", "label": 1}], task_name="mrpc")
    assert (examples.label_names, examples.metric_names) == (("not_equivalent", "equivalent"), ("accuracy", "f1"))


@pytest.mark.parametrize(("max_length", "message"), [(17, "more than the model's 16 positions"), (2, "at least 3")])
def test_a_length_that_cannot_work_is_refused(load, max_length, message):
    with pytest.raises(UsageError, match=message):
        load(train_file=rows(0, 1), max_length=max_length)


def test_the_length_limit_is_what_the_model_really_takes(tokenizer):
    assert model_length_limit(BertConfig(max_position_embeddings=512), tokenizer) == 512
    assert model_length_limit(RobertaConfig(max_position_embeddings=514), tokenizer) == 512


def test_inspect_shows_counts_and_lengths_and_prepare_fills_the_cache(tmp_path, tokenizer, capsys):
    tokenizer.save_pretrained(tmp_path / "model")
    BertConfig(max_position_embeddings=4).save_pretrained(tmp_path / "model")
    path = write(tmp_path, "a.csv", "text,label\na,x\na b c,y\nb \x1b,y\n")
    flags = ["--train_file", str(path), "--model_name_or_path", str(tmp_path / "model"), "--cache_dir", str(tmp_path)]
    inspect.main(flags)
    shown = capsys.readouterr().out
    for part in ("  'b \\x1b'\n", "Train: 3 examples\n  x  1  #", "\n  y  2  #", "Truncated at 4 tokens: 1 of 3"):
        assert part in shown
    inspect.prepare(flags)
    assert capsys.readouterr().out.startswith(f"train: 3 examples, 10 tokens, cached in {tmp_path}")
