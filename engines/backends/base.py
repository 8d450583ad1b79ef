"""The seam between the loop and the way that a step is run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from engines.backends.gathering import Gatherer
from engines.backends.slices import FlatParam, LocalSlice
from engines.data.loader import MicroBatch
from engines.distributed.mesh import Mesh
from engines.errors import UsageError
from engines.models import quantised
from engines.models.formats import FolderFormat, named_tensors
from engines.models.source import ModelHandle
from engines.objectives.base import LossOutput
from engines.system.seeds import seed_all
from engines.system.timeline import Timeline


@dataclass(frozen=True)
class Step:
    """A replica's share of an optimizer step. The gradient of each micro-batch's summed loss counts `weight` times."""

    micro_batches: Sequence[MicroBatch]
    weight: float
    number: int
    epoch: int
    seed: int

    def seed_dropout(self, mesh: Mesh, micro_batch: int, stage: int = 0) -> None:
        """A replica's shards draw the same masks, which keeps the weights that they all hold equal."""
        seed_all(mesh.world.device, self.seed, "dropout", self.number, mesh.dp_rank, stage, micro_batch)


class Scored(NamedTuple):
    micro: MicroBatch
    output: LossOutput

    @classmethod
    def of(cls, micro: MicroBatch, output: LossOutput) -> "Scored":
        return cls(micro, output._replace(loss=output.loss.detach()))


def weighted(loss: Tensor, weight: float) -> Tensor:
    """What to call `backward` on. A loss that is not finite spoils the gradient, so that every rank skips the step."""
    return loss * torch.where(loss.detach().isfinite(), weight, torch.nan)


MakeOptimizer = Callable[[nn.Module], Optimizer]


class Backend(ABC):
    """Lays a model out on the ranks, runs steps on it, and hands over or takes back its tensors by name."""

    optimizer: Optimizer

    def __init__(self, handle: ModelHandle, mesh: Mesh) -> None:
        self.model = handle.model
        self.mesh, self.world = mesh, mesh.world
        self.timeline = Timeline(mesh.world.device)
        self.checkpoint_format: FolderFormat = handle.format
        """Which tensors this backend's checkpoints hold, and under which names."""
        tensors = named_tensors(self.model)
        self.shapes = {name: tensors[name].shape for name in handle.names}
        self.parameters = {name: p for name in self.shapes if isinstance(p := tensors[name], nn.Parameter)}
        self.parameter_count = quantised.parameter_count(self.model)
        self._stored = set(handle.format.names)
        self._elsewhere: set[str] = set()

    @abstractmethod
    def accumulate(self, step: Step) -> list[Scored]:
        """Add up a step's gradient, over the replicas too. Of a replica's ranks, one gives the outcomes."""

    @abstractmethod
    def update(self, divisor: float) -> float:
        """Divide the gradient, clip it and step. Gives its norm before clipping; if not finite, nothing changed."""

    @abstractmethod
    def infer(self, micro_batches: Sequence[MicroBatch]) -> list[Scored]:
        """Forward passes alone."""

    @abstractmethod
    def flat_params(self) -> list[FlatParam]:
        """What this rank's optimizer updates. Its state is `optimizer.state[unit.parameter]`."""

    @property
    def rank_name(self) -> str:
        """This rank's name in a profile."""
        return f"rank {self.world.rank}"

    def traffic(self) -> dict[str, int]:
        """Collective. The bytes that crossed links in the last step, by their names in metrics.jsonl."""
        return {}

    def local_slice(self, name: str) -> LocalSlice | None:
        """What this rank has of a tensor's master copy. Two ranks' pieces are the same, or do not overlap."""
        return None if name in self._elsewhere else LocalSlice(0, self._tensor(name).detach().reshape(-1))

    def gatherer(self, names: Sequence[str]) -> Gatherer:
        """Collective. A way to get these tensors whole."""
        return Gatherer(self.world, self.shapes, {name: local for name in names if (local := self.local_slice(name))})

    @torch.no_grad()
    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Take whole tensors by name. A rank touches only the values that it keeps."""
        for name, tensor in tensors:
            if tensor.shape != self.shapes[name]:
                raise UsageError(f"{name} is stored as {tuple(tensor.shape)}, not as {tuple(self.shapes[name])}.")
            if name not in self._elsewhere:
                self._assign(name, tensor)

    def sync_buffers(self) -> None:
        """BatchNorm's statistics differ from rank to rank. Rank 0's are evaluated and saved."""
        for name in self.shapes:
            if self.world.size > 1 and name not in self.parameters:
                on_host = self._tensor(name).cpu().contiguous()
                self.world.broadcast(on_host)
                self._tensor(name).copy_(on_host)

    def close(self) -> None:  # noqa: B027 - most backends leave nothing behind
        """Take this backend's hooks off the model."""

    def _allocate_model(self, dtype: torch.dtype, elsewhere: Iterable[str] = ()) -> None:
        """Give the parameters their memory, except those that are held `elsewhere`."""
        self._elsewhere = set(elsewhere)
        for name, parameter in self.parameters.items():
            is_only_read = not parameter.requires_grad and name not in self._stored and parameter.ndim > 1
            if name not in self._elsewhere:
                self._allocate(parameter, dtype if is_only_read else self._parameter_dtype(dtype))
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.world.device)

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
