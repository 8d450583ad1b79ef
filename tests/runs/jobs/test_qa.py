"""`finetune qa` from end to end: it trains as plain PyTorch does, and answers as plain transformers does."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForQuestionAnswering
from torchmetrics.functional.text import squad
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from tests.support import classifiers, runs
from tests.support.job_runs import LAYOUTS, evaluation, layout_flags, run, run_all
from tests.support.parity import LR, PLAIN
from tests.support.questions import ROWS, character_tokenizer, plain_windows, write_rows
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights

MAX_LENGTH, STRIDE, MAX_ANSWER_LENGTH, BATCH = 40, 12, 6, 7
WINDOWS = [window for row in ROWS for window, _ in plain_windows(character_tokenizer(), row, MAX_LENGTH, STRIDE)]


def training(base, folder, **changes):
    data = base.parent / "rows.jsonl"
    flags = PLAIN | {"model_name_or_path": base, "train_file": data, "validation_file": data, "output_dir": folder}
    flags |= {"max_seq_length": MAX_LENGTH, "doc_stride": STRIDE, "max_answer_length": MAX_ANSWER_LENGTH}
    flags |= {"global_batch_size": BATCH, "num_train_epochs": 1, "max_tokens_per_microbatch": 100, "bf16": False}
    return ["qa", *(word for name, value in (flags | changes).items() for word in (f"--{name}", value))]


def save_base(folder, name):
    """It has a head already, so that plain PyTorch starts from the same one. Packed rows outgrow its positions."""
    config = classifiers.classifier(name, 2, max_position_embeddings=300 if "roberta" in name else 64).config
    AutoModelForQuestionAnswering.from_config(config).save_pretrained(folder / name)
    tokenizer = character_tokenizer()
    if name != "bert":
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder / name)
    write_rows(folder / "rows.jsonl", ROWS)
    return folder / name


def outputs(model, window):
    keys = [key for key in window if key != "token_type_ids" or model.config.model_type == "bert"]
    return model(**{key: torch.tensor([window[key]]) for key in keys})


def plain_training(base):
    def loss_of(model, windows):
        return torch.stack([outputs(model, window).loss for window in windows]).mean()

    model = AutoModelForQuestionAnswering.from_pretrained(base)
    return classifiers.plain_training(model, WINDOWS, loss_of, lr=LR, batch_size=BATCH, epochs=1), model.eval()


@torch.no_grad()
def plain_spans(model, row):
    """Every span's score and text, from the best, and the null score."""
    spans, nulls = [], []
    for window, offsets in plain_windows(character_tokenizer(), row, MAX_LENGTH, STRIDE):
        output = outputs(model, window)
        starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
        nulls.append(starts[0] + ends[0])
        inside = [place for place, span in enumerate(offsets) if span]
        pairs = [(first, last) for first in inside for last in inside if 0 <= last - first < MAX_ANSWER_LENGTH]
        spans += [(starts[i] + ends[j], row["context"][offsets[i][0] : offsets[j][1]]) for i, j in pairs]
    return sorted(spans, reverse=True), min(nulls)


def plain_answer(model, row, threshold):
    ((score, text), *_), null = plain_spans(model, row)
    return "" if null - score > threshold else text


