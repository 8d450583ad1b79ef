"""Attention over a row whose documents are a prompt and two answers, packed and through one dense mask.

A row lists its documents: each is the lengths of a prompt and two answers, or the one length of a plain document.
"""

import torch

from engines.data.batch import map_tensors
from engines.kernels.attention import packed
from engines.kernels.attention.packed import Documents

SCALE = 0.3


def inputs_of(row):
    return Documents.model_inputs([sum(parts) for parts in row], [parts[:2] if parts[1:] else None for parts in row])


def projections(row, dtype=torch.float32, head_size=8, key_heads=2):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(sum(map(sum, row)), heads, head_size, generator=generator).to(dtype)
        for heads in (4, key_heads, key_heads)
    ]


def attend_packed(*states, row, attend=packed.attend, **options):
    heads = (tensor[None].transpose(1, 2) for tensor in states)
    inputs = map_tensors(inputs_of(row), lambda tensor: tensor.to(states[0].device))
    return attend(None, *heads, None, scaling=SCALE, **options, **inputs)[0][0]


def places(row):
    """Each token's document, part and position."""
    tokens = [
        (document, part, index + (parts[0] if part else 0))
        for document, parts in enumerate(row)
        for part, length in enumerate(parts)
        for index in range(length)
    ]
    return torch.tensor(tokens).T


def masked(query, key, value, row, sliding_window=None, softcap=None, s_aux=None):
    document, part, position = places(row)
    distance = position[:, None] - position
    visible = (document[:, None] == document) & ((part[:, None] == part) | (part == 0))
    visible &= (distance >= 0) & (distance < (sliding_window or len(position)))
    key, value = (
        tensor.double().repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value)
    )
    scores = SCALE * torch.einsum("qhd,khd->hqk", query.double(), key)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if s_aux is not None:
        scores = torch.cat([scores, s_aux.double()[:, None, None].expand(-1, len(query), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=2)[..., : len(key)], value)


def with_gradients(function, states, **options):
    states = [tensor.detach().requires_grad_() for tensor in states]
    output = function(*states, **options)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output)
    return [output, *torch.autograd.grad(output, states, gradient)]
