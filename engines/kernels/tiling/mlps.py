"""Decides which micro-batches are tiled, and temporarily overrides the `forward` of a model's MLPs."""

import functools
import logging
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from engines.kernels import torch_adapter
from engines.kernels.tiling.function import can_tile, in_tiles, token_count
from engines.models.overriding import overriding

logger = logging.getLogger(__name__)

TILE_TOKENS = {"cuda": 16_384, "cpu": 2048}
"""The most tokens in a tile, by the type of device. By default, only an example that runs alone has more."""


class TiledMlps:
    """Tiles a micro-batch of more than `max_tokens`, and leaves the others as they are. No module is replaced.

    With no MLPs, it does nothing.
    """

    def __init__(self, mlps: Sequence[nn.Module] = (), max_tokens: int = 0) -> None:
        self.found, self.max_tokens = mlps, max_tokens
        self._decision: bool | None = None
        self._is_announced = False

    @property
    def mlps(self) -> list[nn.Module]:
        """The MLPs that can be tiled now. A caller's hook inside one would see tiles, and no gradients."""
        return [mlp for mlp in self.found if not any(map(torch_adapter.needs_whole_calls, list(mlp.modules())[1:]))]

    def is_long(self, hidden: Any) -> bool:
        """Whether the micro-batch that has these hidden states is tiled."""
        if not (self.found and isinstance(hidden, Tensor)):
            return False
        return token_count(hidden) > self.max_tokens if self._decision is None else self._decision

    @contextmanager
    def decided(self, *, is_long: bool) -> Iterator[None]:
        """Tile every micro-batch within the block, or none, for a backend whose ranks must all do the same."""
        with overriding(self, _decision=is_long):
            yield

    @contextmanager
    def applied(self, except_for: Container[nn.Module] = ()) -> Iterator[None]:
        """Apply it after the fused layers, since a tile is computed by whichever `forward` the MLP has by then."""
        with ExitStack() as stack:
            tileable = set(self.mlps)
            for mlp in self.found:
                if mlp not in except_for:
                    forward = functools.partial(self._forward, mlp, mlp.forward, mlp in tileable)
                    stack.enter_context(overriding(mlp, forward=forward))
            yield

    def _forward(
        self, mlp: nn.Module, forward: Callable[..., Tensor], is_tileable: bool, /, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not (args and self.is_long(args[0]) and can_tile(args, kwargs)):
            return forward(*args, **kwargs)
        if not self._is_announced:
            self._announce()
        return in_tiles(mlp, forward, self.max_tokens, args, kwargs) if is_tileable else forward(*args, **kwargs)

    def _announce(self) -> None:
        self._is_announced = True
        if hooked := len(self.found) - len(self.mlps):
            logger.warning(
                "%d of %d MLPs are not tiled, and need more memory, since there are hooks inside them.",
                *(hooked, len(self.found)),
            )
        if hooked < len(self.found):
            logger.info("Long micro-batches go through the MLPs in tiles of up to %s tokens.", f"{self.max_tokens:,}")
