"""Adafactor (arXiv 1804.04235) for weights that may be sharded, with the settings of Hugging Face's Trainer.

Those are: the learning rate as given, no momentum, and no scaling by a weight's size. The second moment of a matrix is
factored into means over its rows and over its columns. ZeRO and tensor parallelism give a rank only some of a matrix's
values, so those means are all-reduced, and so is the size of the update. The result is then the same on every layout.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

_EPSILON = 1e-30
_DECAY_EXPONENT = -0.8
_MAX_UPDATE_RMS = 1.0


class Stack(NamedTuple):
    """A weight's shape, as matrices. A vector is a stack of 1 x 1 matrices, for which factoring changes nothing."""

    matrices: int
    rows: int
    columns: int

    @classmethod
    def of(cls, shape: torch.Size) -> "Stack":
        return cls(shape.numel(), 1, 1) if len(shape) < 2 else cls(shape[:-2].numel(), *shape[-2:])

    @property
    def factor_count(self) -> int:
        return self.matrices * (self.rows + self.columns)

    def split(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """View a vector of `factor_count` values as those of each matrix's rows, and those of its columns."""
        rows, columns = factors.tensor_split([self.matrices * self.rows])
        return rows.view(self.matrices, self.rows, 1), columns.view(self.matrices, 1, self.columns)


class Box(NamedTuple):
    """A rectangular part of a stack, whose values lie from `offset` on in one of the optimizer's tensors."""

    offset: int
    matrices: slice
    rows: slice
    columns: slice

    def values_in(self, tensor: Tensor) -> Tensor:
        shape = torch.Size(part.stop - part.start for part in (self.matrices, self.rows, self.columns))
        return tensor.view(-1)[self.offset : self.offset + shape.numel()].view(shape)

    def factors_in(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        return rows[self.matrices, self.rows], columns[self.matrices, :, self.columns]


@dataclass(frozen=True)
class Weight:
    """One of the model's parameters, and the `boxes` of it that this rank holds in `tensor`."""

    name: str
    stack: Stack
    tensor: Tensor
    boxes: Sequence[Box]
    factors: Tensor
    """The second moment's factors, complete on every rank. They are also the key of the weight's `state`."""
    is_sharded: bool
    is_counted: bool
    """Whether this rank's boxes go into the sums. Of the replicas of a shard, only one does."""

    def gradients(self) -> Iterator[tuple[Box, Tensor]]:
        assert self.tensor.grad is not None
        return ((box, box.values_in(self.tensor.grad)) for box in self.boxes)

    def squared_gradient(self) -> Tensor:
        """This rank's terms of the squared gradient's means over each row and each column."""
        means = torch.zeros_like(self.factors)
        if self.is_counted:
            for box, gradient in self.gradients():
                squares = gradient.square()
                rows, columns = box.factors_in(*self.stack.split(means))
                rows.add_(squares.sum(dim=2, keepdim=True), alpha=1 / self.stack.columns)
                columns.add_(squares.sum(dim=1, keepdim=True), alpha=1 / self.stack.rows)
        return means

    def updates(self) -> Iterator[tuple[Box, Tensor]]:
        """The gradient over the root of its second moment, for each box."""
        rows, columns = self.stack.split(self.factors)
        scales = (rows / rows.mean(dim=1, keepdim=True)).rsqrt_(), columns.rsqrt()
        for box, gradient in self.gradients():
            yield box, torch.mul(*box.factors_in(*scales)).mul_(gradient)

    def squared_update(self) -> Tensor:
        """This rank's term of the update's mean square."""
        total = self.factors.new_zeros(1)
        if self.is_counted:
            for _, update in self.updates():
                total += update.square_().sum()
        return total / torch.Size(self.stack).numel()


class ShardedAdafactor(Optimizer):
    """It cannot step before `bind`, since the tensors that ZeRO gives an optimizer do not show the weights' shapes."""

    def __init__(self, params: Iterable[Any], lr: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": 0.0})
        self.weights: Mapping[Tensor, Sequence[Weight]] = {}

    def bind(self, weights: Mapping[Tensor, Sequence[Weight]], all_reduce: Callable[[Tensor], Tensor]) -> None:
        """`weights` has those in each tensor. All ranks list each sharded one, even a rank that holds none of it."""
        self.weights, self._all_reduce = weights, all_reduce
        for held in weights.values():
            for weight in held:
                self.state[weight.factors] = {"step": 0, "exp_avg_sq_factors": weight.factors}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Collective, if a weight is sharded."""
        for group in self.param_groups:
            weights = [weight for tensor in group["params"] for weight in self.weights[tensor]]
            self._update_factors(weights)
            self._update_weights(weights, float(group["lr"]), group["weight_decay"])

    def _update_factors(self, weights: Sequence[Weight]) -> None:
        for weight, means in zip(weights, self._over_ranks(Weight.squared_gradient, weights), strict=True):
            state = self.state[weight.factors]
            state["step"] += 1
            share = state["step"] ** _DECAY_EXPONENT
            weight.factors.mul_(1 - share).add_(means + _EPSILON, alpha=share)

    def _update_weights(self, weights: Sequence[Weight], lr: float, weight_decay: float) -> None:
        # Each update is computed twice, since keeping them all would take as much memory as the gradient.
        for weight, mean_square in zip(weights, self._over_ranks(Weight.squared_update, weights), strict=True):
            clipping = (mean_square.sqrt() / _MAX_UPDATE_RMS).clamp_(min=1)
            for box, update in weight.updates():
                values = box.values_in(weight.tensor)
                if weight_decay:
                    values.mul_(1 - lr * weight_decay)
                values.addcdiv_(update, clipping, value=-lr)

    def _over_ranks(self, term_of: Callable[[Weight], Tensor], weights: Sequence[Weight]) -> list[Tensor]:
        """Each weight's terms, summed over its shards in one all-reduce."""
        terms = [term_of(weight) for weight in weights]
        if sharded := [index for index, weight in enumerate(weights) if weight.is_sharded]:
            totals = self._all_reduce(torch.cat([terms[index] for index in sharded]))
            for index, total in zip(sharded, totals.split([len(terms[index]) for index in sharded]), strict=True):
                terms[index] = total
        return terms
