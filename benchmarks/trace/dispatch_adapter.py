"""Runs an operator without values if it touches the GPU, and for real if not, and records what the GPU would do.

It uses private names of torch. tests/benchmarks fails if they change.
"""

import logging
import math
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.trace.records import Kernel, Kind, Site, Trace

aten = torch.ops.aten

_ROOT = f"{Path(__file__).parents[2]}/"
_NOT_SOURCES = {"/torch/", "/triton/", "/contextlib.py", "/deepspeed/comm/", "/deepspeed/accelerator/"}
_NOT_SOURCES |= {"/engines/distributed/world.py", "/engines/distributed/exchanges.py", f"{Path(__file__).parent}/"}
_ALLOCATION_UNIT = 512

_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_"}
_NO_KERNEL |= {"_unsafe_view", "unsafe_split", "is_same_size", "is_pinned", "_has_compatible_shallow_copy_type"}
# These touch only the elements that their indices name, however large the tensor.
_LOOKUPS = {"embedding", "gather", "index", "index_select"}
_SCATTERS = {"index_add_", "index_put_", "scatter_", "scatter_add_"}
_DO_NOT_READ_THE_FIRST = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
_DO_NOT_READ_THE_FIRST |= {"full_like", "new_full", "new_ones", "new_zeros", "ones_like", "zeros_like"}


