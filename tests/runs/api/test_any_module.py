"""`train`, `train_dist` and `evaluate` on any module, with examples in each form that they take."""

import copy
import logging

import pytest
import torch
from scipy import stats
from sklearn import metrics
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import engines
from tests.support import classifiers, tiny
from tests.support.classifier_runs import LR, PLAIN
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights

X = torch.randn(9, 5, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([0, 2, 1, 1, 0, 2, 2, 1, 0])
PAIRS = list(zip(X, Y.tolist(), strict=True))
FP32 = engines.Settings(bf16=False)


class Net(nn.Module):
    def __init__(self, outputs=3, norm=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(5, 8), norm(8), nn.Tanh(), nn.Linear(8, outputs))

    def forward(self, x, shift=0):
        return self.layers(x + shift)


def settings(folder, **changes):
    return engines.Settings(output_dir=folder, **PLAIN | changes)


def collate_by_hand(pairs):
    return torch.stack([x for x, _ in pairs]), torch.tensor([y for _, y in pairs])


FORMS = {
    "pairs": PAIRS,
    "tensors": TensorDataset(X, Y),
    "numpy": [(x.double().numpy(), y) for x, y in zip(X, Y.numpy(), strict=True)],
    "labels in a column": TensorDataset(X, Y[:, None]),
    "two inputs": [(x / 2, x / 2, y) for x, y in PAIRS],
    "dicts": [{"x": x.tolist(), "id": "unused", "label": y} for x, y in PAIRS],
    "any name": [{"features": x, "labels": y} for x, y in PAIRS],
    "dict and label": [({"x": x}, y) for x, y in PAIRS],
    "loader": DataLoader(PAIRS, batch_size=4),
    "collator": DataLoader(PAIRS, batch_size=4, collate_fn=collate_by_hand),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_example_matches_plain_pytorch(form, tmp_path):
    model, plain = Net(), Net()
    result = engines.train(model, FORMS[form], settings(tmp_path))

    def loss_of(model, pairs):
        inputs, labels = collate_by_hand(pairs)
        return cross_entropy(model(inputs), labels)

    assert_same_curve(result.history, classifiers.plain_training(plain, PAIRS, loss_of, lr=LR))
    assert result.model is model
    assert_same_weights(model.state_dict(), plain.state_dict())


def test_a_module_of_ones_own_gets_padded_tokens_and_a_mask(tmp_path):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = classifiers.classifier()

        def forward(self, input_ids, attention_mask):
            return self.bert(input_ids, attention_mask).logits

    rows = classifiers.rows(9)
    expected = cross_entropy(classifiers.logits_alone(classifiers.classifier(), rows), classifiers.labels_of(rows))
    assert engines.evaluate(Wrapper(), rows, FP32)["eval_loss"] == pytest.approx(expected.item(), rel=1e-6)


def test_batch_norm_bears_a_step_of_one_example(tmp_path):
    model, plain = Net(norm=nn.BatchNorm1d), Net(norm=nn.BatchNorm1d)

    def loss_of(model, pairs):
        inputs, labels = collate_by_hand(pairs)
        return cross_entropy(model.train(len(pairs) > 1)(inputs), labels)

    result = engines.train(model, PAIRS, settings(tmp_path))
    assert_same_curve(result.history, classifiers.plain_training(plain, PAIRS, loss_of, lr=LR))
    assert_same_weights(model.state_dict(), plain.state_dict())


def bf16_under_zero(folder):
    return engines.train_dist(Net(), PAIRS, settings(folder, bf16=True, deepspeed="zero2")).history[0]["loss"]


def test_float_inputs_follow_the_weights_into_bf16(tmp_path):
    expected = cross_entropy(Net()(X[:4]), Y[:4]).item()
    assert on_ranks(2, bf16_under_zero, tmp_path) == pytest.approx([expected] * 2, rel=0.02)


CASES = {"two": ("single", 2), "seven": ("single", 7), "multi": ("multi", 3), "value": ("value", 1)}


def all_scores(deepspeed):
    settings = engines.Settings(bf16=False, deepspeed=deepspeed)
    return {
        name: engines.evaluate(classifiers.classifier("bert", classes, initializer_range=0.5), _rows(name), settings)
        for name, (_, classes) in CASES.items()
    }


def _rows(case):
    # Just over a step of evaluation on two ranks, so that the last one leaves a rank with nothing.
    return classifiers.rows(129, *CASES[case])


@pytest.fixture(scope="module")
def scores():
    return [all_scores(None), *on_ranks(2, all_scores, None)]


def labels_and_logits(case):
    with torch.no_grad():
        logits = classifiers.logits_alone(
            classifiers.classifier("bert", CASES[case][1], initializer_range=0.5), _rows(case)
        )
    return classifiers.labels_of(_rows(case)), logits


def assert_scores(scores, case, expected):
    for reported in scores:
        assert reported[case]["eval_samples"] == 129
        assert {name: reported[case][f"eval_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("case", "average"), [("two", "binary"), ("seven", "macro")])
def test_class_metrics_agree_with_scikit_learn_on_one_rank_and_two(scores, case, average):
    truth, logits = labels_and_logits(case)
    predicted = logits.argmax(dim=1)
    assert len(predicted.unique()) > 1
    rates = metrics.precision_recall_fscore_support(truth, predicted, average=average, zero_division=0)
    expected = dict(zip(("precision", "recall", "f1"), rates, strict=False))
    expected |= {"loss": cross_entropy(logits, truth).item(), "accuracy": metrics.accuracy_score(truth, predicted)}
    expected |= {"matthews_correlation": metrics.matthews_corrcoef(truth, predicted)}
    if case == "seven":
        expected["top5_accuracy"] = metrics.top_k_accuracy_score(truth, logits, k=5)
    assert_scores(scores, case, expected)

    names = [f"LABEL_{number}" for number in range(logits.shape[1])]
    report = metrics.classification_report(truth, predicted, target_names=names, output_dict=True, zero_division=0)
    for reported in scores:
        confusion, per_class = reported[case]["eval_confusion_matrix"], reported[case]["eval_per_class"]
        matrix = [[confusion[actual].get(guess, 0) for guess in names] for actual in names]
        assert matrix == metrics.confusion_matrix(truth, predicted).tolist()
        assert [list(per_class[name].values()) for name in names] == [list(report[name].values()) for name in names]


def test_multi_label_metrics_agree_with_scikit_learn_on_one_rank_and_two(scores):
    truth, logits = labels_and_logits("multi")
    expected = {
        "accuracy": metrics.accuracy_score(truth, logits > 0),
        "f1": metrics.f1_score(truth, logits > 0, average="macro"),
        "micro_f1": metrics.f1_score(truth, logits > 0, average="micro"),
    }
    assert_scores(scores, "multi", expected)


def test_regression_metrics_agree_with_scipy_on_one_rank_and_two(scores):
    truth, logits = labels_and_logits("value")
    expected = {"pearson": stats.pearsonr(truth, logits[:, 0])[0], "spearmanr": stats.spearmanr(truth, logits[:, 0])[0]}
    expected |= {"mse": metrics.mean_squared_error(truth, logits), "mae": metrics.mean_absolute_error(truth, logits)}
    assert_scores(scores, "value", expected | {"loss": expected["mse"]})


def test_evaluate_tells_a_language_model_from_a_classifier():
    assert "eval_perplexity" in engines.evaluate(tiny.causal_lm(), tiny.rows(3), FP32)
    assert "eval_accuracy" in engines.evaluate(classifiers.classifier("llama"), classifiers.rows(3), FP32)
    with pytest.raises(engines.UsageError, match="AutoModelForSequenceClassification"):
        engines.evaluate(tiny.causal_lm(), classifiers.rows(3), FP32)


def test_the_validation_loss_is_neither_weighted_nor_smoothed(tmp_path):
    shaped = {"class_weights": [1, 2, 9], "label_smoothing": 0.3}
    result = engines.train(Net(), PAIRS, settings(tmp_path), eval_data=PAIRS, **shaped)
    assert result.metrics["eval_loss"] == pytest.approx(cross_entropy(result.model(X), Y).item(), rel=1e-6)


def test_a_callers_loss_may_serve_a_task_with_no_metrics():
    def loss_fn(outputs, labels, model):
        return (outputs - labels[:, :3]).abs().mean()

    reported = engines.evaluate(Net(), TensorDataset(X, X), FP32, loss_fn=loss_fn)
    assert reported == {"eval_loss": pytest.approx(loss_fn(Net()(X), X, None).item()), "eval_samples": 9}


@pytest.mark.parametrize("change", [{"class_weights": [1, 1, 2]}, {"label_smoothing": 0.1}], ids=str)
def test_a_resume_notices_another_loss(change, tmp_path):
    engines.train(Net(), PAIRS, settings(tmp_path, save_steps=3))
    again = settings(tmp_path, save_steps=3, resume_from_checkpoint=tmp_path / "checkpoint-3")
    with pytest.raises(engines.UsageError, match=f"{next(iter(change))} was"):
        engines.train(Net(), PAIRS, again, **change)


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        ([*PAIRS[:3], (X[0], 3)], {}, "label of example 3 is 3, but classes are numbered from 0 to 2"),
        ([*PAIRS[:3], (X[0], -100)], {"class_weights": [1, 1, 1]}, "label of example 3 is -100"),
        ([(X[0], "cat")], {}, "Give classes by their numbers"),
        ([(X[0], 0.5)], {}, "has 1 value, but the model has 3 outputs"),
        ([(X[0], [0.0, 2.5, 1.0])], {}, "has 2.5, where multi-label data has 0 or 1"),
        ([{"x": X[0]}], {}, "example 0 has no label"),
        ([{"text": "a", "label": 0}], {}, "texts must be tokenised first"),
        (list(X), {}, r"must be \(x, y\) or a dict"),
        ([(X[0], 0), (X[0, :4], 1)], {}, "cannot be stacked"),
        (PAIRS, {"class_weights": [1, 2]}, "numbered from 0 to 1"),
        ([(X[0], 0)], {"class_weights": [1, 2]}, "2 class weights for 3 classes"),
        (PAIRS, {"class_weights": [1, -2, 1]}, "not negative"),
        (PAIRS, {"class_weights": [1, 1, 1], "loss_fn": print}, "Pass only one"),
        (PAIRS, {"problem_type": "ranking"}, "problem_type must be one of"),
    ],
)
def test_wrong_examples_and_keywords_are_refused(data, keywords, message, tmp_path):
    with pytest.raises(engines.UsageError, match=message):
        engines.train(Net(), data, settings(tmp_path), **keywords)


def test_a_decoder_with_no_padding_token_is_refused():
    with pytest.raises(engines.UsageError, match=r"Set config\.pad_token_id"):
        engines.evaluate(classifiers.classifier("llama", pad_token_id=None), classifiers.rows(3), FP32)


def test_a_head_that_reads_every_token_is_not_packed(caplog):
    class MeanHead(nn.Linear):
        def forward(self, states):
            return super().forward(states.mean(dim=1))

    model, rows = classifiers.classifier("roberta"), classifiers.rows(1) * 3
    model.classifier = MeanHead(32, 3)
    expected = cross_entropy(classifiers.logits_alone(copy.deepcopy(model), rows), classifiers.labels_of(rows))
    with caplog.at_level(logging.WARNING):
        assert engines.evaluate(model, rows, FP32)["eval_loss"] == pytest.approx(expected.item(), rel=1e-6)
    assert "the model holds a MeanHead" in caplog.text


def test_a_replaced_head_decides_the_number_of_classes():
    model = classifiers.classifier("bert", 2)
    model.classifier = nn.Linear(32, 7)
    assert len(engines.evaluate(model, classifiers.rows(9, classes=7), FP32)["eval_per_class"]) == 7
