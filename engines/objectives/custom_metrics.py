"""A caller's `compute_metrics`, which is given what transformers' Trainer would give it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engines.data import IGNORE_INDEX
from engines.errors import UsageError

ComputeMetrics = Callable[[Any], Mapping[str, Any]]
PreprocessLogits = Callable[[Tensor, Tensor], Tensor]

_RESERVED_NAMES = ("loss", "samples")


@dataclass(frozen=True)
class CustomMetrics:
    compute: ComputeMetrics
    preprocess: PreprocessLogits | None = None

    @classmethod
    def of(cls, compute: ComputeMetrics | None, preprocess: PreprocessLogits | None) -> "CustomMetrics | None":
        if compute is None and preprocess is not None:
            raise UsageError("preprocess_logits_for_metrics is given, but no compute_metrics, which it serves.")
        if compute is not None and not callable(compute):
            raise UsageError(f"compute_metrics must be a function, not {compute!r}.")
        return None if compute is None else cls(compute, preprocess)

    def kept(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Preprocess a micro-batch's logits and move them to the host."""
        kept = logits if self.preprocess is None else self.preprocess(logits, labels)
        if not isinstance(kept, Tensor) or kept.shape[:1] != logits.shape[:1]:
            raise UsageError("preprocess_logits_for_metrics must return one tensor, with the logits' first dimension.")
        return (kept.float() if kept.is_floating_point() else kept).cpu()

    def metrics(self, logits: Tensor, labels: Tensor) -> dict[str, Any]:
        """Return the metrics as JSON values, without the `eval_` prefix that a function for the Trainer may add."""
        from transformers import EvalPrediction

        try:
            values = self.compute(EvalPrediction(logits.numpy(), labels.numpy()))
        except Exception as error:
            raise UsageError(f"compute_metrics raised {type(error).__name__}: {error}") from error
        if not isinstance(values, Mapping):
            raise UsageError(f"compute_metrics must return a dict of metrics by name, not a {type(values).__name__}.")
        named = {str(name).removeprefix("eval_"): value for name, value in values.items()}
        if taken := [name for name in _RESERVED_NAMES if name in named]:
            raise UsageError(f"compute_metrics returned `{taken[0]}`, which every evaluation has. Rename it.")
        return json.loads(json.dumps(named, default=_as_json), parse_constant=lambda _: None)


def padded(rows: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Stack the rows, each padded to `shape` as the Trainer does."""
    table = torch.full((len(rows), *shape), IGNORE_INDEX, dtype=rows[0].dtype)
    for place, row in zip(table, rows, strict=True):
        place[tuple(map(slice, row.shape))] = row
    return table


def _as_json(value: Any) -> Any:
    if not isinstance(value, Tensor | np.ndarray | np.generic):
        raise UsageError(f"compute_metrics returned a {type(value).__name__}. Return numbers, or tables of them.")
    return value.tolist()
