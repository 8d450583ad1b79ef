"""The layout never changes a reward model: packed or padded, on any ranks, it matches a plain PyTorch loop."""

import pytest
import torch
from torch.nn.functional import softplus
from transformers import AutoConfig, AutoModelForSequenceClassification

import engines
from engines.distributed import world
from engines.objectives.reward import Reward
from engines.trainer.fit import fit
from engines.trainer.task import Task
from tests.support import classifiers, runs
from tests.support.classifier_runs import LR, PLAIN
from tests.support.layouts import deepspeed_config
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights

CENTERING = 0.1
ZERO3 = {"deepspeed": deepspeed_config("zero3")}


def pairs(count=9, seed=0):
    """Nine pairs at four a step end each epoch on a step that leaves a second rank nothing to do."""
    texts = [row["input_ids"] for row in classifiers.rows(2 * count, seed=seed)]
    made = [{"chosen_ids": texts[2 * number], "rejected_ids": texts[2 * number + 1]} for number in range(count)]
    return [pair | {"margin": number / 4} if number % 2 else pair for number, pair in enumerate(made)]


def plain_rewards(model, rows):
    """Each text in a forward pass of its own."""
    texts = [{"input_ids": row[key]} for key in ("chosen_ids", "rejected_ids") for row in rows]
    return classifiers.logits_alone(model, texts)[:, 0].chunk(2)


def plain_loss(model, rows):
    chosen, rejected = plain_rewards(model, rows)
    margins = torch.tensor([row.get("margin", 0.0) for row in rows])
    return softplus(rejected + margins - chosen).mean() + CENTERING * ((chosen + rejected) ** 2).mean()


@torch.no_grad()
def plain_metrics(model, rows):
    chosen, rejected = (rewards.tolist() for rewards in plain_rewards(model, rows))
    return {
        "loss": plain_loss(model, rows).item(),
        "accuracy": sum(good > bad for good, bad in zip(chosen, rejected, strict=True)) / len(rows),
        "margin": (sum(chosen) - sum(rejected)) / len(rows),
        "min_reward": min(chosen + rejected),
        "mean_reward": sum(chosen + rejected) / (2 * len(rows)),
        "max_reward": max(chosen + rejected),
    }


def train(model, folder, settings, rows=None, objective=None, **extras):
    """Call this on every rank."""
    settings = engines.Settings(**PLAIN | {"output_dir": folder, "max_tokens_per_microbatch": 80} | settings)
    task = Task(model, objective or Reward(center_rewards_coefficient=CENTERING), rows or pairs(), **extras)
    return fit(task, settings, world.launched(settings.ddp_timeout))


def train_each(cases, folder):
    results = (
        train(classifiers.classifier(name, 1), folder / str(number), settings, eval_data=pairs(5, seed=1))
        for number, (name, settings) in enumerate(cases)
    )
    return [(result.history, result.metrics, result.model.state_dict()) for result in results]


def assert_match_plain_pytorch(cases, outcomes):
    for (name, settings), (history, metrics, weights) in zip(cases, outcomes, strict=True):
        print(name, settings)
        model = classifiers.classifier(name, 1)
        first_step = plain_metrics(model, pairs()[:4])
        assert {key: history[0][key] for key in first_step} == pytest.approx(first_step, abs=1e-5)
        assert_same_curve(history, classifiers.plain_training(model, pairs(), plain_loss, lr=LR))
        assert_same_weights(weights, model.state_dict())
        validation = plain_metrics(model, pairs(5, seed=1))
        assert {key: metrics[f"eval_{key}"] for key in validation} == pytest.approx(validation, abs=1e-5)


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize("packing", [True, False], ids=["packed", "padded"])
def test_the_gradient_matches_plain_pytorch(name, packing, tmp_path):
    """One step of SGD at a learning rate of 1 subtracts the gradient from the weights."""
    settings = {"packing": packing, "max_steps": 1, "learning_rate": 1.0}
    trained = train(classifiers.classifier(name, 1), tmp_path, settings).model.state_dict()
    model = classifiers.classifier(name, 1)
    plain_loss(model, pairs()[:4]).backward()
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    found = torch.cat([(weight - trained[key]).flatten() for key, weight in model.named_parameters()])
    assert (found - expected).norm() < 1e-5 * expected.norm()


