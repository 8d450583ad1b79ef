"""The independent side of the parity tests: plain PyTorch, one example at a time, with nothing from `engines`."""

import pytest
import torch
from torch import nn


def plain_training(model, rows, *, batch_size, epochs, make_optimizer, max_norm=0.0):
    """Train in file order. Gives each step's loss and gradient norm; `model` ends with the updated weights."""
    optimizer = make_optimizer(model)
    history = []
    model.train()
    for _ in range(epochs):
        for start in range(0, len(rows), batch_size):
            losses = torch.cat([token_losses(model, row) for row in rows[start : start + batch_size]])
            optimizer.zero_grad()
            losses.mean().backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm or float("inf"))
            optimizer.step()
            history.append({"loss": losses.mean().item(), "grad_norm": norm.item()})
    return history


def token_losses(model, row):
    labels = torch.tensor(row["labels"][1:])
    logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits[labels != -100], labels[labels != -100], reduction="none")


def sgd(lr):
    return lambda model: torch.optim.SGD(model.parameters(), lr=lr)


def assert_same_curve(history, expected, tolerance=1e-5):
    steps = [line for line in history if "loss" in line]
    expected = [line for line in expected if "loss" in line]
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in steps] == pytest.approx([line[name] for line in expected], rel=tolerance), name


def assert_same_weights(weights, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(weights), dict(expected), atol=tolerance, rtol=0)


def loss_of_each_example(outputs, labels, model):
    """Every example weighs the same, however long it is."""
    losses = nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return (losses.sum(dim=1) / (labels[:, 1:] != -100).sum(dim=1)).sum(), len(labels)
