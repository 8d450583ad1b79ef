"""The forms that a caller's example, or collated batch, may take."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from engines.data.dataset import Data
from engines.errors import UsageError
from engines.models import transformers_adapter

Inputs = tuple[Any, ...] | dict[str, Any]
"""A model's positional arguments, or its keywords."""

_LABEL_KEYS = ("labels", "label")


def take_apart(example: Any, place: str) -> tuple[Inputs, Any]:
    """Return the inputs and the label of `(x, y)`, `(x1, x2, y)`, `(dict, y)` or a dict. A dict may have no label."""
    if isinstance(example, Mapping):
        label = next((example[key] for key in _LABEL_KEYS if key in example), None)
        return {key: value for key, value in example.items() if key not in _LABEL_KEYS}, label
    if not isinstance(example, tuple | list) or len(example) < 2:
        raise UsageError(f"{place} must be (x, y) or a dict with `labels`, not {str(example)[:60]}.")
    *inputs, label = example
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        return take_apart(inputs[0], place)[0], label
    return tuple(inputs), label


def keywords_of(model: nn.Module, *, only_named: bool) -> frozenset[str] | None:
    """Return the keywords that a model's `forward` takes, or None if it takes any."""
    parameters = inspect.signature(model.forward).parameters.values()
    if not only_named and any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return frozenset(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))


def taken_by(keywords: frozenset[str] | None, inputs: Inputs, place: str) -> Inputs:
    """Drop the columns that the model does not take, such as an id. A single column is its input under any name."""
    if isinstance(inputs, tuple) or keywords is None:
        return inputs
    if taken := {key: value for key, value in inputs.items() if key in keywords}:
        return taken
    if len(inputs) != 1 or any(isinstance(value, str) for value in inputs.values()):
        raise UsageError(
            f"{place} has {', '.join(inputs) or 'only a label'}, but the model takes {', '.join(sorted(keywords))}. "
            "Name the keys as the model's arguments; texts must be tokenised first."
        )
    return tuple(inputs.values())


def is_language_modelling(model: nn.Module, data: Data) -> bool:
    """Whether a model and its data are a causal LM's: tokens with a label for each, or with none."""
    inner = transformers_adapter.inner_model(model)
    if inner is not None and not inner.can_generate():
        return False
    example = data.read(0, seed=0, epoch=0)
    example = data.collate_fn([example]) if data.collate_fn else example
    if not isinstance(example, Mapping) or "input_ids" not in example:
        return inner is not None
    _, label = take_apart(example, "example 0")
    return label is None or tuple(np.shape(label)) == tuple(np.shape(example["input_ids"]))
