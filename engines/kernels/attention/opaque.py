"""`sdpa.attend` as one operator. Its calls depend on the lengths, so a traced graph would fit only one row.

The operator keeps only its inputs and a seed for dropout, and its backward pass runs the forward pass again.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from engines.kernels.attention import sdpa
from engines.kernels.attention.sdpa import AttentionSpec, listed

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor offsets, Tensor host_offsets, Tensor? prompts"
_SPEC = "float scale, bool is_causal, int? window, float? cap, float dropout"


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    host_offsets: Tensor,
    spec: AttentionSpec,
    prompts: Tensor | None = None,
) -> Tensor:
    options = spec.scale, spec.is_causal, spec.window, spec.cap, spec.dropout
    return _forward(query, key, value, offsets, host_offsets, prompts, *options)[0]


@torch.library.custom_op(
    "engines::recomputed_attention",
    mutates_args=(),
    schema=f"({_INPUTS}, {_SPEC}) -> (Tensor, Tensor)",
    tags=(torch.Tag.nondeterministic_seeded,),
)
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    host_offsets: Tensor,
    prompts: Tensor | None,
    *options: Any,
) -> tuple[Tensor, Tensor]:
    seed = torch.randint(2**62, (1,), device="cpu")
    with _seeded(seed, query.device):
        output = sdpa.attend(
            query, key, value, offsets, host_offsets.diff().tolist(), AttentionSpec(*options), listed(prompts)
        )
    return output.contiguous(), seed


@torch.library.custom_op(
    "engines::recomputed_attention_backward",
    mutates_args=(),
    schema=f"(Tensor gradient, Tensor seed, {_INPUTS}, {_SPEC}) -> Tensor[]",
)
def _backward(
    gradient: Tensor,
    seed: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    host_offsets: Tensor,
    prompts: Tensor | None,
    *options: Any,
) -> list[Tensor]:
    attention = functools.partial(
        sdpa.attend,
        offsets=offsets,
        lengths=host_offsets.diff().tolist(),
        spec=AttentionSpec(*options),
        prompts=listed(prompts),
    )
    # Within an operator autograd is off, but torch.func works.
    with _seeded(seed, query.device):
        pull_back = torch.func.vjp(attention, query, key, value)[1]
    return [result.contiguous() for result in pull_back(gradient)]


@contextmanager
def _seeded(seed: Tensor, device: torch.device) -> Iterator[None]:
    is_cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
    with torch.random.fork_rng(devices=[device] if is_cuda else []):
        generator.manual_seed(int(seed))
        yield


def _empty_outputs(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(*query.shape[:2], value.shape[2]), torch.empty(1, dtype=torch.int64, device="cpu")


def _empty_gradients(gradient: Tensor, seed: Tensor, *inputs: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:6])
    ctx.options = inputs[6:]


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    return *_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None, None, *(None for _ in ctx.options)


_forward.register_fake(_empty_outputs)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)
