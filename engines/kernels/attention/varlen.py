"""torch's variable-length FlashAttention: all of a row's documents in one kernel, on a GPU and in 16 bits."""

import functools
import inspect
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from engines.kernels import trials
from engines.kernels.attention import sdpa
from engines.kernels.attention.sdpa import AttentionSpec

# Older versions have no such argument, and hand grouped heads to the same kernel unchecked.
_GROUPED_HEADS: dict[str, Any] = {}
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    _GROUPED_HEADS["enable_gqa"] = True
# With no window at all, torch may choose cuDNN, which builds a plan for each new shape of batch.
_ENDLESS_WINDOW = 2**30
# Kernels work in tiles of up to 128 tokens, and torch chooses another way for longer documents.
_TRIAL_LENGTHS = (300, 1, 131, 24)
_TRIAL_WINDOW = 40


def attend(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, spec: AttentionSpec) -> Tensor:
    """Attend within each document. `spec` must have no cap or dropout."""
    if spec.is_causal:
        reach = (-1 if spec.window is None else spec.window - 1, 0)
    else:
        reach = ((spec.window or _ENDLESS_WINDOW) - 1,) * 2
    # It is only a bound, and at 1 the kernel takes a path that is meant for generation.
    longest = max(longest, 2)
    grouping = _GROUPED_HEADS if key.shape[1] != query.shape[1] else {}
    output = varlen_attn(
        query, key, value, offsets, offsets, longest, longest, scale=spec.scale, window_size=reach, **grouping
    )
    assert isinstance(output, Tensor)
    return output


@torch.compiler.assume_constant_result
def works(device: torch.device, dtype: torch.dtype, head_size: int, is_grouped: bool) -> bool:
    """Whether the kernel passes its trial. Not every GPU and head size has it."""
    if dtype not in (torch.bfloat16, torch.float16):
        return False
    name = "variable-length FlashAttention"
    if is_grouped:
        name += " with grouped heads"
    return trials.passes(name, _trial, device, dtype, head_size, is_grouped)


def _trial(device: torch.device, dtype: torch.dtype, head_size: int, is_grouped: bool) -> None:
    heads = (4, 2, 2) if is_grouped else (2, 2, 2)
    generator = torch.Generator(device).manual_seed(0)
    states = [
        torch.randn(sum(_TRIAL_LENGTHS), count, head_size, device=device, dtype=dtype, generator=generator)
        for count in heads
    ]
    offsets = torch.tensor(list(accumulate(_TRIAL_LENGTHS, initial=0)), dtype=torch.int32, device=device)
    for is_causal in (True, False):
        for window in (None, _TRIAL_WINDOW):
            # Not the default scale, so that a kernel that ignored it would fail.
            spec = AttentionSpec(1.25 * head_size**-0.5, is_causal, window)
            trials.assert_agrees(
                functools.partial(attend, offsets=offsets, longest=max(_TRIAL_LENGTHS), spec=spec),
                functools.partial(sdpa.by_document, lengths=_TRIAL_LENGTHS, spec=spec),
                *(tensor.requires_grad_() for tensor in states),
            )
