"""What the trials of tensor and pipeline parallelism share.

A trial partitions a probe model, whose outputs and gradients must then equal the unpartitioned probe's. It uses the
run's own code for shards and stages, all within this process, so it needs no other rank.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from engines.kernels.probe import documents, plain_inputs, probe_model, seeded
from engines.models.families import CannotPartition

# A prime, so that a model that pads its input to a multiple of some length does so in the trial too.
TRIAL_TOKENS = 13
# A wrong partition is off by a large part of a tensor's norm, and rounding by about 1e-6 of it.
_TOLERANCE = 1e-3


@contextmanager
def trial() -> Iterator[None]:
    """Run on the CPU with a fixed seed, and turn any error into `CannotPartition`."""
    try:
        with torch.enable_grad(), seeded(), torch.device("cpu"):
            yield
    except CannotPartition:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise CannotPartition(f"a trial on a small copy of it failed ({type(error).__name__}: {cause})") from error


def trainable_probe(model: Any) -> Any:
    """A probe model whose small weights train.

    Each large matrix gets a scalar gain that trains in its place, and shows a wrong gradient as well.
    """
    probe = probe_model(model)
    for parameter in probe.parameters():
        parameter.requires_grad_(parameter.is_floating_point() and not parameter.is_meta and not is_large(parameter))
    for module in probe.modules():
        # A subclass of Linear, such as a router, may return several tensors.
        if (type(module) is nn.Linear or isinstance(module, nn.Embedding)) and is_large(module.weight):
            module.register_parameter("gain", nn.Parameter(torch.ones(())))
            vars(module)["forward"] = partial(_with_gain, module, module.forward)
    return probe


def _with_gain(module: Any, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return forward(*args, **kwargs) * module.gain


def is_large(parameter: Tensor) -> bool:
    """The probe's large weights are strided views, whose gradients would take as much memory as the real model's."""
    return not parameter.is_meta and not parameter.is_contiguous()


def probe_forward(probe: Any) -> Tensor:
    (ids,) = documents(probe, (TRIAL_TOKENS,))
    return probe(**plain_inputs(probe, ids))[0]


def output_gradient(output: Tensor) -> Tensor:
    """A fixed random tensor in the place of a loss's gradient."""
    return torch.randn(output.shape, generator=torch.Generator().manual_seed(0))


def pass_results(probe: nn.Module, output: Tensor) -> dict[str, Tensor]:
    """The output and the gradients after a backward pass, by the names that an error gives them."""
    results = {"the output": output.detach()}
    for name, parameter in probe.named_parameters():
        if parameter.requires_grad:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            results[f"the gradient of {name}"] = gradient
    probe.zero_grad()
    return results


def reference_pass(probe: nn.Module) -> dict[str, Tensor]:
    output = probe_forward(probe)
    output.backward(output_gradient(output))
    return pass_results(probe, output)


def compare(results: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    # Some gradients, such as that of a key's bias, are nothing but rounding.
    noise = 1e-6 * max(tensor.norm() for tensor in expected.values())
    for name, tensor in expected.items():
        if not (results[name] - tensor).norm() <= _TOLERANCE * tensor.norm() + noise:
            raise CannotPartition(f"partitioning a small copy of it changed {name}")
