"""Tiny models of each family under model parallelism, beside a plain PyTorch loop.

A test gives its ranks several runs at once, since starting them costs more than a run does.
"""

from dataclasses import dataclass, field

import torch

import engines
from tests.support import classifiers, reference, tiny
from tests.support.layouts import deepspeed_config
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights

# Adam would hide a constant error in the gradient's scale.
LR = 0.05
PLAIN = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "shuffle": False, "save_steps": 0}
PLAIN |= {"global_batch_size": 4, "num_train_epochs": 2, "max_grad_norm": 0, "max_tokens_per_microbatch": 40}
PLAIN |= {"bf16": False}
CLIPPED = {"max_grad_norm": 0.3}
PADDED = {"packing": False, "fused_loss": False}
TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
SEQUENCE = {"sequence_parallel_size": 2}


def zero(layout):
    return {"deepspeed": deepspeed_config(layout)}


@dataclass
class Case:
    """`name` is that of a tiny language model, or, after "classify ", of a tiny classifier."""

    name: str
    settings: dict
    changes: dict = field(default_factory=dict)

    @property
    def classifies(self):
        return self.name.startswith("classify ")

    def model(self):
        build = classifiers.classifier if self.classifies else tiny.causal_lm
        return build(self.name.removeprefix("classify "), **self.changes)

    def rows(self, count=10, seed=0):
        return (classifiers if self.classifies else tiny).rows(count, seed=seed)

    def train(self, folder, model=None, **extras):
        """Call this on every rank. Ten rows at four a step end each epoch on a short step."""
        settings = engines.Settings(**PLAIN | {"output_dir": folder} | self.settings)
        train = engines.train_dist if self.classifies else engines.train_clm_dist
        train = engines.train_clm_ds if settings.deepspeed and not self.classifies else train
        return train(model or self.model(), self.rows(), settings, **extras)

    def loss(self, model, rows):
        if self.classifies:
            return torch.nn.functional.cross_entropy(classifiers.logits_alone(model, rows), classifiers.labels_of(rows))
        return torch.cat([reference.token_losses(model, row) for row in rows]).mean()

    def expected(self, model=None):
        model, max_norm = model or self.model(), self.settings.get("max_grad_norm", 0)
        epochs = (PLAIN | self.settings)["num_train_epochs"]
        history = classifiers.plain_training(model, self.rows(), self.loss, lr=LR, epochs=epochs, max_norm=max_norm)
        assert min(line["grad_norm"] for line in history) > max_norm
        return model, history


def _train_all(cases, folder):
    results = (case.train(folder / str(n), eval_data=case.rows(7, seed=1)) for n, case in enumerate(cases))
    return [(result.history, result.metrics, result.model.state_dict()) for result in results]


def assert_match_plain_pytorch(ranks, cases, folder):
    """In each step's loss and gradient norm, the validation loss, every rank's model and the saved one."""
    outcomes = on_ranks(ranks, _train_all, cases, folder)
    for number, case in enumerate(cases):
        print(case)
        model, expected = case.expected()
        validation = case.loss(model.eval(), case.rows(7, seed=1)).item()
        for history, metrics, weights in (outcome[number] for outcome in outcomes):
            assert_same_curve(history, expected)
            assert_same_weights(weights, model.state_dict())
            assert metrics["eval_samples"] == 7
            assert abs(metrics["eval_loss"] - validation) < 1e-5 * validation
        assert_same_weights(type(model).from_pretrained(folder / str(number)).state_dict(), model.state_dict())
