"""The model, data and callables that a caller passes, besides the settings."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from engines.backends import size_limit
from engines.backends.strategy import Strategy
from engines.callbacks import Callback
from engines.config.run_config import RunConfig
from engines.data.batch import Collator
from engines.data.dataset import CollateFn, Data, as_data
from engines.data.iterable_dataset import as_training_data
from engines.data.loader import Loader
from engines.data.parts import PartsSampler, parts_of
from engines.data.sampler import Sampler
from engines.errors import UsageError
from engines.objectives.base import Objective
from engines.optim import optimizers, schedules
from engines.optim.optimizers import OptimizerFactory
from engines.optim.schedules import Schedule, SchedulerFactory

logger = logging.getLogger(__name__)

EVAL_EXAMPLES_PER_RANK = 64


@dataclass(frozen=True)
class ReferenceModel:
    """The reference of a preference loss, if it is not the model that training starts from."""

    name: str
    load: Callable[[], Any]
    """Returns a module or a model source. It is not called if a checkpoint has all the values that are needed."""


@dataclass(frozen=True)
class Task:
    model: Any
    objective: Objective
    train_data: Any
    eval_data: Any = None
    test_data: Any = None
    callbacks: Sequence[Callback] = ()
    optimizer: OptimizerFactory | None = None
    scheduler: SchedulerFactory | None = None
    tokenizer: Any = None
    data_collator: CollateFn | None = None
    reference_model: ReferenceModel | None = None

    def __post_init__(self) -> None:
        for name, form in (("optimizer", optimizers.FACTORY_FORM), ("scheduler", schedules.FACTORY_FORM)):
            given = getattr(self, name)
            if given is not None and (not callable(given) or isinstance(given, nn.Module)):
                raise UsageError(
                    f"{name} is a ready {type(given).__name__}, but it can be made only once the model is placed on "
                    f"its ranks. Pass a factory: {form}."
                )
        if unexpected := [callback for callback in self.callbacks if not isinstance(callback, Callback)]:
            raise UsageError(f"callbacks must be instances of engines.Callback, not {unexpected[0]!r}.")
        called = [name for name in vars(Callback) if name.startswith("on_")]
        for callback in self.callbacks:
            if unknown := [name for name in dir(callback) if name.startswith("on_") and name not in called]:
                logger.warning(
                    "%s has %s, which no run calls. A callback's methods are %s.",
                    type(callback).__name__,
                    ", ".join(unknown),
                    ", ".join(called),
                )

    def training_set(self) -> Data:
        return as_training_data(self.train_data, "train_data", self.data_collator)

    def evaluation_sets(self) -> tuple[dict[str, Data], dict[str, Data]]:
        """The validation sets and the test sets, by the prefixes of their metrics."""
        collator = self.data_collator
        return evaluation_sets(self.eval_data, "eval", collator), evaluation_sets(self.test_data, "test", collator)

    def make_optimizer(self, model: nn.Module, run_config: RunConfig) -> Optimizer:
        block = self._json_block("optimizer", run_config)
        if self.optimizer is not None:
            optimizer = optimizers.from_factory(self.optimizer, model, run_config.settings)
            sees_shards = run_config.flattens_parameters or run_config.mesh.tp_size > 1
            if sees_shards and type(optimizer).__name__ == "Adafactor":
                logger.warning(
                    "The factory's Adafactor sees only this rank's shards, so its result depends on the layout, and "
                    'under ZeRO it factors nothing. Use Settings(optim="adafactor") in its place.'
                )
            return optimizer
        return optimizers.from_settings(model, run_config.settings, block)

    def make_schedule(self, optimizer: Optimizer, run_config: RunConfig, total_steps: int) -> Schedule:
        return size_limit.schedule_for(optimizer, lambda: self._schedule(optimizer, run_config, total_steps))

    def _schedule(self, optimizer: Optimizer, run_config: RunConfig, total_steps: int) -> Schedule:
        block = self._json_block("scheduler", run_config)
        if self.scheduler is not None:
            return schedules.from_factory(optimizer, self.scheduler, total_steps)
        if block is not None:
            return schedules.from_json(optimizer, block, run_config.settings, total_steps)
        return schedules.from_settings(optimizer, run_config.settings, total_steps)

    def _json_block(self, name: str, run_config: RunConfig) -> Mapping[str, Any] | None:
        block = run_config.json_block(name)
        if block is not None and getattr(self, name) is not None:
            raise UsageError(f"the DeepSpeed config has its own {name}, and a factory is given too. Keep one.")
        return block


def evaluation_sets(given: Any, prefix: str, collator: CollateFn | None = None) -> dict[str, Data]:
    """One dataset, or several by name, under the prefixes of their metrics."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {f"{prefix}_{name}": as_data(data, f"{prefix}_data[{name!r}]", collator) for name, data in given.items()}
    return {prefix: as_data(given, f"{prefix}_data", collator)}


def part_losses(sets: Mapping[str, Data]) -> list[str]:
    """The names of the metrics that the sets' parts get."""
    return [f"{prefix}_{name}_loss" for prefix, data in sets.items() for name in parts_of(data.dataset)]


def evaluation_loaders(
    sets: Mapping[str, Data], collator: Collator, run_config: RunConfig, strategy: Strategy
) -> dict[str, Loader]:
    """Every example once and in order, whatever a DataLoader says of shuffling or of its last batch."""
    settings, mesh, collator = run_config.settings, run_config.mesh, collator.for_evaluation()
    loaders = {}
    for prefix, data in sets.items():
        examples = data.loader_settings.get("per_device_train_batch_size", settings.per_device_eval_batch_size)
        limits = run_config.limits(packed=collator.packed, has_tokens=collator.has_tokens, examples=examples)
        limits = strategy.micro_batch_limits(limits, run_config)
        sampler = Sampler(len(data), max(EVAL_EXAMPLES_PER_RANK, examples or 0) * mesh.dp_size, settings.seed)
        if parts := parts_of(data.dataset):
            sampler = PartsSampler(sampler.size, sampler.batch_size, sampler.seed, parts=list(parts.values()))
        workers = data.loader_settings.get("dataloader_num_workers", settings.dataloader_num_workers)
        loaders[prefix] = Loader(data, sampler, collator, limits, mesh.dp_rank, mesh.dp_size, workers)
    return loaders
