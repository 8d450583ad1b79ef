"""Proves a partition on a probe model: its outputs and gradients must be those of the model's own pass.

The shards and stages are the run's own code, all within this process, so a trial needs no other rank.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from engines.backends.pipeline.parts import stages_of
from engines.backends.pipeline.trial import PipelinePlan
from engines.backends.tensor_parallel.plan import SHARDED_DIMENSION, Style, TensorPlan
from engines.backends.tensor_parallel.sharding import Sharder, ShardGroup
from engines.kernels.probe import documents, plain_inputs, probe_model, seeded
from engines.models.families import CannotPartition, Family, ModelStructure

_TOKENS = 12
_FACTOR_RANK = 16
# A wrong partition is off by a large part of a tensor's norm, and rounding by about 1e-6 of it.
_TOLERANCE = 1e-3
_TIMEOUT_SECONDS = 120


def try_tensor_parallelism(model: Any, shards: int) -> None:
    """Each shard is a thread. There are as few as divide `shards`, since each needs a probe of its own."""
    groups = _ThreadGroup.of_size(next(size for size in range(2, shards + 1) if shards % size == 0))
    with _trial():
        expected = _complete_pass(_shardable_probe(model))
        probes = [_shardable_probe(model) for _ in groups]
        with ThreadPoolExecutor(len(groups)) as threads:
            passes = [threads.submit(_sharded_pass, *each) for each in zip(probes, groups, strict=True)]
        # A thread that fails breaks the others' barrier, and its own error is the cause.
        for each in passes:
            if not isinstance(each.exception(), threading.BrokenBarrierError):
                each.result()
        for group, each in zip(groups, passes, strict=True):
            results = each.result()
            _compare(results, {name: _matching_part(expected[name], results[name], group) for name in expected})


def proven_stages(model: Any) -> Family:
    """Each kind of layer is tried as a stage of its own, so the result holds for any number of stages."""
    with _trial():
        probe = _probe_of(model)
        plan = PipelinePlan(probe, lambda: _forward(probe))
        expected = _complete_pass(probe)
    try:
        with _trial():
            _compare(_staged_pass(ModelStructure(probe, plan.family)), expected)
    except CannotPartition as error:
        if name := plan.learned_input():
            raise CannotPartition(
                f"its layers take `{name}` from other layers or from the embeddings, and only hidden states cross "
                "between stages"
            ) from error
        raise
    return plan.family


@contextmanager
def _trial() -> Iterator[None]:
    try:
        with torch.enable_grad(), seeded(), torch.device("cpu"):
            yield
    except CannotPartition:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise CannotPartition(f"a trial on a small copy of it failed ({type(error).__name__}: {cause})") from error


def _probe_of(model: Any) -> Any:
    """Its small weights train. A large matrix has a gain that trains in its place, and shows a wrong gradient too."""
    probe = probe_model(model)
    for parameter in probe.parameters():
        parameter.requires_grad_(parameter.is_floating_point() and not parameter.is_meta and not _is_large(parameter))
    for module in probe.modules():
        # A subclass of Linear, such as a router, may return several tensors.
        if (type(module) is nn.Linear or isinstance(module, nn.Embedding)) and _is_large(module.weight):
            module.register_parameter("gain", nn.Parameter(torch.ones(())))
            vars(module)["forward"] = partial(_with_gain, module, module.forward)
    return probe


def _with_gain(module: Any, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return forward(*args, **kwargs) * module.gain


def _is_large(parameter: Tensor) -> bool:
    """The probe's large weights are strided views, whose gradients would take as much memory as the real model's."""
    return not parameter.is_meta and not parameter.is_contiguous()


def _shardable_probe(model: Any) -> Any:
    """Each large matrix of the plan is replaced by a small one that trains, and is sharded as it would be."""
    probe = _probe_of(model)
    plan = TensorPlan(probe)
    with seeded():
        for name, style in plan.styles.items():
            is_linear = style in SHARDED_DIMENSION or style is Style.SINGLE_HEAD
            if is_linear and _is_large((layer := plan.root.get_submodule(name)).weight):
                _factorise(layer, SHARDED_DIMENSION.get(style, 0))
    return probe


def _factorise(layer: Any, sharded_dimension: int) -> None:
    """Make a Linear a product of low rank. Its weight is the factor that has the sharded dimension."""
    del layer.gain, layer.forward
    outputs, inputs = layer.weight.shape
    down, up = torch.randn(_FACTOR_RANK, inputs) / inputs**0.5, torch.randn(outputs, _FACTOR_RANK) / _FACTOR_RANK**0.5
    if sharded_dimension == 0:
        layer.weight = nn.Parameter(up)
        layer.register_forward_pre_hook(lambda _, arguments: arguments[0] @ down.T)
        return
    layer.weight = nn.Parameter(down)
    layer.register_forward_hook(lambda _, __, output: output @ up.T)
    if layer.bias is not None:
        layer.bias = nn.Parameter(torch.randn(_FACTOR_RANK))


def _forward(probe: Any) -> Tensor:
    (ids,) = documents(probe, (_TOKENS,))
    return probe(**plain_inputs(probe, ids))[0]


def _direction(output: Tensor) -> Tensor:
    """Stands for a loss's gradient."""
    return torch.randn(output.shape, generator=torch.Generator().manual_seed(0))


