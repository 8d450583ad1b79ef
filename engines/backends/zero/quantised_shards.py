"""ZeRO-3 for quantised weights, which are not parameters and which DeepSpeed therefore does not see.

A block's codes and scales lie end to end in one buffer of bytes, of which each rank keeps an equal share. The buffer is
all-gathered for the block's forward pass, and again for its backward pass with any recomputation. So the collectives do
not depend on which of a block's layers a rank calls, or how often, as they would with experts or a tiled MLP.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engines.distributed.mesh import Mesh
from engines.distributed.world import World, peers_alive
from engines.models.quantised_linear import QuantisedLinear, WeightStore

logger = logging.getLogger(__name__)

# In bytes. bitsandbytes' kernels and NCCL's read several values at once.
_ALIGNMENT = 64
# torch 2.14 has a new name for it.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
# DeepSpeed takes this setting by either name.
_REUSE_KEYS, _DEFAULT_REUSE_DISTANCE = ("stage3_max_reuse_distance", "max_reuse_distance"), 1e9


class _Place(NamedTuple):
    """A tensor's bytes in its block's buffer."""

    start: int
    end: int
    dtype: torch.dtype


class _Gather(NamedTuple):
    buffer: Tensor
    work: Any


class QuantisedShards:
    """Shards the model's quantised layers over all the ranks, which are `group`. Construct it before they load.

    At most two blocks are gathered at a time: the one in use, and the next, which arrives meanwhile.
    """

    def __init__(self, model: nn.Module, world: World, group: Any) -> None:
        self._world, self._group = world, group
        self._gathered: dict[int, _Gather] = {}
        self._in_use: int | None = None
        self._is_backward = self._keeps_all = False
        self._layers: set[QuantisedLinear] = set()
        self._hooks: list[Any] = []
        self.shares: list[Tensor] = []
        """This rank's bytes of each block."""
        for block in _blocks(model):
            self._shard(block)

    @classmethod
    def of(cls, model: nn.Module, mesh: Mesh) -> "QuantisedShards | None":
        """Collective. None if there is nothing to shard, or no other rank."""
        if mesh.world.size == 1 or not _layers_of(model):
            return None
        shards = cls(model, mesh.world, mesh.dp_sp_group())
        megabytes = sum(share.nbytes for share in shards.shares) / 1e6
        logger.info("The quantised weights are sharded: each rank holds %s MB of them.", f"{megabytes:,.1f}")
        return shards

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Around a forward pass and its backward pass, if it has one. Afterwards nothing is gathered."""
        yield
        self._release_all()

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Collective. Keep every block gathered, so that a forward pass calls no collective. Use it in `gathering`."""
        self._keeps_all = True
        try:
            for block in range(len(self.shares)):
                self._use(block)
            yield
        finally:
            self._keeps_all = False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for layer in self._layers:
            layer.store = WeightStore()
        self._gathered.clear()
        self.shares.clear()

    def write(self, block: int, place: _Place, tensor: Tensor) -> None:
        """Keep those of a tensor's bytes that fall into this rank's share."""
        assert (tensor.nbytes, tensor.dtype) == (place.end - place.start, place.dtype)
        self._release_all()
        share = self.shares[block]
        first = self._world.rank * len(share)
        start, end = max(place.start, first), min(place.end, first + len(share))
        if start < end:
            share[start - first : end - first] = tensor.view(torch.uint8)[start - place.start : end - place.start]

    def read(self, block: int, place: _Place) -> Tensor:
        """Collective unless the block is in use. It is not if a layer is used from outside of its block's call."""
        if block != self._in_use:
            self._use(block)
        return self._gathered[block].buffer[place.start : place.end].view(place.dtype)

    def _shard(self, block: nn.Module) -> None:
        index, size = len(self.shares), 0
        for layer in _layers_of(block):
            # A layer that several blocks share belongs to the first.
            if layer not in self._layers:
                places = []
                for tensor in layer.empty_tensors():
                    places.append(_Place(size, size + tensor.nbytes, tensor.dtype))
                    size += _aligned(tensor.nbytes)
                layer.store = _ShardedStore(self, index, places)
                self._layers.add(layer)
        if size == 0:
            return
        self.shares.append(torch.zeros(_aligned(size / self._world.size), dtype=torch.uint8, device=self._world.device))
        # A layer outside all blocks is gathered when it is read. With hooks, its parent would not be fused.
        if not isinstance(block, QuantisedLinear):
            self._hooks += [
                block.register_forward_pre_hook(partial(self._before_forward, index)),
                block.register_forward_hook(partial(self._after_forward, index)),
            ]

    def _before_forward(self, block: int, *_: Any) -> None:
        self._use(block)

    def _after_forward(self, block: int, _module: nn.Module, _inputs: Any, outputs: Any) -> None:
        # Some versions of transformers run a block's hooks again when they recompute it.
        if self._is_backward:
            return
        self._release(block)
        hidden = outputs[0] if isinstance(outputs, tuple | list) else outputs
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(partial(self._before_backward, block))

    def _before_backward(self, block: int, _gradient: Tensor) -> None:
        self._is_backward = True
        self._use(block)

    def _use(self, block: int) -> None:
        following = block - 1 if self._is_backward else block + 1
        for other in self._gathered.keys() - {block, following}:
            self._release(other)
        with peers_alive():
            for index in (block, following):
                if 0 <= index < len(self.shares) and index not in self._gathered:
                    self._gathered[index] = self._start_gather(self.shares[index])
            self._gathered[block].work.wait()
        self._in_use = block

    def _start_gather(self, share: Tensor) -> _Gather:
        buffer = share.new_empty(len(share) * self._world.size)
        return _Gather(buffer, _all_gather(buffer, share, group=self._group, async_op=True))

    def _release(self, block: int) -> None:
        if block == self._in_use:
            self._in_use = None
        if block in self._gathered and not self._keeps_all:
            # A block that was fetched ahead in vain may still be arriving.
            with peers_alive():
                self._gathered.pop(block).work.wait()

    def _release_all(self) -> None:
        for block in list(self._gathered):
            self._release(block)
        self._is_backward = False


