"""Combines several small messages into one all-reduce, since the GPU is idle during each all-reduce."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from engines.distributed.world import World


def sum_each(world: World, *messages: Sequence[float]) -> list[list[float]]:
    """Collective. Return what `World.sum` would for each message, using a single all-reduce."""
    sums = iter(world.sum([value for message in messages for value in message]))
    return [list(islice(sums, len(message))) for message in messages]


def in_own_slot(world: World, value: float) -> list[float]:
    """Return a message that is zero but for this rank's entry, so that its sum lists every rank's value."""
    return [value if rank == world.rank else 0.0 for rank in range(world.size)]


class DeferredError:
    """Like `World.together`, without its own all-reduce: the caller sends `has_occurred` with another message."""

    def __init__(self) -> None:
        self._error: Exception | None = None

    @property
    def has_occurred(self) -> bool:
        """Whether this rank has caught an error."""
        return self._error is not None

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Catch the block's error. If there are several, the first is kept."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - raised again by raise_on_all
            if self._error is None:
                self._error = error

    def raise_on_all(self, world: World) -> None:
        """Collective. If any rank has caught an error, raise on every rank, with its cause."""
        with world.together():
            if self._error is not None:
                raise self._error
