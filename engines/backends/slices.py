"""Where the values that a rank keeps lie in the model's unsharded tensors."""

from dataclasses import dataclass

from torch import Tensor

SHARDED = "tensor_model_parallel"
"""The attribute that marks a parameter as sharded by tensor parallelism. DeepSpeed's norms look for it too."""

Columns = tuple[int, int] | None
"""A matrix's columns `first:end`. A slice that has them is indexed within that block, row by row."""


@dataclass(frozen=True)
class LocalSlice:
    """Consecutive values of a flattened tensor, from `start`, as a view of this rank's memory."""

    start: int
    values: Tensor
    columns: Columns = None


@dataclass(frozen=True)
class ParamRange:
    """`size` values of the flattened parameter `name`, from `start`, lie at `offset` in a `FlatParam`."""

    name: str
    start: int
    size: int
    offset: int
    columns: Columns = None


@dataclass(frozen=True)
class FlatParam:
    """A tensor that the optimizer updates: one parameter, or this rank's flat share of many."""

    parameter: Tensor
    ranges: list[ParamRange]


def read_slice(unsharded: Tensor, start: int, size: int, columns: Columns) -> Tensor:
    block = unsharded if columns is None else unsharded[:, slice(*columns)]
    return block.reshape(-1)[start : start + size]


def write_slice(unsharded: Tensor, start: int, values: Tensor, columns: Columns) -> None:
    if columns is None:
        unsharded.view(-1)[start : start + len(values)] = values
        return
    block = unsharded[:, slice(*columns)].contiguous()
    write_slice(block, start, values, None)
    unsharded[:, slice(*columns)] = block
