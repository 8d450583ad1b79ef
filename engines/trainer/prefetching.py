"""Reads the next step's micro-batches while the device still works on this step's."""

from collections.abc import Generator, Sequence

import torch

from engines.checkpoint.state import TrainState
from engines.data.loader import Loader, MicroBatch
from engines.distributed.exchanges import DeferredError
from engines.distributed.mesh import Mesh
from engines.system.seeds import keeping_generators


class Prefetcher:
    """Reads on the loop's own thread: datasets and collators seed the global generators, which dropout draws from.

    An error in reading a step is raised when that step is taken, so the one before it is recorded and saved first.
    """

    def __init__(self, loader: Loader, state: TrainState, mesh: Mesh) -> None:
        self._mesh, self._steps = mesh, _remaining_steps(loader, state)
        self._micro_batches: list[MicroBatch] = []
        self._sums: Sequence[float] | None = None
        self._error = DeferredError()
        self.max_tokens = 0
        """The tokens of the largest micro-batch in the step that was last taken."""

    def take(self) -> tuple[list[MicroBatch], float]:
        """The next step's micro-batches, and all ranks' count of targets (at least 1). Collective unless read ahead."""
        sums = self._sums or self._mesh.world.sum(self.read_ahead())
        self._sums = None
        targets, failed_ranks = sums
        if failed_ranks:
            self._error.raise_on_all(self._mesh.world)
        self.max_tokens = max(micro.batch.tokens for micro in self._micro_batches)
        return self._micro_batches, targets or 1

    def read_ahead(self) -> list[float]:
        """Read the next step. Returns numbers for the caller to all-reduce with its own, and to pass to `receive`."""
        self._micro_batches = []
        with self._error.catching(), keeping_generators(torch.device("cpu")):
            self._micro_batches = next(self._steps, [])
        targets = sum(micro.batch.targets for micro in self._micro_batches if micro.examples)
        return [targets if self._mesh.reports_loss else 0, self._error.has_occurred]

    def receive(self, sums: Sequence[float]) -> None:
        self._sums = sums

    def restart(self, loader: Loader, state: TrainState) -> None:
        """Drop what was read ahead, and continue with another loader. An error stays: a stream cannot read past it."""
        _, failed_ranks = self._sums or (0, 0)
        if failed_ranks:
            return
        self.close()
        self._steps, self._sums = _remaining_steps(loader, state), None

    def close(self) -> None:
        """End the data workers."""
        self._steps.close()


def _remaining_steps(loader: Loader, state: TrainState) -> Generator[list[MicroBatch], None, None]:
    return loader.steps(state.position, max(state.total_steps - state.step, 0))
