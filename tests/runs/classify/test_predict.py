"""`finetune predict`: the input's own rows, in its order, with the predictions that plain transformers gives."""

import csv
import json

import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from engines import UsageError
from finetune import classify
from finetune.commands.predict import command
from tests.support import classifiers
from tests.support.classifiers import plain_logits
from tests.support.ranks import run_command
from tests.support.tickets import LEARNS, tickets, write_csv


def run(module, *words):
    module.main([*map(str, words), "--bf16", "false"])


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("ranks", [1, 2])
def test_predictions_stand_beside_the_inputs_own_columns_in_its_order(ranks, trained, tmp_path):
    """There are more rows than a rank labels at once. The model's own column and length are used with no flag."""
    header, *rows = tickets(1030, start=200)
    data, out = write_csv(tmp_path / "new.csv", [header, *rows]), tmp_path / "out.csv"
    flags = ("--output_file", out, "--all_scores", "--bf16", "false")
    statuses, output = run_command(ranks, "predict", trained / "run", data, *flags)
    assert statuses == [0] * ranks
    assert "truncated to 16 tokens" in output
    names, *written = read_csv(out)
    assert names == [*header, "predicted_label", "predicted_score", "score_billing", "score_bug", "score_shipping"]
    assert [row[:4] for row in written] == [list(map(str, row)) for row in rows]
    expected = plain_logits(trained / "run", [row[1] for row in rows], truncation=True, max_length=16).softmax(dim=1)
    scores = torch.tensor([list(map(float, row[5:])) for row in written])
    torch.testing.assert_close(scores, torch.cat([expected.amax(dim=1, keepdim=True), expected], dim=1))
    assert [row[4] for row in written] == [("billing", "bug", "shipping")[best] for best in expected.argmax(dim=1)]


def test_text_never_becomes_a_spreadsheet_formula(trained, tmp_path):
    texts = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", " =1", "\tx", "-3.5", "a=b"]
    data = tmp_path / "new.jsonl"
    data.write_text("".join(json.dumps({"text": text, "=name": 1}) + "\n" for text in texts))
    for name in ("out.csv", "out.jsonl"):
        run(command, trained / "run", data, "--output_file", tmp_path / name)
    header, *rows = read_csv(tmp_path / "out.csv")
    assert header[1] == "'=name"
    assert [row[0] for row in rows] == [f"'{text}" for text in texts[:6]] + texts[6:]
    assert [row["text"] for row in read_jsonl(tmp_path / "out.jsonl")] == texts


def test_plain_text_is_a_text_a_line_on_the_standard_output(trained, tmp_path):
    (tmp_path / "new.txt").write_text('Text\none, two\n"three", four\n')
    statuses, output = run_command(1, "predict", trained / "run", tmp_path / "new.txt")
    assert statuses == [0]
    rows = list(csv.reader(output[output.index("text,predicted_label") :].splitlines()))
    assert [row[0] for row in rows[1:]] == ["Text", "one, two", '"three", four']


def test_a_row_with_no_text_keeps_its_place_when_bad_rows_are_skipped(trained, tmp_path):
    data = write_csv(
        tmp_path / "new.csv", [["id", "text", "predicted_label"], [1, "a", "x"], [2, "", "y"], [3, "b", "z"]]
    )
    flags = (trained / "run", data, "--output_file", tmp_path / "out.jsonl")
    with pytest.raises(UsageError, match=r'line 3: "text" is empty'):
        run(command, *flags)
    assert list(tmp_path.iterdir()) == [data]
    run(command, *flags, "--skip_bad_rows")
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert [(row["predicted_label"], row["predicted_label_2"] is None) for row in rows] == [
        ("x", False),
        ("y", True),
        ("z", False),
    ]


def test_a_multi_label_adapter_gives_what_plain_peft_does(base, tmp_path):
    rows = [{"text": f"{'ab' * n}", "tags": ["long"] * (n > 3) + ["odd"] * (n % 2)} for n in range(1, 9)]
    data = tmp_path / "tags.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ("--use_peft", "--class_weights", "balanced", "--output_dir", tmp_path / "run")
    run(classify, "--model_name_or_path", base, "--train_file", data, *flags, *LEARNS)
    run(command, tmp_path / "run", data, "--output_file", tmp_path / "out.jsonl", "--all_scores", "--threshold", 0.4)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=2)
    inputs = AutoTokenizer.from_pretrained(base)([row["text"] for row in rows], padding=True, return_tensors="pt")
    expected = PeftModel.from_pretrained(model, tmp_path / "run")(**inputs).logits.sigmoid().tolist()
    for row, scores in zip(read_jsonl(tmp_path / "out.jsonl"), expected, strict=True):
        assert [row["score_long"], row["score_odd"]] == pytest.approx(scores, abs=1e-5)
        assert row["predicted_label"] == [name for name, s in zip(("long", "odd"), scores, strict=True) if s > 0.4]


def test_a_regressor_trained_elsewhere_gives_values_for_pairs(base, tmp_path):
    classifiers.classifier("roberta", 1, max_position_embeddings=300).save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "model")
    data = write_csv(tmp_path / "pairs.csv", [["premise", "hypothesis"], ["a", "bcd"], ["efg", "h i"]])
    run(command, tmp_path / "model", "--input_file", data, "--output_file", tmp_path / "out.jsonl")
    expected = plain_logits(tmp_path / "model", ["a", "efg"], ["bcd", "h i"])[:, 0].tolist()
    assert [row["predicted_value"] for row in read_jsonl(tmp_path / "out.jsonl")] == pytest.approx(expected, abs=1e-5)


def test_images_get_the_predictions_of_plain_timm(tmp_path):
    import timm

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models.save_for_hf(
        model, tmp_path / "model", model_config={"label_names": ["a", "b", "c"]}, safe_serialization=True
    )
    (tmp_path / "pictures").mkdir()
    images = [Image.new("RGB", (40, 30), colour) for colour in ("red", "green", "blue")]
    for number, image in enumerate(images):
        image.save(tmp_path / f"pictures/{number}.png")
    run(command, tmp_path / "model", tmp_path / "pictures", "--output_file", tmp_path / "out.jsonl")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    best = model(torch.stack([transform(image) for image in images])).softmax(dim=1).max(dim=1)
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert [row["path"] for row in rows] == [str(tmp_path / f"pictures/{number}.png") for number in range(3)]
    assert [row["predicted_label"] for row in rows] == ["abc"[number] for number in best.indices]
    assert [row["predicted_score"] for row in rows] == pytest.approx(best.values.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("RUN", "name the model and then what to label"),
        ("BASE DATA", "is not a trained classifier"),
        ("RUN missing.csv", "no such file"),
        ("RUN DATA --output_file DATA", "is also the input"),
        ("RUN DATA --output_file out.xlsx", "must be a file that ends in"),
        ("RUN DATA --threshold 0.3", "is not a multi-label model"),
        ("RUN DATA --text_columns text team", "but the model was trained on text from"),
    ],
)
def test_wrong_flags_are_refused(words, message, base, trained):
    names = {"RUN": trained / "run", "BASE": base, "DATA": trained / "test.csv"}
    with pytest.raises(UsageError, match=message):
        run(command, *(names.get(word, word) for word in words.split()))


def test_a_table_among_plain_texts_is_not_read_as_lines(trained, tmp_path):
    (tmp_path / "lines.txt").write_text("my parcel is late\n")
    with pytest.raises(UsageError, match=r"lines\.txt has one text per line, but .*test\.csv is a table"):
        run(command, trained / "run", tmp_path / "lines.txt", trained / "test.csv")
