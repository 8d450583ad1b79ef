"""`compute_metrics` is given what the Trainer would give it, on every layout, and can choose the best model."""

import numpy as np
import pytest
import torch
from sklearn.metrics import matthews_corrcoef

import engines
from engines.system import memory
from engines.trainer import evaluator
from tests.support import classifiers, tiny
from tests.support.ranks import on_ranks

FP32 = engines.Settings(bf16=False)
LAYOUTS = {
    "ddp": {},
    "zero3": {"deepspeed": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}},
    "padded": {"packing": False},
    "tensor": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
}


def given_on_each_layout():
    given = {}
    for name, layout in LAYOUTS.items():

        def keep(prediction, name=name):
            given[name] = tuple(prediction)
            return {}

        settings = engines.Settings(bf16=False, max_tokens_per_microbatch=64, **layout)
        engines.evaluate(tiny.causal_lm(), tiny.rows(7), settings, compute_metrics=keep)
    return given


def test_a_language_models_logits_and_labels_come_in_order_on_every_layout():
    model, rows = tiny.causal_lm(), tiny.rows(7)
    logits, labels = np.full((7, 60, tiny.VOCABULARY), -100, np.float32), np.full((7, 60), -100)
    for number, row in enumerate(rows):
        length = len(row["input_ids"])
        logits[number, :length] = model(torch.tensor([row["input_ids"]])).logits[0].detach()
        labels[number, 1:length] = row["labels"][1:]
    for given in on_ranks(2, given_on_each_layout):
        assert given.keys() == LAYOUTS.keys()
        for name, (predictions, label_ids) in given.items():
            np.testing.assert_allclose(predictions, logits, atol=1e-5, err_msg=name)
            np.testing.assert_array_equal(label_ids, labels, err_msg=name)


def test_logits_can_be_reduced_before_they_are_kept():
    model, rows = tiny.causal_lm(), tiny.rows(7)
    scores = engines.evaluate(
        model,
        rows,
        FP32,
        compute_metrics=lambda given: {"total": given.predictions[given.predictions >= 0].sum()},
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
    )
    assert scores["eval_total"] == sum(int(model(torch.tensor([r["input_ids"]])).logits.argmax(-1).sum()) for r in rows)


def test_logits_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr(evaluator, "memory_info", lambda device: memory.MemoryInfo(10**5, 10**5))
    with pytest.raises(engines.UsageError, match="preprocess_logits_for_metrics"):
        engines.evaluate(tiny.causal_lm(), tiny.rows(7), FP32, compute_metrics=lambda given: {})


def mcc(given):
    logits, labels = given
    return {"mcc": matthews_corrcoef(labels, logits.argmax(-1)), "eval_mean": logits.mean(), "rows": labels}


def trained(folder, compute_metrics, **changes):
    choices = {"max_steps": 6, "eval_steps": 1, "global_batch_size": 4, "learning_rate": 0.02, "bf16": False}
    rows, settings = classifiers.rows(12), engines.Settings(output_dir=folder, **choices | changes)
    data = {"eval_data": rows, "test_data": rows}
    return engines.train(classifiers.classifier(), rows, settings, compute_metrics=compute_metrics, **data)


def test_the_values_are_logged_and_choose_the_best_model(tmp_path):
    result = trained(tmp_path, mcc, metric_for_best_model="mcc", load_best_model_at_end=True)
    curve, rows = [line["eval_mcc"] for line in result.history if "eval_mcc" in line], classifiers.rows(12)
    logits = classifiers.logits_alone(result.model.eval(), rows).detach()
    assert len(curve) == 6 and max(curve) > curve[-1]
    assert result.metrics["best_step"] == 1 + curve.index(max(curve))
    assert result.metrics["test_mcc"] == max(curve) == matthews_corrcoef(classifiers.labels_of(rows), logits.argmax(-1))
    assert result.metrics["eval_mean"] == pytest.approx(logits.mean().item(), abs=1e-5)
    assert result.metrics["eval_rows"] == classifiers.labels_of(rows).tolist()


def test_an_error_rate_keeps_the_model_with_the_lowest(tmp_path, caplog):
    caplog.set_level("INFO", "engines")
    rates = iter([0.5, 0.1, 0.9, 0.0])
    result = trained(tmp_path, lambda _: {"error_rate": next(rates)}, metric_for_best_model="error_rate", max_steps=3)
    assert (result.metrics["best_step"], result.metrics["best_metric"]) == (2, 0.1)
    assert "the best model has the lowest eval_error_rate" in caplog.text


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda given: 1 / 0, "ZeroDivisionError"),
        (lambda given: 0.5, "a dict"),
        (lambda given: {}, "no eval_mcc"),
    ],
)
def test_a_mistake_in_the_metrics_loses_no_step(mistake, cause, tmp_path):
    choices = {"metric_for_best_model": "mcc", "eval_steps": 4, "resume_from_checkpoint": "auto"}
    with pytest.raises(engines.UsageError, match=cause):
        trained(tmp_path / "mended", mistake, **choices)
    assert (tmp_path / "mended" / "checkpoint-4").is_dir()
    assert trained(tmp_path / "mended", mcc, **choices).history == trained(tmp_path / "whole", mcc, **choices).history
