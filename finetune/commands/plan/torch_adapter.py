"""Tensors with no values, and a count of their memory: names that torch does not publish.

tests/finetune/commands/test_plan_activations.py fails if they change.
"""

import logging
import math
import weakref
from typing import Any

from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def without_values() -> Any:
    """Within it, a new tensor has a shape and a device but no memory, and operators choose their kernels as ever."""
    # An operator that cannot run so raises an error, and would log its traceback too.
    logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)
    return FakeTensorMode(allow_non_fake_inputs=True)


def swap_parameters(model: nn.Module, replacements: dict[int, nn.Parameter]) -> None:
    """By the old parameters' ids, so that ties hold."""
    for module in model.modules():
        module._parameters.update(
            {name: replacements[id(p)] for name, p in module._parameters.items() if p is not None}
        )


class Meter(TorchDispatchMode):
    """Counts the bytes of the tensors that are made within it, for as long as they live."""

    def __init__(self, most_calls: float = math.inf) -> None:
        super().__init__()
        self._most_calls = most_calls
        self.live = self.peak = self._calls = 0

    @property
    def is_spent(self) -> bool:
        return self._calls > self._most_calls

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self._calls += 1
        if self.is_spent:
            raise RuntimeError(f"it has over {self._most_calls:,} operations")
        result = function(*arguments, **(keywords or {}))
        given = _storages((arguments, keywords))
        for key, storage in _storages(result).items():
            if key not in given:
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _storages(values: Any) -> dict[int, Any]:
    storages = (leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return {id(storage): storage for storage in storages}
