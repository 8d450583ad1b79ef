"""Tiny preference data, a run on it, and the same losses in plain PyTorch, one answer at a time."""

import torch
from torch.nn.functional import logsigmoid

import engines
from engines.objectives.preference.data import partner_of
from tests.support import tiny
from tests.support.layouts import deepspeed_config


def pairs(count, seed=0):
    """Of very unequal lengths, down to a prompt and an answer of one token."""
    generator = torch.Generator().manual_seed(seed)
    lengths = [(20, 5, 9), (1, 1, 3), (7, 14, 1), (3, 2, 2), (12, 8, 17)]
    keys = "prompt_ids", "chosen_ids", "rejected_ids"
    return [
        {
            key: torch.randint(256, (n,), generator=generator).tolist()
            for key, n in zip(keys, lengths[i % 5], strict=True)
        }
        for i in range(count)
    ]


def examples_for(loss_type, count, seed=0):
    if "kto" not in loss_type:
        return pairs(count, seed)
    return [
        {"prompt_ids": pair["prompt_ids"], "completion_ids": pair["chosen_ids"], "label": number % 3 != 1}
        for number, pair in enumerate(pairs(count, seed))
    ]


def train_on(layout, model, examples, options=None, **settings):
    """Call this on every rank. `model` is a module, a source, or the name of a tiny one."""
    model = tiny.causal_lm(model) if isinstance(model, str) else model
    settings = engines.Settings(**{"bf16": False, "deepspeed": deepspeed_config(layout), **settings})
    return engines.train_dpo(model, examples, settings, **(options or {}))


def log_probs(model, prompt, answer):
    """Of each token of the prompt, and of the answer."""
    ids = torch.tensor(prompt + answer)
    values = model(input_ids=ids[None]).logits[0, :-1].log_softmax(dim=1).gather(1, ids[1:, None])[:, 0].double()
    return values[: max(len(prompt) - 1, 0)], values[max(len(prompt) - 1, 0) :]


def plain_loss(model, reference, examples, indices, loss_type=("sigmoid",), loss_weights=None, **options):
    """The loss of one step, whose examples are those at `indices`."""

    def log_ratio(prompt, answer):
        with torch.no_grad():
            before = log_probs(reference, prompt, answer)[1].sum()
        return log_probs(model, prompt, answer)[1].sum() - before

    beta, step = options.get("beta", 2.0 if "simpo" in loss_type else 0.1), [examples[index] for index in indices]
    if "kto" in loss_type:
        partners = [examples[partner_of(index, len(examples), engines.Settings().seed)] for index in indices]
        mismatched = [log_ratio(a["prompt_ids"], b["completion_ids"]) for a, b in zip(step, partners, strict=True)]
        z = max(torch.stack(mismatched).mean().item(), 0)
        costs = []
        for row in step:
            h = log_ratio(row["prompt_ids"], row["completion_ids"])
            if row["label"]:
                costs.append(options.get("desirable_weight", 1) * (1 - torch.sigmoid(beta * (h - z))))
            else:
                costs.append(options.get("undesirable_weight", 1) * (1 - torch.sigmoid(beta * (z - h))))
        return torch.stack(costs).mean()

    chosen = [log_probs(model, row["prompt_ids"], row["chosen_ids"]) for row in step]
    rejected = [log_probs(model, row["prompt_ids"], row["rejected_ids"]) for row in step]
    h_c, h_r = (
        torch.stack([log_ratio(row["prompt_ids"], row[key]) for row in step]) for key in ("chosen_ids", "rejected_ids")
    )
    n_c, n_r = (torch.tensor([len(answer) for _, answer in side]) for side in (chosen, rejected))
    a_c, a_r = (torch.stack([answer.mean() for _, answer in side]) for side in (chosen, rejected))
    e, d, normed = options.get("label_smoothing", 0), h_c - h_r, h_c / n_c - h_r / n_r
    odds_c, odds_r = (a.exp() / (1 - a.exp()) for a in (a_c, a_r))
    terms = {
        "sigmoid": -logsigmoid(beta * d),
        "robust": (-(1 - e) * logsigmoid(beta * d) + e * logsigmoid(-beta * d)) / (1 - 2 * e),
        "ipo": (normed - 1 / (2 * beta)) ** 2,
        "sigmoid_norm": -logsigmoid(beta * normed),
        "hinge": (1 - beta * d).clamp(min=0),
        "apo_zero": 1 - torch.sigmoid(beta * h_c) + torch.sigmoid(beta * h_r),
        "sft": -torch.cat([answer for _, answer in chosen]).mean(),
        "simpo": -logsigmoid(beta * (a_c - a_r) - options.get("simpo_gamma", beta / 2)),
        "orpo": -torch.cat([torch.cat(text) for text in chosen]).mean() - beta * logsigmoid((odds_c / odds_r).log()),
    }
    weights = loss_weights or [1] * len(loss_type)
    return sum(weight * terms[name].mean() for name, weight in zip(loss_type, weights, strict=True))


def plain_preference_training(model, reference, examples, *, batch_size, lr, **options):
    """One epoch of SGD in file order. Gives each step's loss and gradient norm."""
    optimizer, history = torch.optim.SGD(model.parameters(), lr=lr), []
    for start in range(0, len(examples), batch_size):
        loss = plain_loss(model, reference, examples, range(len(examples))[start : start + batch_size], **options)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        optimizer.step()
        history.append({"loss": loss.item(), "grad_norm": norm.item()})
    return history