class Recorder(TorchDispatchMode):
    """As on a GPU, an operator that mixes the host's tensors with the device's is an error.

    A value that the host reads from the device is 1 if it is a float, and otherwise 0.
    """

    def __init__(self) -> None:
        super().__init__()
        # An operator that fails raises an error, and would log its traceback too.
        logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)
        self._without_values = FakeTensorMode(allow_non_fake_inputs=True)
        self._allocated: set[int] = set()
        self._held = Counter[Site]()
        self._pinned, self._unused_blocks = 0, Counter[int]()
        self.live = 0
        self.trace = Trace()

    def restart(self) -> Trace:
        """Return the trace so far, and begin another."""
        trace, self.trace = self.trace, Trace(peak=self.live)
        trace.pinned = self._pinned
        return trace

    def wait(self, how: str) -> None:
        self.trace.waits.append((how, _source()))

    def pin(self, tensor: Tensor) -> Tensor:
        """As torch's allocator does: in blocks of a power of two, which it keeps for reuse once they are free."""
        size = 2 ** math.ceil(math.log2(max(tensor.nbytes, 1)))
        if self._unused_blocks[size]:
            self._unused_blocks[size] -= 1
        else:
            self._pinned += size
        weakref.finalize(tensor.untyped_storage(), self._unused_blocks.update, [size])
        return tensor

    def launch(self, name: str, given: Sequence[Tensor], overwritten: Sequence[Tensor]) -> None:
        """A kernel that does not go through torch. Of the tensors `given`, it both reads and writes `overwritten`."""
        if not all(tensor.is_cuda for tensor in given):
            raise RuntimeError(f"{name} is given tensors on two different devices, at {_source()}")
        size = _size([*given, *overwritten])
        self._record(name, "other", given, size, size)

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if operator is torch.ops.prim.device.default:
            return operator(*arguments, **keywords)
        given, target = _tensors((arguments, keywords)), getattr(keywords.get("device"), "type", None)
        if target != "cuda" and not any(isinstance(tensor, FakeTensor) for tensor in given):
            return self._on_host(operator, arguments, keywords)
        if operator in (aten._local_scalar_dense.default, aten.equal.default):
            self.wait("a read of a value")
            return operator is aten.equal.default or _made_up((), given[0].dtype).item()
        if operator is aten._to_copy.default and target == "cpu":
            self._transfer("to", given[0], keywords.get("non_blocking", False))
            return _made_up(given[0].shape, keywords.get("dtype") or given[0].dtype)
        if operator is aten.copy_.default and not isinstance(given[0], FakeTensor):
            self._transfer("to", given[1], arguments[2:] == (True,))
            # Nothing reads offloaded bytes on the host, and unwritten they take no real memory.
            return given[0] if given[0].dtype == torch.uint8 else given[0].copy_(_made_up((), given[0].dtype))
        if target == "meta":
            return torch.empty(given[0].shape, dtype=keywords.get("dtype") or given[0].dtype, device="meta")
        return self._on_device(operator, arguments, keywords, given)

    def _on_host(self, operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if operator.namespace == "c10d":
            self.trace.host_collectives.append((operator.overloadpacket.__name__, _source()))
        if keywords.get("pin_memory"):
            return self.pin(operator(*arguments, **keywords | {"pin_memory": False}))
        return operator(*arguments, **keywords)

    def _on_device(self, operator: Any, arguments: Any, keywords: dict[str, Any], given: list[Tensor]) -> Any:
        if from_host := [tensor for tensor in given if not isinstance(tensor, FakeTensor)]:
            is_copy = operator in (aten._to_copy.default, aten.copy_.default)
            # A kernel is handed a host scalar by value.
            if is_copy or from_host[0].ndim:
                self._transfer("from", from_host[0], keywords.get("non_blocking") or arguments[2:] == (True,))
            arguments, keywords = tree_map_only(Tensor, self._forget_values, (arguments, keywords))
        with self._without_values:
            result = operator(*arguments, **keywords)
        name, returned = operator.overloadpacket.__name__, _tensors(result)
        for tensor in returned:
            self._count_memory(tensor.untyped_storage(), name)
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if not is_view and name not in _NO_KERNEL and operator.namespace not in ("prim", "profiler"):
            sizes = _counted_and_traffic(operator, arguments, keywords, returned)
            self._record(name, _kind(operator), [*given, *returned], *sizes)
        return result

    def _forget_values(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        shell = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return FakeTensor(self._without_values, shell, tensor.device)

    def _transfer(self, direction: str, tensor: Tensor, is_non_blocking: bool) -> None:
        self.trace.transferred += _size([tensor])
        if not is_non_blocking:
            self.wait(f"a copy {direction} the host")

    def _record(self, name: str, kind: Kind, tensors: Sequence[Tensor], counted: int, traffic: int) -> None:
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        self.trace.kernels.append(Kernel(name, _source(), kind, shapes, counted, traffic))

    def _count_memory(self, storage: torch.UntypedStorage, name: str) -> None:
        if id(storage) in self._allocated:
            return
        site, size = (name, _source()), math.ceil(storage.nbytes() / _ALLOCATION_UNIT) * _ALLOCATION_UNIT
        self._allocated.add(id(storage))
        weakref.finalize(storage, self._free, id(storage), site, size)
        self._held[site] += size
        self.live += size
        if self.live > self.trace.peak:
            self.trace.peak, self.trace.held_at_peak = self.live, dict(self._held)

    def _free(self, key: int, site: Site, size: int) -> None:
        self._allocated.remove(key)
        self._held[site] -= size
        self.live -= size


def _kind(operator: Any) -> Kind:
    name = operator.overloadpacket.__name__
    if operator.namespace == "c10d":
        return "collective"
    if "attn" in name or "attention" in name:
        return "attention"
    return "matmul" if name in _MATMULS else "other"


def _counted_and_traffic(operator: Any, arguments: Any, keywords: Any, returned: list[Tensor]) -> tuple[int, int]:
    name, schema = operator.overloadpacket.__name__, operator._schema.arguments
    values = dict(zip((argument.name for argument in schema), arguments, strict=False)) | keywords
    outs = [values.pop(argument.name) for argument in schema if argument.is_out]
    taken, first = _size(_tensors(values)), _size(_tensors(arguments[:1]))
    if operator.namespace == "c10d":
        return taken, max(_size(_tensors(value)) for value in values.values())
    if name in _LOOKUPS:
        return (size := taken - first + 2 * _size(returned)), size
    if name in _SCATTERS:
        return (size := 2 * (taken - first)), size
    changed = [values.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
    if name.startswith("_fused_adam") and values.get("grad_scale") is None:
        # It writes the gradients, its second argument, only if it has scaled them.
        del changed[1]
    written = {id(tensor): tensor for tensor in _tensors((changed, outs, returned))}
    read = taken - first if name in _DO_NOT_READ_THE_FIRST else taken
    counted = read + _size(returned) if returned else taken + _size(_tensors(outs))
    return counted, read + _size(list(written.values()))


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _size(tensors: Sequence[Tensor]) -> int:
    """An expanded tensor stores fewer values than it has elements."""
    return sum(min(tensor.numel() * tensor.itemsize, tensor.untyped_storage().nbytes()) for tensor in tensors)


def _made_up(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.full(shape, int(dtype.is_floating_point), dtype=dtype)


def _source() -> str:
    for frame in _frames():
        path = frame.f_code.co_filename
        if frame.f_code.co_name == "_engine_run_backward" and (node := torch._C._current_autograd_node()):
            return node.name().removeprefix("torch::autograd::")
        if not any(part in path for part in _NOT_SOURCES):
            return f"{path.rpartition('site-packages/')[2].removeprefix(_ROOT)}:{frame.f_lineno}"
    return "the tracer"


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
