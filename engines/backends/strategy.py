"""Where a run's model lives: on the launched ranks, unless a subclass says otherwise."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from engines.backends.data_parallel import MakeBackend, choose_backend
from engines.backends.remote import RemoteSide
from engines.config.run_config import RunConfig
from engines.data.loader import Loader
from engines.distributed.mesh import Mesh
from engines.models.formats import FolderFormat
from engines.models.source import ModelHandle
from engines.storage.run_folder import RunFolder


class Placement:
    remote_side = RemoteSide()

    def opened(self, run: RunFolder) -> AbstractContextManager[None]:
        """Held for the length of the run."""
        return nullcontext()

    def prepare(self, handle: ModelHandle, run_config: RunConfig) -> None:
        """Settle which parameters train."""

    def choose_backend(self, run_config: RunConfig, handle: ModelHandle, loader: Loader) -> MakeBackend:
        return choose_backend(run_config, handle, loader)

    def checkpoint_format(self, handle: ModelHandle) -> FolderFormat:
        return handle.format

    def identity(self) -> dict[str, Any]:
        """What of this placement decides the result. Checkpoints store the keys."""
        return {}

    def status(self) -> dict[str, Any]:
        """What it adds to run.json."""
        return {}

    def min_micro_batches(self, mesh: Mesh) -> int:
        """A pipeline idles for `stages - 1` passes of each step, which is a third of the time at most with so many."""
        return 2 * mesh.pp_size if mesh.pp_size > 1 else 1

    def layout(self, run_config: RunConfig) -> str:
        return run_config.layout

    def name_of_rank(self, mesh: Mesh) -> str:
        place = f", stage {mesh.pp_rank}" if mesh.pp_size > 1 else f", shard {mesh.tp_rank}" if mesh.tp_size > 1 else ""
        return f"rank {mesh.world.rank}{place}"
