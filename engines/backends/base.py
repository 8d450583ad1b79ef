"""The seam between the loop and the way that a step is run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from engines.errors import UsageError
from engines.models import quantised
from engines.models.formats import named_tensors
from engines.models.source import Blueprint
from engines.objectives.base import Batch, Outcome
from engines.world import World

MakeOptimizer = Callable[[nn.Module], Optimizer]


@dataclass(frozen=True)
class Piece:
    """A run of a flattened tensor's values, as a view of where this rank keeps them."""

    start: int
    values: Tensor


@dataclass(frozen=True)
class Span:
    """`size` values of the flattened parameter `name`, from `start`, lie at `offset` in a unit."""

    name: str
    start: int
    size: int
    offset: int


@dataclass(frozen=True)
class Unit:
    """A tensor that the optimizer updates: one parameter, or this rank's flat share of many."""

    parameter: Tensor
    spans: list[Span]


class Backend(ABC):
    """Lays a model out on the ranks, runs steps on it, and hands over or takes back its tensors by name."""

    shards_optimizer: bool
    optimizer: Optimizer

    def __init__(self, blueprint: Blueprint, world: World, dtype: torch.dtype) -> None:
        self.model = blueprint.model
        self.world = world
        tensors = named_tensors(self.model)
        self.shapes = {name: tensors[name].shape for name in blueprint.names}
        self.parameters = {name: p for name in self.shapes if isinstance(p := tensors[name], nn.Parameter)}
        self.parameter_count = quantised.parameter_count(self.model)
        stored = set(blueprint.format.names)
        for name, parameter in self.parameters.items():
            is_only_read = not parameter.requires_grad and name not in stored and parameter.ndim > 1
            self._allocate(parameter, dtype if is_only_read else self._parameter_dtype(dtype))
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(world.device)

    @abstractmethod
    def accumulate(self, batch: Batch, weight: float, *, is_last: bool) -> Outcome:
        """Add `weight` times the gradient of the batch's summed loss. Over the ranks, gradients add up too."""

    @abstractmethod
    def update(self, divisor: float) -> float:
        """Divide the gradient, clip it and step. Gives its norm before clipping; if not finite, nothing changed."""

    @abstractmethod
    def infer(self, batch: Batch) -> Outcome:
        """A forward pass alone."""

    @abstractmethod
    def units(self) -> list[Unit]:
        """What this rank's optimizer updates. Its state is `optimizer.state[unit.parameter]`."""

    def piece(self, name: str) -> Piece | None:
        """What this rank has of a tensor's master copy: all of it, or a part that no other rank has."""
        return Piece(0, self._tensor(name).detach().reshape(-1))

    @torch.no_grad()
    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Take whole tensors by name. A rank touches only the values that it keeps."""
        for name, tensor in tensors:
            if tensor.shape != self.shapes[name]:
                raise UsageError(f"{name} is stored as {tuple(tensor.shape)}, not as {tuple(self.shapes[name])}.")
            self._assign(name, tensor)

    def agree_on_buffers(self) -> None:
        """BatchNorm's statistics differ from rank to rank. Rank 0's are evaluated and saved."""
        for name in self.shapes:
            if self.world.size > 1 and name not in self.parameters:
                on_host = self._tensor(name).cpu().contiguous()
                self.world.broadcast(on_host)
                self._tensor(name).copy_(on_host)

    def close(self) -> None:  # noqa: B027 - most backends leave nothing behind
        """Take this backend's hooks off the model."""

    def _parameter_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def _parameter_device(self) -> torch.device:
        return self.world.device

    def _assign(self, name: str, tensor: Tensor) -> None:
        self._tensor(name).copy_(tensor)

    def _tensor(self, name: str) -> Tensor:
        # A forward pass may replace a buffer, so each is looked up anew.
        return self.parameters[name] if name in self.parameters else self.model.get_buffer(name)

    def _allocate(self, parameter: nn.Parameter, dtype: torch.dtype) -> None:
        """In place, so that ties and a caller's references to its parameters hold."""
        device = self._parameter_device()
        if parameter.is_meta:
            empty = torch.empty(parameter.shape, dtype=dtype, device=device)
            torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
        elif parameter.is_floating_point():
            parameter.data = parameter.data.to(device, dtype).contiguous()
        parameter.grad = None


def weighted(loss: Tensor, weight: float) -> Tensor:
    """What to call `backward` on. A loss that is not finite spoils the gradient, so that every rank skips the step."""
    return loss * torch.where(loss.detach().isfinite(), weight, torch.nan)
