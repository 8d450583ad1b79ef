"""torch's variable-length FlashAttention: all of a row's documents in one kernel, on a GPU and in 16 bits."""

import functools
import inspect
from collections.abc import Sequence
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
# Two pairs and a plain document. One second answer is a single token, and one is longer than a tile.
_TRIAL_SEGMENTS, _TRIAL_PROMPTS = (300, 1, 24, 50, 131), (0, 170, 0, 0, 9)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    longest: int,
    spec: AttentionSpec,
    shared_keys: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Attend within each document. `spec` must have no cap or dropout.

    `shared_keys` is the result of `keys_with_prompts`. A second answer then has more keys than queries, and the kernel
    aligns the last of each, for its causal mask and its window.
    """
    key_offsets = offsets
    if shared_keys is not None:
        indices, key_offsets = shared_keys
        # No key is taken more than twice, so the order of the backward pass's atomic additions cannot change a sum.
        key, value = key.index_select(0, indices), value.index_select(0, indices)
    if spec.is_causal:
        reach = (-1 if spec.window is None else spec.window - 1, 0)
    else:
        reach = ((spec.window or _ENDLESS_WINDOW) - 1,) * 2
    # It is only a bound, and at 1 the kernel takes a path that is meant for generation.
    longest = max(longest, 2)
    grouping = _GROUPED_HEADS if key.shape[1] != query.shape[1] else {}
    output = varlen_attn(
        query, key, value, offsets, key_offsets, longest, longest, scale=spec.scale, window_size=reach, **grouping
    )
    assert isinstance(output, Tensor)
    return output


def keys_with_prompts(lengths: Sequence[int], prompts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the indices that put each shared prompt's keys before its second answer's too, and their offsets."""
    tokens = torch.arange(sum(lengths)).split(list(lengths))
    keys = [torch.cat([tokens[index - 1][:prompt], tokens[index]]) for index, prompt in enumerate(prompts)]
    return torch.cat(keys), _offsets([len(indices) for indices in keys])


@torch.compiler.assume_constant_result
def works(device: torch.device, dtype: torch.dtype, head_size: int, is_grouped: bool, is_shared: bool = False) -> bool:
    """Whether the kernel passes its trial. Not every GPU and head size has it."""
    if dtype not in (torch.bfloat16, torch.float16):
        return False
    name = "variable-length FlashAttention"
    if is_grouped:
        name += " with grouped heads"
    if is_shared:
        return trials.passes(f"{name} over shared prompts", _shared_trial, device, dtype, head_size, is_grouped)
    return trials.passes(name, _trial, device, dtype, head_size, is_grouped)


def _offsets(lengths: Sequence[int]) -> Tensor:
    return torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32)


def _trial(device: torch.device, dtype: torch.dtype, head_size: int, is_grouped: bool) -> None:
    states = _random_states(sum(_TRIAL_LENGTHS), device, dtype, head_size, is_grouped)
    offsets = _offsets(_TRIAL_LENGTHS).to(device)
    for is_causal in (True, False):
        for window in (None, _TRIAL_WINDOW):
            # Not the default scale, so that a kernel that ignored it would fail.
            spec = AttentionSpec(1.25 * head_size**-0.5, is_causal, window)
            trials.assert_agrees(
                functools.partial(attend, offsets=offsets, longest=max(_TRIAL_LENGTHS), spec=spec),
                functools.partial(sdpa.by_document, lengths=_TRIAL_LENGTHS, spec=spec),
                *states,
            )


def _shared_trial(device: torch.device, dtype: torch.dtype, head_size: int, is_grouped: bool) -> None:
    """A kernel that aligned the first query with the first key would give wrong results, and no error."""
    states = _random_states(sum(_TRIAL_SEGMENTS), device, dtype, head_size, is_grouped)
    offsets, longest = _offsets(_TRIAL_SEGMENTS).to(device), max(_TRIAL_SEGMENTS)
    indices, key_offsets = keys_with_prompts(_TRIAL_SEGMENTS, _TRIAL_PROMPTS)
    shared_keys = indices.to(device), key_offsets.to(device)
    for window in (None, _TRIAL_WINDOW):
        spec = AttentionSpec(1.25 * head_size**-0.5, window=window)
        trials.assert_agrees(
            functools.partial(attend, offsets=offsets, longest=longest, spec=spec, shared_keys=shared_keys),
            functools.partial(sdpa.by_document, lengths=_TRIAL_SEGMENTS, spec=spec, prompts=_TRIAL_PROMPTS),
            *states,
        )


def _random_states(
    tokens: int, device: torch.device, dtype: torch.dtype, head_size: int, is_grouped: bool
) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return [
        torch.randn(tokens, heads, head_size, device=device, dtype=dtype, generator=generator, requires_grad=True)
        for heads in ((4, 2, 2) if is_grouped else (2, 2, 2))
    ]
