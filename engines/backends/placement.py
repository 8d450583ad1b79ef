"""Where a run's model lives: on the launched ranks, unless a subclass says otherwise."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from engines.backends.remote import Counterpart
from engines.backends.strategy import MakeBackend, choose_backend
from engines.config.run_config import Recipe
from engines.data.loader import Feed
from engines.distributed.mesh import Grid
from engines.models.formats import FolderFormat
from engines.models.source import Blueprint
from engines.storage.run_folder import RunFolder


class Placement:
    counterpart = Counterpart()

    def opened(self, run: RunFolder) -> AbstractContextManager[None]:
        """Held for the length of the run."""
        return nullcontext()

    def prepare(self, blueprint: Blueprint, recipe: Recipe) -> None:
        """Settle which parameters train."""

    def choose_backend(self, recipe: Recipe, blueprint: Blueprint, feed: Feed) -> MakeBackend:
        return choose_backend(recipe, blueprint, feed)

    def checkpoint_format(self, blueprint: Blueprint) -> FolderFormat:
        return blueprint.format

    def identity(self) -> dict[str, Any]:
        """What of this placement decides the result. Checkpoints store the keys."""
        return {}

    def status(self) -> dict[str, Any]:
        """What it adds to run.json."""
        return {}

    def least_passes(self, grid: Grid) -> int:
        """A pipeline idles for `stages - 1` passes of each step, which is a third of the time at most with so many."""
        return 2 * grid.stages if grid.stages > 1 else 1

    def layout(self, recipe: Recipe) -> str:
        return recipe.layout

    def name_of_rank(self, grid: Grid) -> str:
        place = f", stage {grid.stage}" if grid.stages > 1 else f", shard {grid.shard}" if grid.shards > 1 else ""
        return f"rank {grid.world.rank}{place}"
