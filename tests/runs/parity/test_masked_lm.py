"""The layout never changes a masked language model: it matches transformers' own loss on one example at a time."""

import functools
import math

import numpy as np
import pytest
import torch
import transformers

import engines
from engines.distributed import world
from engines.objectives.masked_lm.masking import Masking
from engines.objectives.masked_lm.objective import MaskedLM
from engines.trainer.fit import fit
from engines.trainer.task import Task
from tests.support import classifiers, runs, tiny
from tests.support.classifier_runs import LR, PLAIN
from tests.support.layouts import deepspeed_config
from tests.support.masked_lms import masked_lm
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights

SEED, MASK = 3, 7
ORDINARY = ~np.isin(np.arange(tiny.VOCABULARY), [MASK, classifiers.PAD])
MASKING = Masking(mask_id=MASK, is_ordinary=ORDINARY, probability=0.3)
# Nine at four a step end each epoch on a step that leaves a second rank nothing to do. One has nothing to predict.
ROWS = [{"input_ids": row["input_ids"]} for row in classifiers.rows(9)]
ROWS[1] = {"input_ids": [MASK] * 40}
VALIDATION = [{"input_ids": row["input_ids"]} for row in classifiers.rows(7, seed=1)]


def plain_loss_and_accuracy(model, examples):
    loss, hits, count = 0.0, 0, sum(len(masked.labels) for masked in examples)
    for ids, positions, originals in filter(lambda masked: len(masked.labels), examples):
        labels = torch.full((1, len(ids)), -100)
        labels[0, positions] = torch.tensor(originals)
        outputs = model(input_ids=torch.tensor(ids)[None], labels=labels)
        loss = loss + outputs.loss * len(positions) / count
        hits += int((outputs.logits.argmax(dim=2) == labels).sum())
    return loss, hits / count


def masked_rows(epoch):
    return [MASKING.for_training(row["input_ids"], SEED, epoch, number) for number, row in enumerate(ROWS)]


def plain_training(model):
    def loss_of(model, examples):
        return plain_loss_and_accuracy(model, examples)[0]

    epochs = (classifiers.plain_training(model, masked_rows(epoch), loss_of, lr=LR, epochs=1) for epoch in range(2))
    return [line for history in epochs for line in history]


def model_that_is_sometimes_right(name, **changes):
    """With a bias that is not zero, a path that loses it shows."""
    model = masked_lm(name, **changes)
    with torch.no_grad():
        model.get_output_embeddings().bias[MASKING.for_evaluation(VALIDATION[0]["input_ids"]).labels[0]] = 8.0
    return model


def train(model, folder, settings, masking=MASKING, **extras):
    """Call this on every rank."""
    own = {"output_dir": folder, "max_tokens_per_microbatch": 60, "seed": SEED}
    settings = engines.Settings(**PLAIN | own | settings)
    return fit(Task(model, MaskedLM(masking), ROWS, **extras), settings, world.launched(settings.ddp_timeout))


def train_each(cases, folder):
    results = (
        train(model_that_is_sometimes_right(name), folder / str(number), settings, eval_data=VALIDATION)
        for number, (name, settings) in enumerate(cases)
    )
    return [(result.history, result.metrics, result.model.state_dict()) for result in results]


@functools.cache
def plain_outcome(name):
    model = model_that_is_sometimes_right(name)
    curve = plain_training(model)
    loss, accuracy = plain_loss_and_accuracy(model, [MASKING.for_evaluation(row["input_ids"]) for row in VALIDATION])
    assert accuracy > 0
    return model, curve, {"eval_loss": loss.item(), "eval_perplexity": math.exp(loss.item()), "eval_accuracy": accuracy}


def assert_match_plain_pytorch(cases, *outcomes_of_ranks):
    for (name, settings), *outcomes in zip(cases, *outcomes_of_ranks, strict=True):
        print(name, settings)
        model, curve, expected = plain_outcome(name)
        for history, metrics, weights in outcomes:
            assert_same_curve(history, curve)
            assert_same_weights(weights, model.state_dict())
            assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "changes", "is_fused"),
    [
        ("bert", {}, True),
        ("xlm-roberta", {}, True),
        ("distilbert", {}, True),
        ("modernbert", {}, True),
        ("albert", {}, True),
        ("deberta_v3", {}, True),
        ("deberta_v3", {"legacy": False}, False),
    ],
)
def test_the_gradient_matches_plain_pytorch_and_the_head_sees_only_the_targets(name, changes, is_fused):
    model, objective = masked_lm(name, **changes), MaskedLM(MASKING)
    collator = objective.prepare(model, engines.Settings(seed=SEED), torch.device("cpu"), has_collator=False)
    assert objective.fuses_loss == is_fused

    def gradient_of(loss):
        gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    expected = gradient_of(plain_loss_and_accuracy(model, masked_rows(0)[:4])[0])
    batch, rows = collator.collate(ROWS[:4], range(4)), []
    first_of_head = next(child for child in model.children() if child is not model.base_model and [*child.parameters()])
    first_of_head.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:-1].numel()))
    with objective.active(model):
        found = gradient_of(objective.compute_loss(model, batch).loss / batch.targets)
    assert (found - expected).norm() < 1e-5 * expected.norm()
    assert rows == [batch.targets]


def test_a_bias_that_is_added_after_the_output_layer_rules_out_the_fused_loss():
    config = masked_lm().config.to_diff_dict() | {"model_type": "esm", "mask_token_id": MASK}
    model = transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.for_model(**config))
    with pytest.raises(engines.UsageError, match="logits of EsmForMaskedLM are not simply the result"):
        MaskedLM(MASKING).prepare(model, engines.Settings(fused_loss=True), torch.device("cpu"), has_collator=False)


def test_one_process_matches_plain_pytorch_on_every_path(tmp_path):
    cases = [("bert", {"max_tokens_per_microbatch": 8, "dataloader_num_workers": 1})]
    cases += [("distilbert", {"packing": False, "fused_loss": False}), ("bert", {"gradient_checkpointing": True})]
    assert_match_plain_pytorch(cases, train_each(cases, tmp_path))


def test_two_ranks_match_plain_pytorch(tmp_path):
    cases = [("bert", {"deepspeed": deepspeed_config(layout)}) for layout in ("ddp", "zero1", "zero2", "zero3")]
    cases += [("bert", {"tensor_parallel_size": 2}), ("bert", {"pipeline_parallel_size": 2})]
    assert_match_plain_pytorch(cases, *on_ranks(2, train_each, cases, tmp_path))


def test_a_resume_in_the_second_epoch_is_exact_with_dropout_and_refuses_other_masks(tmp_path):
    def run(folder, settings, masking=MASKING, **extras):
        train(masked_lm(hidden_dropout_prob=0.1), tmp_path / folder, {"shuffle": True} | settings, masking, **extras)

    run("whole", {})
    with pytest.raises(engines.TrainingStopped):
        run("resumed", {}, callbacks=[runs.Signal(4)])
    with pytest.raises(engines.UsageError, match=r"mlm_probability was 0\.3 and is now 0\.15"):
        run("resumed", runs.AUTO, Masking(mask_id=MASK, is_ordinary=ORDINARY))
    run("resumed", runs.AUTO)
    runs.assert_identical(tmp_path / "resumed", tmp_path / "whole")
