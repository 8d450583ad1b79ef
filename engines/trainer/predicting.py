"""A classifier's logits for any number of examples, on all launched ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from engines.data.dataset import as_data
from engines.distributed.world import World
from engines.objectives.classification.objective import Prediction
from engines.settings import Settings
from engines.trainer.inference import loaded


@contextmanager
def predictor(model: Any, example: Any, settings: Settings, world: World) -> Iterator[Callable[[Any], Tensor]]:
    """Collective. Load the model once, for datasets of examples like this one, whose labels are not looked at.

    Each call gives every rank a row of logits for each example of a dataset, in its order.
    """
    objective = Prediction(as_data([example], "the data"))
    with loaded(model, settings, world, lambda _: objective) as (evaluator, feeds):

        def logits(dataset: Any) -> Tensor:
            (feed,) = feeds({"": as_data(dataset, "the data")}).values()
            rows = evaluator.predictions(feed)
            assert rows is not None
            return rows

        yield logits
