"""RoPE whose frequencies depend on the input's length, as longrope's and dynamic scaling's do.

transformers takes that length from the whole micro-batch, so one long example would change the RoPE of its neighbours,
packed or padded. Dynamic scaling also remembers the longest input so far, which differs from rank to rank.
"""

import bisect
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from engines.kernels.probe import rotary_embeddings

_LONGEST = 2**21
_CALL_ERRORS = AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError


class LengthDependentRope:
    """Finds such RoPE by calling the model's own rotary embeddings. If there is none, it does nothing."""

    def __init__(self, model: Any = None) -> None:
        copies = {} if model is None else rotary_embeddings(model)
        limits = {name: limit for name, rotary in copies.items() if (limit := _limit(rotary)) is not None}
        self._modules = [model.get_submodule(name) for name in limits]
        self.limit = min(limits.values(), default=None)
        """The longest input that gets the same frequencies as a short one. A longer example must run alone."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give each forward pass the frequencies that a newly loaded model would use."""
        with ExitStack() as stack:
            for module in self._modules:
                stack.enter_context(module.register_forward_pre_hook(_forget_earlier_inputs, with_kwargs=True))
            yield


def _forget_earlier_inputs(rotary: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """Reset the frequencies to the original ones, by running a short input."""
    call = inspect.signature(rotary.forward).bind(*args, **kwargs)
    call.arguments["position_ids"] = torch.zeros_like(call.arguments["position_ids"][..., :1])
    rotary.forward(*call.args, **call.kwargs)


def _limit(rotary: Any) -> int | None:
    if "position_ids" not in inspect.signature(rotary.forward).parameters:
        return None
    # A multimodal model may want a position on each of three axes.
    for axes in ((1,), (3, 1)):
        try:
            return _longest_unchanged(rotary, axes)
        except _CALL_ERRORS:
            continue
    # What cannot be measured is judged by its name.
    rope_type = str(getattr(rotary, "rope_type", ""))
    return 0 if "dynamic" in rope_type or "longrope" in rope_type else None


def _longest_unchanged(rotary: Any, axes: tuple[int, ...]) -> int | None:
    def is_changed(length: int) -> bool:
        short = _second_token(rotary, 2, axes)
        return not all(map(torch.equal, short, _second_token(rotary, length, axes)))

    if not is_changed(_LONGEST):
        return None
    return bisect.bisect_left(range(_LONGEST), True, lo=2, key=is_changed) - 1


def _second_token(rotary: Any, length: int, axes: tuple[int, ...]) -> list[Tensor]:
    """Return the second token's row of each table, in an input of this length."""
    states, positions = torch.zeros(1, 2, 1, device="cpu"), torch.tensor([1, length - 1], device="cpu")
    options: list[dict[str, str]] = [{}]
    if isinstance(layer_types := getattr(rotary, "rope_type", None), dict):
        options = [{"layer_type": layer_type} for layer_type in layer_types]
    rows = []
    for keywords in options:
        tables = rotary.forward(states, position_ids=positions.expand(*axes, 2), **keywords)
        if not isinstance(tables, tuple):
            tables = (tables,)
        for table in tables:
            if table.shape[-2] != 2:
                raise ValueError("the table has no row for each token")
            rows.append(table.flatten(0, -2)[0])
    return rows