def test_one_process_matches_plain_pytorch_at_any_micro_batch_size(tmp_path):
    """DeBERTa fails the check for packing, and is padded."""
    cases = [("llama", {"max_tokens_per_microbatch": 8}), ("llama", {"max_tokens_per_microbatch": 999})]
    cases += [("deberta", {})]
    assert_match_plain_pytorch(cases, train_each(cases, tmp_path))


def test_two_ranks_match_plain_pytorch(tmp_path):
    cases = [("bert", {}), ("llama", ZERO3), ("llama", {"tensor_parallel_size": 2})]
    for outcomes in on_ranks(2, train_each, cases, tmp_path):
        assert_match_plain_pytorch(cases, outcomes)


def resume(folder, settings):
    train(classifiers.classifier("llama", 1), folder, runs.AUTO | settings)


def test_a_run_resumes_on_another_layout(tmp_path):
    with pytest.raises(engines.TrainingStopped):
        train(classifiers.classifier("llama", 1), tmp_path, {}, callbacks=[runs.Signal(2)])
    with pytest.raises(engines.UsageError, match=r"center_rewards_coefficient was 0\.1 and is now 0\.0"):
        train(classifiers.classifier("llama", 1), tmp_path, runs.AUTO, objective=Reward())
    on_ranks(2, resume, tmp_path, {"pipeline_parallel_size": 2})
    model = classifiers.classifier("llama", 1)
    assert_same_curve(runs.history(tmp_path), classifiers.plain_training(model, pairs(), plain_loss, lr=LR))
    assert_same_weights(runs.weights(tmp_path), model.state_dict())


@pytest.mark.parametrize("disable_dropout", [True, False])
def test_dropout_is_off_unless_asked_for_and_stays_in_the_saved_config(disable_dropout, tmp_path):
    model = classifiers.classifier("bert", 1, hidden_dropout_prob=0.5, attention_probs_dropout_prob=0.5)
    expected = plain_loss(model.eval(), pairs()[:4]).item()
    objective = Reward(center_rewards_coefficient=CENTERING, disable_dropout=disable_dropout)
    result = train(model, tmp_path, {"max_steps": 1}, objective=objective)
    assert (result.history[0]["loss"] == pytest.approx(expected, rel=1e-5)) == disable_dropout
    assert type(model.config).from_pretrained(tmp_path).hidden_dropout_prob == 0.5


def test_a_tie_counts_as_wrong():
    assert Reward().step_metrics(torch.tensor([[1.0, 1.0], [2.0, 1.0]]))["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("labels", "rows", "settings", "message"),
    [
        (2, None, {}, "has 2 outputs, but a reward model has one"),
        (1, [{"chosen_ids": [1]}], {}, "must be a dict with `chosen_ids` and `rejected_ids`"),
        (1, [{"chosen_ids": [1], "rejected_ids": [999]}], {}, "example 0 has token 999"),
        (1, [{"chosen_ids": [1], "rejected_ids": [2], "margin": torch.nan}], {}, "the margin of example 0 is nan"),
        (1, None, {"activation_compression": "delta"}, "delta needs one text for each example"),
    ],
)
def test_what_cannot_train_is_refused(labels, rows, settings, message, tmp_path):
    with pytest.raises(engines.UsageError, match=message):
        train(classifiers.classifier("llama", labels), tmp_path, settings, rows)


def test_a_model_whose_score_changes_with_padding_is_refused(tmp_path):
    config = classifiers.classifier("bert", 1).config.to_diff_dict() | {"model_type": "convbert", "embedding_size": 32}
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(**config))
    with pytest.raises(engines.UsageError, match="ConvBertForSequenceClassification cannot be a reward model"):
        train(model, tmp_path, {})
