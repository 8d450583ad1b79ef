"""Initialises the two factors of a new low-rank bottleneck."""

from collections.abc import Iterator

import torch
from torch import Tensor

from engines.data.loader import Loader, MicroBatch
from engines.data.sampler import Position
from engines.models import bottleneck
from engines.models.formats import named_tensors
from engines.models.pretrained import Pretrained
from engines.split.edge_backend import EdgeBackend
from engines.split.halves import SplitPoint

_TOKENS = 4096


def starting_factors(
    split_point: SplitPoint, base: Pretrained, backend: EdgeBackend, loader: Loader
) -> dict[str, Tensor]:
    """The factors, by their names in a model with a bottleneck."""
    if split_point.method == "pca":
        return principal_components(backend.activations(_first_batches(loader)), split_point.rank)
    original = base.handle(seed=0)
    own = set(map(id, bottleneck.first_matrix(original.model, split_point.layer).parameters()))
    wanted = {name for name, tensor in named_tensors(original.model).items() if id(tensor) in own}
    found = (tensor for name, tensor in original.tensors(backend.world) if name in wanted)
    bias, weight = sorted((next(found), next(found)), key=Tensor.dim)
    return singular_terms(weight, bias, split_point.rank)


def singular_terms(weight: Tensor, bias: Tensor, rank: int) -> dict[str, Tensor]:
    """The best approximation of a linear layer with this rank, by SVD."""
    u, sigma, vt = torch.linalg.svd(weight.float(), full_matrices=False)
    down = {"weight": vt[:rank], "bias": torch.zeros(rank), "scale": sigma[:rank]}
    return _named(down, {"weight": u[:, :rank], "bias": bias})


def principal_components(activations: Tensor, rank: int) -> dict[str, Tensor]:
    """The projection that keeps the most of these rows' variance."""
    mean = activations.double().mean(dim=0)
    centred = activations.double() - mean
    components = torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)[:, :rank]
    down = {"weight": components.T, "bias": -components.T @ mean, "scale": torch.ones(rank)}
    return _named(down, {"weight": components, "bias": mean})


def _named(down: dict[str, Tensor], up: dict[str, Tensor]) -> dict[str, Tensor]:
    modules = ((bottleneck.DOWN, down), (bottleneck.UP, up))
    return {f"{name}.{key}": value.float().contiguous() for name, own in modules for key, value in own.items()}


def _first_batches(loader: Loader) -> Iterator[MicroBatch]:
    sampler, tokens = loader.sampler, 0
    for number in range(sampler.steps_per_epoch):
        for micro in loader.step_at(sampler.advanced(Position(), number)):
            tokens += micro.batch.tokens
            yield micro
        if tokens >= _TOKENS:
            return