def written(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def predicted(model, folder, *flags):
    questions = write_rows(folder / "open.jsonl", [{key: row[key] for key in ("question", "context")} for row in ROWS])
    run("predict", model, questions, "--output_file", folder / "answers.jsonl", "--bf16", "false", *flags)
    return [json.loads(line) for line in (folder / "answers.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("qa"), "bert")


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
    history, model = plain
    folder = on_two_ranks / layout
    assert_same_curve(runs.history(folder), history)
    assert_same_weights(AutoModelForQuestionAnswering.from_pretrained(folder).state_dict(), model.state_dict())
    assert evaluation(folder) == pytest.approx(evaluation(trained), abs=1e-4)
    assert written(folder, "eval_predictions") == written(trained, "eval_predictions")


def test_the_n_best_answers_and_the_null_odds_are_those_of_plain_transformers(trained, plain):
    n_best, odds = written(trained, "eval_nbest_predictions"), written(trained, "eval_null_odds")
    for number, row in enumerate(ROWS, 1):
        spans, null = plain_spans(plain[1], row)
        listed = sorted([*spans, (null, "")], reverse=True)[:20]
        scores, texts = zip(*listed, *([] if (null, "") in listed else [(null, "")]), strict=True)
        own = n_best[str(number)]
        assert sorted(each["text"] for each in own) == sorted(texts)
        assert [each["start_logit"] + each["end_logit"] for each in own] == pytest.approx(scores, abs=1e-4)
        assert [each["probability"] for each in own] == pytest.approx(torch.tensor(scores).softmax(0), abs=1e-4)
        assert odds[str(number)] == pytest.approx(null - spans[0][0], abs=1e-4)


@pytest.mark.parametrize("name", ["modernbert", "deberta_v3", "roberta", "llama"])
def test_other_families_match_plain_pytorch_whether_packed_or_padded(name, tmp_path):
    base = save_base(tmp_path, name)
    run(*training(base, tmp_path / "run"))
    assert_same_curve(runs.history(tmp_path / "run"), plain_training(base)[0])


def test_a_resumed_run_is_identical(trained, base, tmp_path):
    shutil.copytree(trained / "checkpoint-1", tmp_path / "run/checkpoint-1")
    run(*training(base, tmp_path / "run", save_steps=1, resume_from_checkpoint="auto"))
    assert_same_weights(runs.weights(tmp_path / "run"), runs.weights(trained), tolerance=0)
    assert evaluation(tmp_path / "run") == evaluation(trained)
    assert written(tmp_path / "run", "eval_nbest_predictions") == written(trained, "eval_nbest_predictions")


def test_answers_and_scores_are_those_of_plain_transformers(trained, plain, tmp_path):
    _, model = plain
    with torch.no_grad():
        loss = torch.stack([outputs(model, window).loss for window in WINDOWS]).mean().item()
    assert evaluation(trained)["eval_loss"] == pytest.approx(loss, rel=1e-5)
    rows = predicted(trained, tmp_path)
    assert [row["predicted_answer"] for row in rows] == [plain_answer(model, row, 0) for row in ROWS]

    # Against references that the model gets partly right, at a threshold that withholds half of the answers.
    threshold = sum(sorted(row["null_score_diff"] for row in rows)[2:4]) / 2
    answers = [plain_answer(model, row, threshold) for row in ROWS]
    rows = predicted(trained, tmp_path, f"--null_score_diff_threshold={threshold}")
    assert [row["predicted_answer"] for row in rows] == answers
    assert all(row["context"].startswith(row["predicted_answer"], row["predicted_start"]) for row in rows)
    texts = [[*row["answers"]["text"], f"{answer} x"][:2] for row, answer in zip(ROWS, answers, strict=True)]
    texts = [own if len(own) == 2 else [] for own in texts]
    data = write_rows(
        tmp_path / "rows.jsonl", [ROWS[n] | {"answers": own, "id": f"q{n}"} for n, own in enumerate(texts)]
    )
    flags = ["--do_eval", "--version_2_with_negative", "--n_best_size", 3, f"--null_score_diff_threshold={threshold}"]
    flags += ["--do_predict", "--test_file", data, "--bf16", "false", "--output_dir", tmp_path / "e"]
    run("qa", "--model_name_or_path", trained, "--validation_file", data, *flags)
    for name in ("eval", "predict"):
        assert written(tmp_path / "e", f"{name}_predictions") == {f"q{n}": answer for n, answer in enumerate(answers)}
        assert set(map(len, written(tmp_path / "e", f"{name}_nbest_predictions").values())) <= {3, 4}
    expected = squad(
        [{"prediction_text": answer, "id": str(n)} for n, answer in enumerate(answers)],
        [{"answers": {"text": own or [""]}, "id": str(n)} for n, own in enumerate(texts)],
    )
    metrics = evaluation(tmp_path / "e")
    assert 0 < metrics["eval_f1"] < 100
    assert [metrics[f"eval_{name}"] for name in expected] == pytest.approx(list(map(float, expected.values())))
    assert (metrics["eval_total"], metrics["eval_NoAns_total"], metrics["eval_samples"]) == (6, 2, len(WINDOWS))


def test_an_adapter_on_a_mixture_answers_alike_in_peft_and_merged(tmp_path):
    classifiers.classifier("bert").save_pretrained(tmp_path / "classifier")
    character_tokenizer().save_pretrained(tmp_path / "classifier")
    files = [write_rows(tmp_path / name, rows) for name, rows in (("rows.jsonl", ROWS[:3]), ("more.jsonl", ROWS[3:]))]
    words = training(tmp_path / "classifier", tmp_path / "run", use_peft=True, metric_for_best_model="f1")
    run(*words, "--train_file", files[1], "--train_weights", 2, 1, "--validation_file", files[1])
    assert evaluation(tmp_path / "run").keys() >= {"eval_rows_loss", "eval_more_loss"}
    assert evaluation(tmp_path / "run")["eval_total"] == len(written(tmp_path / "run", "eval_predictions")) == len(ROWS)
    run("export", tmp_path / "run", "--merge", "--output_dir", tmp_path / "merged")
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").cls_token == "[CLS]"
    rows = predicted(tmp_path / "run", tmp_path, "--null_score_diff_threshold", 100)
    # peft's wrapper would drop the token types.
    adapted = AutoPeftModelForQuestionAnswering.from_pretrained(tmp_path / "run", num_labels=2).get_base_model()
    for model in (adapted.eval(), AutoModelForQuestionAnswering.from_pretrained(tmp_path / "merged")):
        assert [row["predicted_answer"] for row in rows] == [plain_answer(model, row, 100) for row in ROWS]


def test_inspect_shows_answers_in_place_and_prints_the_windows(base, capsys):
    words = ["--model_name_or_path", base, "--train_file", base.parent / "rows.jsonl", "--max_length", MAX_LENGTH]
    run("inspect", "qa", *words, "--doc_stride", STRIDE)
    output = capsys.readouterr().out
    assert "[SEP] [[A ##d ##a]]" in output
    assert f"Train: 6 questions in {len(WINDOWS)} windows" in output
    assert "Unanswerable: 2 of 6 questions" in output
    run("inspect", "qa", *words, "--doc_stride", STRIDE, "--json")
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert [{key: line[key] for key in WINDOWS[0]} for line in lines] == WINDOWS
