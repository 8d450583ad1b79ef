"""The layout never changes a classifier: packed or padded, on any ranks, it matches a plain PyTorch loop."""

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from transformers import AutoModelForSequenceClassification

import engines
from tests.support import classifiers
from tests.support.classifier_runs import LR, trained
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights

WEIGHTS = [0.2, 1.0, 5.0]


def check(ranks, layout, folder, model=("bert",), rows=None, loss=cross_entropy, extras=None, **settings):
    """Nine rows at four a step end each epoch on a step that leaves a second rank nothing to do."""
    rows = rows or classifiers.rows(9)
    arguments = (layout, model, rows, folder, {"max_tokens_per_microbatch": 64} | settings, extras or {})
    outcomes = [trained(*arguments)] if (ranks, layout) == (1, "ddp") else on_ranks(ranks, trained, *arguments)
    plain = classifiers.classifier(*model)
    expected = classifiers.plain_training(
        plain,
        rows,
        lambda model, rows: loss(classifiers.logits_alone(model, rows), classifiers.labels_of(rows)),
        lr=LR,
    )
    for history, weights in outcomes:
        assert_same_curve(history, expected)
        assert_same_weights(weights, plain.state_dict())
    assert_same_weights(AutoModelForSequenceClassification.from_pretrained(folder).state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", classifiers.CONFIGS)
@pytest.mark.parametrize("packing", [True, False], ids=["packed", "padded"])
def test_every_architecture_matches_plain_pytorch(name, packing, tmp_path):
    if name.startswith("deberta") and packing:
        with pytest.raises(engines.UsageError, match="--packing cannot be used: DebertaV2"):
            check(1, "ddp", tmp_path, (name,), packing=True)
    else:
        check(1, "ddp", tmp_path, (name,), packing=packing)


@pytest.mark.parametrize(
    ("layout", "name", "packing"),
    [
        *(("ddp", "bert", True), ("zero1", "bert", False), ("zero2", "roberta", True), ("zero3", "bert", True)),
        *(("zero3", "deberta", None), ("zero2_offload", "distilbert", True), ("zero3", "modernbert_mean", True)),
        ("zero3_offload", "llama", True),
    ],
)
def test_two_ranks_match_plain_pytorch(layout, name, packing, tmp_path):
    check(2, layout, tmp_path, (name,), packing=packing)


@pytest.mark.parametrize(("ranks", "layout"), [(1, "ddp"), (2, "zero3")])
def test_activation_checkpointing_matches_plain_pytorch(ranks, layout, tmp_path):
    check(ranks, layout, tmp_path, packing=True, gradient_checkpointing=True)


def test_pairs_keep_their_token_types_and_lose_their_padding(tmp_path):
    rows = [row | {"token_type_ids": [id_ % 2 for id_ in row["input_ids"]]} for row in classifiers.rows(9)]
    padded = [
        {key: [*row[key], 0, 0, 0] for key in ("input_ids", "token_type_ids")}
        | {"attention_mask": [1] * len(row["input_ids"]) + [0, 0, 0], "labels": row["labels"]}
        for row in rows
    ]
    check(1, "ddp", tmp_path, rows=padded, packing=True)


def test_weighted_and_smoothed_loss_is_that_of_the_whole_step(tmp_path):
    def loss(logits, labels):
        return cross_entropy(logits, labels, torch.tensor(WEIGHTS), label_smoothing=0.1)

    check(2, "zero2", tmp_path, loss=loss, extras={"class_weights": WEIGHTS, "label_smoothing": 0.1})


def test_regression_matches_plain_pytorch(tmp_path):
    """No step has one row alone: a squared error near zero has too few good digits, in plain PyTorch too."""
    rows = classifiers.rows(11, "value")
    check(2, "ddp", tmp_path, ("bert", 1), rows, lambda logits, labels: mse_loss(logits[:, 0], labels))


def test_multi_label_with_class_weights_matches_plain_pytorch(tmp_path):
    def loss(logits, labels):
        return binary_cross_entropy_with_logits(logits, labels, pos_weight=torch.tensor(WEIGHTS))

    check(2, "ddp", tmp_path, rows=classifiers.rows(9, "multi"), loss=loss, extras={"class_weights": WEIGHTS})


def focal(logits, labels):
    losses = cross_entropy(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def focal_loss_fn(outputs, labels, model):
    return focal(outputs.logits, labels)


def weighted_loss_fn(outputs, labels, model):
    weights = torch.tensor(WEIGHTS)
    return cross_entropy(outputs.logits, labels, weights, reduction="sum"), weights[labels].sum()


@pytest.mark.parametrize(
    ("loss_fn", "loss"),
    [(focal_loss_fn, focal), (weighted_loss_fn, torch.nn.CrossEntropyLoss(torch.tensor(WEIGHTS)))],
    ids=["mean", "sum and count"],
)
def test_a_callers_loss_matches_plain_pytorch(loss_fn, loss, tmp_path):
    check(2, "zero2", tmp_path, loss=loss, extras={"loss_fn": loss_fn})
