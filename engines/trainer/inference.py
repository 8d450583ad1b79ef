"""An evaluation on its own: no optimizer, and no output folder."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from torch import nn

from engines.backends.placement import Placement
from engines.backends.strategy import choose_backend
from engines.config import precision
from engines.config.run_config import agree
from engines.data.dataset import Data
from engines.data.loader import Feed
from engines.distributed import lost_ranks
from engines.distributed.world import World, sharing_cores
from engines.models.source import blueprint_of
from engines.objectives.base import Objective
from engines.settings import Settings
from engines.system.seeds import keeping_generators
from engines.trainer import out_of_memory
from engines.trainer.evaluator import Evaluator
from engines.trainer.task import scoring_feeds


def score(
    model: Any,
    sets: Mapping[str, Data],
    settings: Settings,
    world: World,
    objective_for: Callable[[nn.Module], Objective],
) -> dict[str, Any]:
    """Collective. Each set's figures are prefixed with its name."""
    has_collator = any(data.collator for data in sets.values())
    with loaded(model, settings, world, objective_for, has_collator=has_collator) as (evaluator, feeds):
        return evaluator.run(feeds(sets))


@contextmanager
def loaded(
    model: Any,
    settings: Settings,
    world: World,
    objective_for: Callable[[nn.Module], Objective],
    *,
    has_collator: bool = False,
) -> Iterator[tuple[Evaluator, Callable[[Mapping[str, Data]], dict[str, Feed]]]]:
    """Collective. The model laid out on the ranks, and a way to make the feeds of any number of sets for it."""
    with (
        lost_ranks.explained(),
        sharing_cores(world),
        keeping_generators(world.device),
        precision.of_products(settings, world.device),
    ):
        recipe = agree(settings, world, {})
        with world.together():
            blueprint = blueprint_of(model, settings.seed)
            objective = objective_for(blueprint.model)
            collation = objective.prepare(blueprint.model, recipe.settings, world.device, has_collator=has_collator)
        make_backend = choose_backend(recipe, blueprint)
        try:
            with out_of_memory.explained(recipe, trains=False), closing(make_backend(objective, None)) as backend:
                backend.load(blueprint.tensors(world))
                yield Evaluator(backend, objective), lambda sets: scoring_feeds(sets, collation, recipe, Placement())
        finally:
            blueprint.release(None, None)
