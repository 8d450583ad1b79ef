"""The interface between the training loop and the code that runs a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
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
from engines.models.rnn_adapter import drop_weak_references
from engines.models.source import ModelHandle
from engines.objectives.base import LossOutput
from engines.system.seeds import seed_all
from engines.system.timeline import Timeline

MakeOptimizer = Callable[[nn.Module], Optimizer]


@dataclass(frozen=True)
class Step:
    """A replica's local batch for one optimizer step. Each micro-batch's summed loss is multiplied by `weight`."""

    micro_batches: Sequence[MicroBatch]
    weight: float
    number: int
    epoch: int
    seed: int

    def seed_dropout(self, mesh: Mesh, micro_batch: int, stage: int = 0) -> None:
        """A replica's tensor-parallel ranks draw the same masks, which keeps their unsharded weights equal."""
        seed_all(mesh.world.device, self.seed, "dropout", self.number, mesh.dp_sp_rank, stage, micro_batch)


class Scored(NamedTuple):
    """A micro-batch with its loss, count and predictions."""

    micro: MicroBatch
    output: LossOutput

    @classmethod
    def of(cls, micro: MicroBatch, output: LossOutput) -> "Scored":
        """With the loss detached, so that the autograd graph can be freed."""
        return cls(micro, output._replace(loss=output.loss.detach()))


def weighted(loss: Tensor, weight: float) -> Tensor:
    """What to call `backward` on. A non-finite loss makes the gradient NaN, so that every rank skips the step."""
    return loss * torch.where(loss.detach().isfinite(), weight, torch.nan)


class Backend(ABC):
    """Places a model on the ranks, runs steps on it, and reads or writes its tensors by name."""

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
        self._stored = set(handle.format.names if handle.is_saved else ())
        self._elsewhere: set[str] = set()

    @abstractmethod
    def accumulate(self, step: Step) -> list[Scored]:
        """Run a step's forward and backward passes, and sum the gradient over the replicas.

        Only one rank of each replica returns the outputs.
        """

    @abstractmethod
    def update(self, divisor: float) -> float:
        """Divide the gradient, clip it and step. Returns its norm before clipping; if not finite, no step is taken."""

    @abstractmethod
    def infer(self, micro_batches: Sequence[MicroBatch]) -> list[Scored]:
        """Run forward passes without gradients."""

    @abstractmethod
    def flat_params(self) -> list[FlatParam]:
        """The tensors that this rank's optimizer updates. Each one's state is `optimizer.state[each.parameter]`."""

    def generating(self) -> AbstractContextManager[bool]:
        """Collective. In the block, each rank can call `model.generate` on prompts of its own.

        Yields whether the ranks must do so in lockstep, because a forward pass calls collectives.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot generate.")

    @property
    def rank_name(self) -> str:
        """This rank's name in a profile."""
        return f"rank {self.world.rank}"

    def traffic(self) -> dict[str, int]:
        """Collective. The bytes sent over links in the last step, by their keys in metrics.jsonl."""
        return {}

    def local_slice(self, name: str) -> LocalSlice | None:
        """This rank's slice of a tensor's master copy, if any. Two ranks' slices are equal or disjoint."""
        return None if name in self._elsewhere else LocalSlice(0, self._tensor(name).detach().reshape(-1))

    def gatherer(self, names: Sequence[str]) -> Gatherer:
        """Collective. Returns what gathers these tensors, unsharded."""
        return Gatherer(self.world, self.shapes, self._local_slices(names))

    @torch.no_grad()
    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Load unsharded tensors by name. A rank reads only the values that it keeps."""
        for name, tensor in tensors:
            if tensor.shape != self.shapes[name]:
                raise UsageError(f"{name} is stored as {tuple(tensor.shape)}, not as {tuple(self.shapes[name])}.")
            if name not in self._elsewhere:
                self._assign(name, tensor)

    def sync_buffers(self) -> None:
        """Broadcast rank 0's buffers, to be evaluated and saved: BatchNorm's statistics differ from rank to rank."""
        buffers = [self._tensor(name) for name in self.shapes if name not in self.parameters]
        if self.world.size == 1 or not buffers:
            return
        joined = torch.cat([buffer.cpu().contiguous().view(-1).view(torch.uint8) for buffer in buffers])
        self.world.broadcast(joined)
        for buffer, part in zip(buffers, joined.split([buffer.nbytes for buffer in buffers]), strict=True):
            # The clone is aligned for the buffer's dtype.
            buffer.copy_(part.clone().view(buffer.dtype).view(buffer.shape))

    def close(self) -> None:  # noqa: B027 - most backends leave nothing behind
        """Remove this backend's hooks from the model."""

    def _local_slices(self, names: Sequence[str]) -> dict[str, LocalSlice]:
        return {name: local for name in names if (local := self.local_slice(name))}

    def _allocate_model(self, dtype: torch.dtype, elsewhere: Iterable[str] = ()) -> None:
        """Allocate the parameters, except those that other ranks or the remote side hold (`elsewhere`)."""
        self._elsewhere = set(elsewhere)
        drop_weak_references(self.model)
        for name, parameter in self.parameters.items():
            is_read_only = not parameter.requires_grad and name not in self._stored and parameter.ndim > 1
            if name not in self._elsewhere:
                self._allocate(parameter, dtype if is_read_only else self._parameter_dtype(dtype))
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
        """In place, so that tied weights and a caller's references to its parameters stay valid."""
        device = self._parameter_device()
        if parameter.is_meta:
            empty = torch.empty(parameter.shape, dtype=dtype, device=device)
            torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
        elif parameter.is_floating_point():
            parameter.data = parameter.data.to(device, dtype).contiguous()
        parameter.grad = None
