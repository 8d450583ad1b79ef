"""A model of the time that a traced step would take on an H100 SXM. The speeds are assumed, and none is measured."""

import math
from typing import NamedTuple

from benchmarks.trace.cases import TraceCase
from benchmarks.trace.records import Kernel, Trace

_PEAK, _MATMUL, _ATTENTION = 989e12, 650e12, 280e12
_MEMORY, _NVLINK, _PCIE = 2.6e12, 400e9, 50e9
_GAP, _LAUNCH = 2e-6, 12e-6
ASSUMPTIONS = (
    f"{_MATMUL / 1e12:.0f} TFLOP/s for matrix multiplications, {_ATTENTION / 1e12:.0f} for attention, "
    f"{_MEMORY / 1e12} TB/s for memory, {_NVLINK / 1e9:.0f} GB/s for NCCL and {_PCIE / 1e9:.0f} to the host; "
    f"{_GAP * 1e6:.0f} µs between kernels, and {_LAUNCH * 1e6:.0f} µs of the host's time to launch one. Nothing "
    f"overlaps on the GPU, and an offloaded update is free. MFU is of {_PEAK / 1e12:.0f} TFLOP/s."
)
CATEGORIES = ("Matmuls", "Attention", "Layers", "Loss", "Gradients, update", "Communication")

_PARAMETER_SOURCES = ("deepspeed/", "engines/backends/", "engines/optim/", "AccumulateGrad", "EmbeddingBackward")
_MAX_PADDING = 128


class Modelled(NamedTuple):
    gpu: dict[str, float]
    """Seconds, by category."""
    host: float
    flops: float
    """Those of the step's matrix multiplications and attention. With gradient checkpointing, some count twice."""

    @property
    def seconds(self) -> float:
        """The host launches kernels while the GPU runs earlier ones."""
        return max(sum(self.gpu.values()), self.host)

    @property
    def mfu(self) -> float:
        return self.flops / self.seconds / _PEAK


def modelled(trace: Trace, case: TraceCase) -> Modelled:
    gpu, flops = dict.fromkeys(CATEGORIES, 0.0), 0.0
    gpu["Communication"] = trace.transferred / _PCIE
    for kernel in trace.kernels:
        seconds = kernel.traffic / _MEMORY
        if kernel.kind == "matmul":
            work = _matmul_flops(kernel)
            seconds = max(seconds, work / _MATMUL)
            flops += work
        elif kernel.kind == "attention":
            work, is_backward = _attention_flops(kernel, case), "backward" in kernel.name
            # The backward kernel computes the scores again, which does not count as the model's FLOPs.
            seconds = max(seconds, work * (2.5 if is_backward else 1) / _ATTENTION)
            flops += work * (2 if is_backward else 1)
        elif kernel.kind == "collective":
            seconds = _sent(kernel, case.ranks) / _NVLINK
        gpu[_category(kernel, case)] += seconds + _GAP
    return Modelled(gpu, len(trace.kernels) * _LAUNCH, flops)


def _category(kernel: Kernel, case: TraceCase) -> str:
    if kernel.kind != "other":
        return {"matmul": "Matmuls", "attention": "Attention", "collective": "Communication"}[kernel.kind]
    if kernel.source.startswith(_PARAMETER_SOURCES):
        return "Gradients, update"
    sizes = (size for shape in kernel.shapes for size in shape)
    has_vocabulary = any(0 <= size - case.config["vocab_size"] < _MAX_PADDING for size in sizes)
    return "Loss" if has_vocabulary and not kernel.name.startswith("embedding") else "Layers"


def _matmul_flops(kernel: Kernel) -> float:
    left, right, *_ = kernel.shapes[1:] if "add" in kernel.name else kernel.shapes
    return 2 * math.prod(left) * right[-1]


def _attention_flops(kernel: Kernel, case: TraceCase) -> float:
    """The FLOPs of a forward pass. The first tensor has the queries' shape."""
    length = case.length / 2 if case.job == "reward" else case.length
    seen = length if case.config["model_type"] == "bert" else length / 2
    if case.job == "dpo":
        # The second answer, a quarter of the tokens, does not see the first.
        seen -= length / 16
    return 4 * math.prod(kernel.shapes[0]) * seen


def _sent(kernel: Kernel, ranks: int) -> float:
    """The bytes that each rank of a ring sends. A collective's traffic is the bytes of its unsharded tensors."""
    return kernel.traffic * (ranks - 1) / ranks * (2 if "allreduce" in kernel.name else 1)
