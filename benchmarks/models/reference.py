"""The reference: plain transformers and PyTorch, one example at a time, with nothing from `engines`."""

import copy
import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.models import classes
from benchmarks.models.configs import BOS, EOS, WORDS
from benchmarks.models.special_cases import WITHOUT_REPEATED_TOKENS
from benchmarks.models.tiny import LABELS

LEARNING_RATE = 0.3
MAX_GRAD_NORM = 1.0
BATCH_SIZE = 3
STEPS = 2

# Each step has examples on both sides of every window and threshold in `sizes`.
_LENGTHS = (37, 5, 21, 12, 44, 3)
_IGNORED = -100

Example = dict[str, Any]


@dataclass(frozen=True)
class Reference:
    """The loss curve of plain PyTorch, and its state dict before and after training."""

    history: list[dict[str, float]]
    before: Mapping[str, Tensor]
    after: Mapping[str, Tensor]
    zero_gradients: frozenset[str]
    """The parameters that the first step's backward pass reached, and gave a gradient of exactly zero."""


def examples_for(class_name: str) -> list[Example]:
    """Return random examples. Some of a language model's start with a prompt that is not trained."""
    generator = torch.Generator().manual_seed(0)
    examples: list[Example] = []
    for number, length in enumerate(_LENGTHS):
        if class_name in WITHOUT_REPEATED_TOKENS:
            words = torch.randperm(len(WORDS), generator=generator)[: length - 2] + WORDS.start
        else:
            words = torch.randint(WORDS.start, WORDS.stop, (length - 2,), generator=generator)
        ids = [BOS, *words.tolist(), EOS]
        prompt = length * (number % 3) // 4
        labels = number % LABELS if classes.is_classifier(class_name) else [_IGNORED] * prompt + ids[prompt:]
        examples.append({"input_ids": ids, "labels": labels})
    return examples


def write_examples(class_name: str, path: Path) -> None:
    """Write the examples as JSON Lines: a classifier's as texts, and a language model's as tokens."""
    rows = examples_for(class_name)
    if classes.is_classifier(class_name):
        rows = [{"text": " ".join(f"w{n}" for n in row["input_ids"][1:-1]), "label": row["labels"]} for row in rows]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def load(class_name: str, folder: Path, **keywords: Any) -> tuple[Any, dict[str, Any]]:
    """Load a folder with the class's Auto class. Return the model and transformers' loading report."""
    if classes.is_classifier(class_name):
        auto_class = transformers.AutoModelForSequenceClassification
    elif classes.is_of_kind(class_name, classes.IMAGE_TEXT_TO_TEXT):
        auto_class = transformers.AutoModelForImageTextToText
    else:
        auto_class = transformers.AutoModelForCausalLM
    return auto_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **keywords)


def mean_loss(model: Any, examples: Sequence[Example]) -> Tensor:
    return torch.cat([_losses(model, example) for example in examples]).mean()


def train(model: Any, examples: Sequence[Example]) -> Reference:
    _freeze_as_constructed(model)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    history, zero_gradients = [], frozenset[str]()
    model.train()
    for step in range(STEPS):
        loss = mean_loss(model, examples[step * BATCH_SIZE : (step + 1) * BATCH_SIZE])
        optimizer.zero_grad()
        loss.backward()
        if step == 0:
            gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
            zero_gradients = frozenset(name for name, gradient in gradients.items() if not gradient.any())
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM, error_if_nonfinite=True)
        optimizer.step()
        history.append({"loss": loss.item(), "grad_norm": norm.item()})
    return Reference(history, before, model.state_dict(), zero_gradients)


@torch.no_grad()
def sees_later_tokens(model: Any) -> bool:
    """Whether its logits depend on later tokens. Training such a model on the next token teaches it to copy."""
    ids = torch.arange(WORDS.start, WORDS.start + 6)[None]
    changed = torch.cat([ids[:, :-1], ids[:, :1]], dim=1)
    first, second = (_logits(model.eval(), row)[0, :-1] for row in (ids, changed))
    return bool((first - second).abs().max() > 1e-4 * first.abs().max())


def _freeze_as_constructed(model: Any) -> None:
    """Freeze what the class itself freezes, such as a sinusoidal position table. `from_pretrained` undoes that."""
    with torch.device("meta"):
        constructed = type(model)(copy.deepcopy(model.config))
    for name, parameter in constructed.named_parameters():
        if not parameter.requires_grad:
            model.get_parameter(name).requires_grad_(False)


def _losses(model: Any, example: Example) -> Tensor:
    logits, labels = _logits(model, torch.tensor([example["input_ids"]])), torch.tensor(example["labels"])
    if labels.ndim == 0:
        return torch.nn.functional.cross_entropy(logits, labels[None], reduction="none")
    is_trained = labels[1:] != _IGNORED
    return torch.nn.functional.cross_entropy(logits[0, :-1][is_trained], labels[1:][is_trained], reduction="none")


def _logits(model: Any, ids: Tensor) -> Tensor:
    keywords: dict[str, Any] = {"use_cache": False} if model.can_generate() else {}
    # A processor marks each token as text, and some models train only with those marks.
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        keywords["mm_token_type_ids"] = torch.zeros_like(ids)
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), **keywords).logits
