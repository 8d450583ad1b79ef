"""Lets several messages between the ranks share one all-reduce. A GPU idles for as long as each of these takes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from engines.distributed.world import World


def sum_each(world: World, *messages: Sequence[float]) -> list[list[float]]:
    """Collective. What `World.sum` would give for each message."""
    sums = iter(world.sum([value for message in messages for value in message]))
    return [list(islice(sums, len(message))) for message in messages]


def in_own_slot(world: World, value: float) -> list[float]:
    """A message whose sum lists every rank's value."""
    return [value if rank == world.rank else 0.0 for rank in range(world.size)]


class DeferredError:
    """`World.together` without an all-reduce of its own: the caller sends `has_occurred` along with another message."""

    def __init__(self) -> None:
        self._error: Exception | None = None

    @property
    def has_occurred(self) -> bool:
        """On this rank."""
        return self._error is not None

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Of several errors, the first is kept."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - raised again by raise_on_all
            if self._error is None:
                self._error = error

    def raise_on_all(self, world: World) -> None:
        """Collective. If any rank has caught an error, all raise, with its cause."""
        with world.together():
            if self._error is not None:
                raise self._error
