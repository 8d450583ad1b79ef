"""Fake tensors and a count of their memory, built on private names of torch.

tests/finetune/commands/test_plan_activations.py fails if they change.
"""

import logging
import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def fake_tensor_mode() -> Any:
    """In this mode a new tensor has a shape and a device but no memory, and operators choose their usual kernels."""
    # An operator that cannot run in this mode raises an error, and would log its traceback too.
    logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)
    return FakeTensorMode(allow_non_fake_inputs=True)


def swap_parameters(model: nn.Module, replacements: dict[int, nn.Parameter]) -> None:
    """`replacements` is keyed by the old parameters' ids, so that tied weights stay tied."""
    for module in model.modules():
        module._parameters.update(
            {name: replacements.get(id(p), p) for name, p in module._parameters.items() if p is not None}
        )


class MemoryMeter(TorchDispatchMode):
    """Counts the bytes of the tensors that are created in this mode, for as long as they live."""

    def __init__(self, max_operations: float = math.inf) -> None:
        super().__init__()
        self._max_operations = max_operations
        self.live = self.peak = self._calls = 0

    @property
    def is_over_limit(self) -> bool:
        return self._calls > self._max_operations

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        # A fake tensor is asked for its device all the time.
        if function is torch.ops.prim.device.default:
            return function(*arguments)
        self._calls += 1
        if self.is_over_limit:
            raise RuntimeError(f"it has over {self._max_operations:,} operations")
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
