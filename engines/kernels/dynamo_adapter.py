"""The private parts of torch's compiler. tests/runs/parity/test_compiling.py fails if they change."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch._dynamo import config as dynamo_config
from torch._dynamo.exc import TorchDynamoException
from torch.fx.experimental import _config as shapes_config

CompilerError = TorchDynamoException

_MAX_GRAPHS = 64
"""The limit for one function. Wrappers that all of transformers' layers share count every model in the process."""


@contextmanager
def settings_for_blocks() -> Iterator[None]:
    with (
        # DDP overlaps its all-reduces between the blocks, so it need not split their graphs. Floats are constants.
        dynamo_config.patch(optimize_ddp=False, specialize_float=True, recompile_limit=_MAX_GRAPHS),
        # Or sizes that happen to be equal in the first micro-batch would be compiled as always equal.
        shapes_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield


@contextmanager
def hiding_fp32_gradients(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Hide fp32 `.grad`s of bf16 parameters during a forward pass. The compiler refuses them, but never reads them."""
    hidden = [(p, p.grad, p.grad.data) for p in parameters if p.grad is not None and p.grad.dtype != p.dtype]
    # Such a `.grad` could be set to None, but not assigned again.
    for parameter, gradient, _ in hidden:
        gradient.data = parameter.data
    try:
        yield
    finally:
        for _, gradient, values in hidden:
            gradient.data = values


def without_base(value: Any) -> Any:
    """Clone a view, as the embeddings may be. A graph that is compiled for a view accepts only views."""
    return value.clone() if isinstance(value, Tensor) and value._base is not None else value