def _results(probe: nn.Module, output: Tensor) -> dict[str, Tensor]:
    results = {"the output": output.detach()}
    for name, parameter in probe.named_parameters():
        if parameter.requires_grad:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            results[f"the gradient of {name}"] = gradient
    probe.zero_grad()
    return results


def _complete_pass(probe: nn.Module) -> dict[str, Tensor]:
    output = _forward(probe)
    output.backward(_direction(output))
    return _results(probe, output)


def _compare(results: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    # Some gradients, such as that of a key's bias, are nothing but rounding.
    noise = 1e-6 * max(tensor.norm() for tensor in expected.values())
    for name, tensor in expected.items():
        if not (results[name] - tensor).norm() <= _TOLERANCE * tensor.norm() + noise:
            raise CannotPartition(f"partitioning a small copy of it changed {name}")


def _sharded_pass(probe: nn.Module, group: "_ThreadGroup") -> dict[str, Tensor]:
    try:
        with ExitStack() as undo:
            Sharder(group, undo).shard(TensorPlan(probe))
            return _complete_pass(probe)
    except Exception:
        group.barrier.abort()
        raise


def _matching_part(complete: Tensor, result: Tensor, group: ShardGroup) -> Tensor:
    for dimension, (size, own) in enumerate(zip(complete.shape, result.shape, strict=True)):
        if size != own:
            return group.own_part(complete, dimension)
    return complete


class _ThreadGroup(ShardGroup):
    def __init__(self, rank: int, barrier: threading.Barrier, posted: list[Tensor]) -> None:
        self.rank, self.size, self.barrier, self._posted = rank, barrier.parties, barrier, posted

    @classmethod
    def of_size(cls, size: int) -> list["_ThreadGroup"]:
        barrier, posted = threading.Barrier(size, timeout=_TIMEOUT_SECONDS), [torch.empty(0)] * size
        return [cls(rank, barrier, posted) for rank in range(size)]

    def all_reduce(self, tensor: Tensor, what: str) -> Tensor:
        return tensor.copy_(torch.stack(self._everyones(tensor)).sum(dim=0))

    def all_gather(self, tensor: Tensor, what: str) -> Tensor:
        return torch.cat(self._everyones(tensor), dim=-1)

    def _everyones(self, tensor: Tensor) -> list[Tensor]:
        self._posted[self.rank] = tensor.clone()
        self.barrier.wait()
        tensors = list(self._posted)
        self.barrier.wait()
        return tensors


def _staged_pass(structure: ModelStructure) -> dict[str, Tensor]:
    probe = structure.model
    real = {module: dict(module.named_parameters(recurse=False)) for module in probe.modules()}
    # As on a real rank, the weights of other stages have no values.
    absent = {
        module: {name: nn.Parameter(p.to("meta"), p.requires_grad) for name, p in own.items()}
        for module, own in real.items()
    }

    def give(weights: Mapping[nn.Module, Mapping[str, nn.Parameter]], modules: Iterable[nn.Module]) -> None:
        for module in modules:
            for name, parameter in weights[module].items():
                setattr(module, name, parameter)

    # The layers that the probe skips have no weights, and go with the one before them.
    starts = [n for n, layer in enumerate(structure.layers) if not any(p.is_meta for p in layer.parameters())]
    give(absent, real)
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    for part in stages_of(structure, [end - start for start, end in pairwise([*starts, len(structure.layers)])]):
        if outputs:
            inputs.append(outputs[-1].detach().requires_grad_())
        give(real, modules := part.modules())
        outputs.append(part.run(lambda: _forward(probe), inputs[-1] if inputs else None))
        give(absent, modules)
    give(real, real)
    outputs[-1].backward(_direction(outputs[-1]))
    for output, received in zip(reversed(outputs[:-1]), reversed(inputs), strict=True):
        output.backward(received.grad)
    return _results(probe, outputs[-1])
