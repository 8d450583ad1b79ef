"""The interface between the trainer and a kind of parallelism.

A *strategy* makes the decisions that come before any weight is loaded. The *backend* that it makes runs the steps.

To add a kind of parallelism:

1. Subclass `Backend` (base.py).
2. Beside it, subclass `Strategy`. Only `layout` and `backend_factory` are required.
3. Return it from `strategy_for` (selection.py), or pass it to `fit`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from engines.backends.base import Backend, MakeOptimizer
from engines.backends.remote import RemoteSide
from engines.config.run_config import RunConfig
from engines.data.loader import Loader
from engines.data.microbatches import MicroBatchLimits
from engines.models.source import ModelHandle
from engines.objectives.base import Objective
from engines.settings import Settings

MakeBackend = Callable[[Objective, MakeOptimizer | None], Backend]
"""Allocates the model and returns its backend. With no optimizer, the backend only evaluates."""


class Strategy(ABC):
    """One kind of parallelism. Its methods are listed in the order of their first calls in a run."""

    remote_side = RemoteSide()
    """The process outside the launched ranks that holds a part of the model. By default there is none."""

    def prepare_model(self, handle: ModelHandle, run_config: RunConfig) -> None:  # noqa: B027 - optional
        """Freeze what this strategy does not train. It must not call a collective."""

    def micro_batch_limits(self, limits: MicroBatchLimits, run_config: RunConfig) -> MicroBatchLimits:
        """Adjust the limits that the settings put on a micro-batch, in training and in evaluation."""
        return limits

    def pins_examples(self, settings: Settings) -> bool:
        """Whether a training example must go to the same data-parallel rank in every epoch."""
        return False

    @abstractmethod
    def backend_factory(self, handle: ModelHandle, run_config: RunConfig, loader: Loader | None) -> MakeBackend:
        """Collective. Raise `UsageError` if the model cannot run this way; else return what makes the backend.

        It allocates no weights, so a mistake costs the user little time. `loader` is None if nothing is trained.
        """

    @abstractmethod
    def layout(self, run_config: RunConfig) -> str:
        """The layout's name, such as "DDP on 4 ranks".

        Runs with the same name hold the same tensors on the same ranks. Checkpoints store it, so never reword one.
        A remark in parentheses at its end is for what moves no tensor.
        """

    def identity(self) -> dict[str, Any]:
        """The strategy's own options that change the result. Checkpoints store them, and a resume compares them."""
        return {}

    def announce(  # noqa: B027 - optional
        self, settings: Settings, start_epoch: float, end_epoch: float, *, is_resumed: bool
    ) -> None:
        """Log what the user should know before the first step."""