class _ShardedStore(WeightStore):
    def __init__(self, shards: QuantisedShards, block: int, places: Sequence[_Place]) -> None:
        self._shards, self._block, self._places = shards, block, places

    def put(self, tensors: Sequence[Tensor]) -> None:
        for place, tensor in zip(self._places, tensors, strict=True):
            self._shards.write(self._block, place, tensor)

    def get(self) -> Sequence[Tensor]:
        return [self._shards.read(self._block, place) for place in self._places]


def scale_reuse_distance(zero_config: dict[str, Any], model: nn.Module) -> None:
    """Make ZeRO-3's reuse distance span as many layers as it would if DeepSpeed could count the quantised weights.

    Whenever it has traced a pass, DeepSpeed walks that far ahead from every module. Counting only the adapters, it
    would walk to the end of the pass each time, which takes time quadratic in the model's depth.
    """
    if quantised := sum(layer.in_features * layer.out_features for layer in _layers_of(model)):
        trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        key = next((key for key in _REUSE_KEYS if key in zero_config), _REUSE_KEYS[0])
        distance = float(zero_config.get(key, _DEFAULT_REUSE_DISTANCE))
        zero_config[key] = round(distance * trainable / (trainable + quantised))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost members of the model's lists of modules, and each quantised layer outside of those."""
    lists = nn.ModuleList, nn.Sequential
    for child in module.children():
        if isinstance(child, QuantisedLinear) or (isinstance(module, lists) and not isinstance(child, lists)):
            yield child
        else:
            yield from _blocks(child)


def _layers_of(module: nn.Module) -> list[QuantisedLinear]:
    return [layer for layer in module.modules() if isinstance(layer, QuantisedLinear)]


def _aligned(size: float) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT
