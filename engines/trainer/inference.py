"""Evaluation and prediction without training."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from engines.backends.selection import strategy_for
from engines.config import precision
from engines.config.run_config import resolve
from engines.data.dataset import Data, as_data
from engines.data.loader import Loader
from engines.distributed import lost_ranks
from engines.distributed.world import World, sharing_cores
from engines.models.loading import handle_of
from engines.objectives.base import Objective
from engines.objectives.classification.objective import Prediction
from engines.reporting.report.page import leave_report
from engines.settings import Settings, as_record, job_flags
from engines.storage import locking
from engines.storage.run_folder import RESULTS_FILE
from engines.system import atomic
from engines.system.seeds import keeping_generators
from engines.trainer import out_of_memory
from engines.trainer.evaluator import Evaluator, Predictions
from engines.trainer.task import evaluation_loaders

ObjectiveFactory = Callable[[nn.Module], Objective]
"""Chooses the objective once the model is known."""


def score(
    model: Any, sets: Mapping[str, Data], settings: Settings, world: World, objective_for: ObjectiveFactory
) -> dict[str, Any]:
    """Collective. Evaluate the model on each set. A set's metrics are prefixed with its name."""
    has_collator = any(data.collate_fn for data in sets.values())

    def checked_objective(module: nn.Module) -> Objective:
        objective = objective_for(module)
        if objective.generation is not None:
            objective.generation.check(module, sets)
        return objective

    with _loaded(model, settings, world, checked_objective, has_collator=has_collator) as (evaluator, make_loaders):
        return evaluator.run(make_loaders(sets))


def score_and_save(
    model: Any,
    sets: Mapping[str, Data],
    settings: Settings,
    world: World,
    objective_for: ObjectiveFactory,
    *,
    model_name: str | None,
) -> tuple[dict[str, Any], Path]:
    """Collective. `score`, as a run that locks its output folder and writes its results, status and report there.

    Returns the metrics and that folder. `model_name` is the name or path that the model is loaded from.
    """
    with locking.lock_run_folder(settings, world, trains=False) as run:
        metrics = score(model, sets, settings, world, objective_for)
        run.make_room([model_name])
        with run.on_main(RESULTS_FILE):
            if world.is_main:
                atomic.write_json(run.path / RESULTS_FILE, metrics)
            origin: dict[str, Any] = {"command": settings.command, "directory": str(Path.cwd())}
            origin |= {"settings": as_record(settings), **job_flags(settings)}
            run.set_status("finished", base_model={"name_or_path": model_name}, **origin)
        leave_report(run)
    return metrics, run.path


@contextmanager
def predictor(
    model: Any, example: Any, settings: Settings, world: World, objective: Objective | None = None
) -> Iterator[Callable[[Any], Predictions]]:
    """Collective. Load the model once, and yield a function from a dataset to the objective's predictions.

    Every rank gets those of each example, in the dataset's order. By default they are a classifier's logits, for
    examples like `example`, whose labels are ignored.
    """
    objective = objective or Prediction(as_data([example], "the data"))
    with _loaded(model, settings, world, lambda _: objective) as (evaluator, make_loaders):

        def predict(dataset: Any) -> Predictions:
            (loader,) = make_loaders({"": as_data(dataset, "the data")}).values()
            rows = evaluator.predictions(loader)
            assert rows is not None
            return rows

        yield predict


@contextmanager
def _loaded(
    model: Any,
    settings: Settings,
    world: World,
    objective_for: ObjectiveFactory,
    *,
    has_collator: bool = False,
) -> Iterator[tuple[Evaluator, Callable[[Mapping[str, Data]], dict[str, Loader]]]]:
    """Collective. Load the model on the ranks. Yields its evaluator, and a function that makes loaders for it."""
    with (
        lost_ranks.explained(),
        sharing_cores(world),
        keeping_generators(world.device),
        precision.matmul_precision(settings, world.device),
    ):
        run_config = resolve(settings, world, {})
        with world.together():
            handle = handle_of(model, settings.seed)
            objective = objective_for(handle.model)
            collator = objective.prepare(handle.model, run_config.settings, world.device, has_collator=has_collator)
        strategy = strategy_for(settings)
        make_backend = strategy.backend_factory(handle, run_config, None)
        try:
            with out_of_memory.explained(run_config, trains=False), closing(make_backend(objective, None)) as backend:
                backend.load(handle.tensors(world))
                yield (
                    Evaluator(backend, objective),
                    lambda sets: evaluation_loaders(sets, collator, run_config, strategy),
                )
        finally:
            handle.release(None, None)
