"""Where the values that a rank keeps lie in the model's whole tensors."""

from dataclasses import dataclass

from torch import Tensor

SHARDED = "tensor_model_parallel"
"""Marks a parameter of which a replica's ranks hold a part each, by the attribute that DeepSpeed's norms look for."""

Columns = tuple[int, int] | None
"""A matrix's columns `first:end`. With them, a run counts its places in that block alone, row by row."""


@dataclass(frozen=True)
class LocalSlice:
    """A run of a flattened tensor's values, as a view of where this rank keeps them."""

    start: int
    values: Tensor
    columns: Columns = None


@dataclass(frozen=True)
class ParamRange:
    """`size` values of the flattened parameter `name`, from `start`, lie at `offset` in a unit."""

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
