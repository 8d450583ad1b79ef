"""Keeps ZeRO's collectives equal on all ranks when their micro-batches have different numbers of tiles."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from engines.backends.zero import deepspeed_adapter
from engines.data.batch import Batch
from engines.data.loader import MicroBatch
from engines.distributed.world import World
from engines.kernels.tiling.mlps import TiledMlps


class AgreedTiling:
    """ZeRO reduces gradients in the order in which they arrive, and a tiled MLP's arrive in another order.

    So if any rank has a long micro-batch, all ranks tile all of theirs. Stage 3 then also gathers an MLP's weights
    once for all its tiles. The constructor is collective.
    """

    def __init__(self, tiles: TiledMlps, engine: Any, world: World, *, shards_parameters: bool) -> None:
        self._tiles, self._engine, self._world = tiles, engine, world
        self._shards_parameters = shards_parameters
        self._is_possible = bool(world.max([len(tiles.found)])[0])
        self._was_long = False

    @contextmanager
    def applied(self, micro_batches: Sequence[MicroBatch]) -> Iterator[None]:
        """Collective, unless no rank has MLPs to tile or the step is known to be short."""
        if not self._is_possible:
            yield
            return
        is_long = self._is_long(micro_batches)
        if self._shards_parameters and is_long != self._was_long:
            deepspeed_adapter.drop_trace(self._engine)
        self._was_long = is_long
        with ExitStack() as stack:
            stack.enter_context(self._tiles.decided(is_long=is_long))
            for mlp in self._tiles.mlps if self._shards_parameters and is_long else ():
                stack.enter_context(deepspeed_adapter.gathering_at_once(mlp))
            yield

    def _is_long(self, micro_batches: Sequence[MicroBatch]) -> bool:
        limit = self._tiles.max_tokens
        if all(micro.largest_in_step is not None and micro.largest_in_step <= limit for micro in micro_batches):
            return False
        has_long = any(_padded_tokens(micro.batch) > limit for micro in micro_batches)
        # A caller may have hooked the MLPs of one rank alone, which then cannot tile them.
        count = len(self._tiles.mlps)
        any_has_long, most, negated_least = self._world.max([has_long, count, -count])
        return bool(any_has_long) and most == -negated_least


def _padded_tokens(batch: Batch) -> int:
    ids = batch.inputs.get("input_ids") if isinstance(batch.inputs, Mapping) else None
    return batch.tokens if ids is None else ids.numel()
