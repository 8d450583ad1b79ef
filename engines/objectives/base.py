"""The interface between the training loop and its loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from engines.data.batch import Batch, Collator
from engines.data.loader import MicroBatch
from engines.distributed.mesh import Mesh
from engines.errors import UsageError
from engines.kernels.compiling import CompiledBlocks
from engines.kernels.fusing import FusedLayers
from engines.kernels.offloading import ActivationOffload
from engines.kernels.tiling.mlps import TiledMlps
from engines.objectives.custom_metrics import CustomMetrics
from engines.objectives.embedding_noise import EmbeddingNoise
from engines.objectives.generation.evaluation import Generation
from engines.optim.learning_rates import LearningRates
from engines.settings import Settings


class LossOutput(NamedTuple):
    loss: Tensor
    """Summed over the batch's targets."""
    targets: Tensor | float
    """The loss's denominator: the number of targets, unless a custom loss returns its own."""
    predictions: Tensor | None = None
    """A row for each example, if the objective's metrics need them: in evaluation, or with `step_columns`."""
    outputs: Sequence[tuple[Tensor, Tensor]] = ()
    """Each example's logits and labels, in evaluation, if the caller has metrics."""
    prediction_counts: Sequence[int] | None = None
    """If examples have unequally many rows of `predictions`: how many each has. They are for `dataset_metrics`."""


Infer = Callable[[Sequence[MicroBatch]], Sequence[tuple[MicroBatch, LossOutput]]]
"""Collective. Runs micro-batches in evaluation mode. Only one rank of each replica gets the outputs."""


class Objective(ABC):
    layers = FusedLayers()
    """The fused layers that `active` applies. `prepare` chooses them."""
    tiles = TiledMlps()
    """The MLPs that `active` tiles for long micro-batches. `prepare` chooses them."""
    offload = ActivationOffload()
    custom_metrics: CustomMetrics | None = None
    noise: EmbeddingNoise | None = None
    """NEFTune's noise. `prepare` sets it, if it is asked for and the objective supports it."""
    generation: Generation | None = None
    """If set, an evaluation also generates an answer to each example, and scores it."""
    learning_rates = LearningRates()
    """What `finetune plan` suggests, and what a job's default is compared with."""
    step_columns = 0
    """If not 0, `compute_loss` also returns predictions of this width in training, for `step_metrics`."""

    @abstractmethod
    def prepare(self, model: nn.Module, settings: Settings, device: torch.device, *, has_collator: bool) -> Collator:
        """Choose the fastest paths that pass their checks on this model, whose weights may not be loaded yet."""

    @abstractmethod
    def compute_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        """Run the model on a micro-batch and compute its loss."""

    @abstractmethod
    def metrics(self, loss: float, predictions: Tensor | None) -> dict[str, Any]:
        """Return an evaluation's metrics besides its loss. `predictions` are in the dataset's order."""

    @abstractmethod
    def metric_names(self) -> list[str]:
        """Return the keys of all its metrics, so that a wrong name is refused before training."""

    def dataset_metrics(self, predictions: Sequence[Tensor], dataset: Any) -> dict[str, Any]:
        """Return further metrics, from predictions with `prediction_counts`: a host tensor for each of the examples.

        The dataset may hold references that the model is not given. `mixture.sources_of` takes a mixed one apart.
        """
        return {}

    def begin_step(self, micro_batches: Sequence[MicroBatch], infer: Infer, mesh: Mesh) -> Sequence[MicroBatch]:
        """Collective. Return the micro-batches to train on, with any step-wide statistic that the loss needs."""
        return micro_batches

    def step_metrics(self, rows: Tensor) -> dict[str, Any]:
        """Return a training step's metrics, from all ranks' predictions in the step's order, in float64."""
        return {}

    def identity(self) -> dict[str, Any]:
        """Return the values that must be unchanged on resume. Call it after `prepare`. Checkpoints store the keys."""
        return {}

    def active(self, model: nn.Module) -> AbstractContextManager[None]:
        """Apply the fast paths around forward and backward passes. Outside the block the model is unmodified."""
        return nullcontext()

    def _noise_applied(self, batch: Batch) -> AbstractContextManager[None]:
        return self.noise.applied(batch) if self.noise else nullcontext()

    @contextmanager
    def _layers_applied(self, blocks: CompiledBlocks) -> Iterator[None]:
        """For `active`. Tiles cannot be compiled, so a long micro-batch runs compiled blocks as it would any others."""

        def uncompiled(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            others = compiled - set(block.modules())
            with self.layers.applied(except_for=others), self.tiles.applied(except_for=others):
                return type(block).forward(block, *args, **kwargs)

        with (
            self.offload.applied(),
            blocks.applied(lambda hidden: uncompiled if self.tiles.is_long(hidden) else None) as compiled,
            self.layers.applied(except_for=compiled),
            self.tiles.applied(except_for=compiled),
        ):
            yield


class ModelWithLoss(nn.Module):
    """A model with its objective: the module that a backend wraps, so that its hooks see the whole computation."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.objective = objective

    def forward(self, batch: Batch) -> tuple[Any, ...]:
        return tuple(self.objective.compute_loss(self.model, batch))


def fused_layers(model: nn.Module, settings: Settings, *, has_loss_fn: bool) -> FusedLayers:
    """Return the layers to fuse. By default there are none with a `loss_fn`, which may need second derivatives."""
    is_wanted = not has_loss_fn if settings.fused_layers is None else settings.fused_layers
    return FusedLayers(model if is_wanted else None)


def refuse_unknown_tokens(ids: Tensor, vocab_size: int | None, example: int) -> None:
    """Refuse token ids outside the model's vocabulary, if its size is known."""
    if vocab_size is None:
        return
    invalid = ids[(ids < 0) | (ids >= vocab_size)]
    if len(invalid):
        raise UsageError(
            f"example {example} has token {int(invalid[0])}, but the model's vocabulary has {vocab_size}. "
            "Was it made with another tokenizer?"
        )


def perplexity(loss: float) -> float:
    """Infinite for a loss at which `math.exp` would soon overflow."""
    return math.inf if loss > 700 else math.exp(loss)


def logits_of(outputs: Any) -> Tensor:
    """Return the logits, whether the model gives them alone, first in a tuple, or by name.

    A question answering model's start and end logits are stacked in the last dimension.
    """
    if isinstance(outputs, Mapping) and "start_logits" in outputs and "logits" not in outputs:
        return torch.stack([outputs["start_logits"], outputs["end_logits"]], dim=-1)
    if isinstance(outputs, Mapping):
        return outputs["logits"]
    return outputs[0] if isinstance(outputs, tuple | list) else getattr(outputs, "logits", outputs)
