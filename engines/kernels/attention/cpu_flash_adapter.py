"""torch's flash attention for a CPU over packed documents, as one operator that a compiled graph can hold.

It computes in fp32 and keeps its tensors as they came, and the output only once. That takes the kernel's forward and
backward operators, which are private to torch. tests/engines/kernels/test_attention.py fails if they change.

A second answer attends to its own past and to the shared prompt in two calls, neither of which needs a mask. Their
outputs are merged by their log-sum-exps. Given the merged output and log-sum-exp, the backward operator computes
exactly each call's part of the gradient. With AMX, such a row's forward pass stays in bf16, which is twice as fast.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from engines.kernels.attention.sdpa import AttentionSpec, at_least_fp32, batches

_Tensors = TypeVar("_Tensors", bound=tuple[Tensor, ...])


def attend(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, spec: AttentionSpec, prompts: Tensor | None = None
) -> Tensor:
    """Attend within each document, given the tensors of `Documents`. `spec` must have no window, cap or dropout."""
    return _forward(query, key, value, offsets, prompts, spec.is_causal, spec.scale)[0]


@torch.library.custom_op("engines::packed_attention", mutates_args=(), device_types="cpu")
def _forward(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, prompts: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    keeps_bf16 = prompts is not None and query.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16")
    cast = Tensor.bfloat16 if keeps_bf16 else at_least_fp32
    results = [
        kernel(*map(cast, views), 0.0, is_causal, scale=scale)
        for views in batches(offsets.diff().tolist(), query, key, value)
    ]
    for answer, prompt, (output, log_sums), _ in _second_answers(offsets, prompts, results):
        states = (cast(_as_batch(tensor)) for tensor in (query[answer], key[prompt], value[prompt]))
        (prompt_output,), (prompt_log_sums,) = kernel(*states, 0.0, False, scale=scale)
        prompt_share = (prompt_log_sums - log_sums).sigmoid_()[..., None]
        output.copy_(at_least_fp32(output).lerp_(at_least_fp32(prompt_output), prompt_share))
        log_sums.copy_(torch.logaddexp(log_sums, prompt_log_sums))
    return _joined(results, _empty_outputs(query))


@torch.library.custom_op("engines::packed_attention_backward", mutates_args=(), device_types="cpu")
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    prompts: Tensor | None,
    output: Tensor,
    log_sums: Tensor,
    gradient: Tensor,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    results = [
        kernel(*map(at_least_fp32, views), 0.0, is_causal, scale=scale)
        for views in batches(offsets.diff().tolist(), gradient, query, key, value, output, log_sums)
    ]
    for answer, prompt, (grad_query, _, _), (_, grad_key, grad_value) in _second_answers(offsets, prompts, results):
        parts = gradient[answer], query[answer], key[prompt], value[prompt], output[answer], log_sums[answer]
        states = (at_least_fp32(_as_batch(tensor)) for tensor in parts)
        (to_query,), (to_key,), (to_value,) = kernel(*states, 0.0, False, scale=scale)
        grad_query.add_(to_query)
        grad_key[:, : to_key.shape[1]].add_(to_key)
        grad_value[:, : to_value.shape[1]].add_(to_value)
    return _joined(results, _empty_gradients(query, key, value))


def _second_answers(
    offsets: Tensor, prompts: Tensor | None, results: list[_Tensors]
) -> Iterator[tuple[slice, slice, tuple[Tensor, ...], tuple[Tensor, ...]]]:
    """Yield each second answer's tokens, its prompt's, and views of the results of its segment and of the prompt's."""
    if prompts is None:
        return
    starts = offsets.tolist()
    by_segment = [views for batch in results for views in zip(*batch, strict=True)]
    for index, length in enumerate(prompts.tolist()):
        if length:
            answer, prompt = slice(*starts[index : index + 2]), slice(starts[index - 1], starts[index - 1] + length)
            yield answer, prompt, by_segment[index], by_segment[index - 1]


def _as_batch(states: Tensor) -> Tensor:
    return states[None].transpose(1, 2)


def _joined(results: list[_Tensors], targets: _Tensors) -> _Tensors:
    """Concatenate and cast the documents' results in a single copy."""
    for parts, target in zip(zip(*results, strict=True), targets, strict=True):
        torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts], out=target)
    return targets


def _empty_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    precise = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=precise)


def _empty_gradients(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.is_causal, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *_backward(*ctx.saved_tensors, gradient, ctx.is_causal, ctx.scale), None, None, None, None


_forward.register_fake(_empty_outputs)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)
