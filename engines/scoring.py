"""An evaluation on its own: no optimizer, and no output folder."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from torch import nn

from engines.backends.choice import choose_backend
from engines.config.recipe import agree
from engines.evaluation import Evaluator
from engines.models.source import blueprint_of
from engines.objectives.base import Objective
from engines.seeds import keeping_generators
from engines.settings import Settings
from engines.task import scored_sets, scoring_feeds
from engines.world import World, sharing_cores


def score(
    model: Any, data: Any, settings: Settings, world: World, objective_for: Callable[[nn.Module], Objective]
) -> dict[str, Any]:
    with sharing_cores(world), keeping_generators(world.device):
        recipe = agree(settings, world, {})
        with world.together():
            sets = scored_sets(data, "eval")
            blueprint = blueprint_of(model, settings.seed)
            objective = objective_for(blueprint.model)
            has_collator = any(data.collator for data in sets.values())
            collation = objective.prepare(blueprint.model, recipe.settings, world.device, has_collator=has_collator)
        make_backend = choose_backend(recipe, blueprint, trains=False)
        try:
            with closing(make_backend(objective, None)) as backend:
                backend.load(blueprint.tensors(world))
                return Evaluator(backend, objective).run(scoring_feeds(sets, collation, recipe))
        finally:
            blueprint.release(None, None)
