"""A frozen linear layer in 4 or 8 bits, by bitsandbytes.

Its weight is not a parameter, so no library casts, broadcasts or shards it. ZeRO-3 gives the layer another
`WeightStore`, and tensor parallelism a `Partition`.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engines.system.memory import trim_heap

_VALUES_PER_SCALE, _SCALES_PER_OUTER_SCALE = 64, 256


class WeightStore:
    """Holds a layer's codes and scales. The layer asks for them at each use, and keeps no reference to them."""

    def put(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors

    def get(self) -> Sequence[Tensor]:
        return self._tensors


class Partition(NamedTuple):
    """Part `number` of `parts` equal ones, of a weight's rows (`dimension` 0) or of its columns (1)."""

    dimension: int
    number: int
    parts: int


class FourBitFormat(NamedTuple):
    quant_type: str = "nf4"
    double_quant: bool = True
    """Whether the blocks' scales are quantised too."""


class QuantisedLinear(nn.Module, ABC):
    """Replaces a Linear, or transformers' Conv1D, whose weight is transposed."""

    bias: Tensor | None
    block_size = 1
    """A partition must not divide a block of this many consecutive values."""
    partition: Partition | None = None
    """What this rank keeps of the weight. That is quantised unsharded, so its values do not depend on the layout."""
    is_on_other_stage = False
    """Whether another pipeline stage runs this layer, so that this rank need not load it."""
    parents_dtype: torch.dtype | None = None
    """The dtype of the parent's activations, if the parent computes with `weight` itself, as Mamba's mixer does."""
    trims_the_heap = False
    """Whether to return free memory to the OS after each forward pass.

    On a CPU, activations fragment the heap around the freed dequantised weights, until 4 bits save no memory.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._is_transposed = isinstance(layer, Conv1D)
        self.out_features, self.in_features = (layer.weight.T if self._is_transposed else layer.weight).shape
        self.register_parameter("bias", layer.bias)
        self.store = WeightStore()

    def take(self, weight: Tensor, device: torch.device) -> None:
        if not self.is_on_other_stage:
            matrix = weight.T if self._is_transposed else weight
            self.store.put(self._quantise(matrix.to(device, torch.float32).contiguous()))
            trim_heap()

    def rounded(self, weight: Tensor, device: torch.device) -> Tensor:
        """Return the unsharded values that the layer has after `take`, whatever this rank keeps of them."""
        unsharded = copy.copy(self)
        unsharded.store, unsharded.partition = WeightStore(), None
        unsharded.take(weight, device)
        return unsharded.weight

    @property
    def weight(self) -> Tensor:
        """The dequantised weight, recomputed on each access. DoRA reads it."""
        weight = self._dequantised()
        if self.parents_dtype is not None:
            weight = weight.to(self.parents_dtype)
        return weight.T if self._is_transposed else weight

    def weight_in(self, dtype: torch.dtype) -> Tensor:
        """Return the dequantised weight, of shape (out_features, in_features)."""
        return self._dequantised().to(dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        outputs = _DequantisingMatmul.apply(inputs, self)
        if self.trims_the_heap and inputs.is_cpu and torch.is_grad_enabled():
            trim_heap()
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)

    def multiply(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weight_in(inputs.dtype).T

    @abstractmethod
    def empty_tensors(self) -> Sequence[Tensor]:
        """Return meta tensors like those that `take` puts in the store, if there is no partition."""

    @abstractmethod
    def _quantise(self, weight: Tensor) -> Sequence[Tensor]: ...

    @abstractmethod
    def _dequantised(self) -> Tensor: ...

    def _own_shape(self) -> torch.Size:
        shape = [self.out_features, self.in_features]
        if self.partition is not None:
            shape[self.partition.dimension] //= self.partition.parts
        return torch.Size(shape)

    def _own_part(self, values: Tensor) -> Tensor:
        """Of values that follow the weight's order, such as one for each block. The result is flat."""
        if self.partition is None:
            return values.view(-1)
        dimension, number, parts = self.partition
        rows = values.view(self.out_features if dimension else 1, -1)
        return rows.tensor_split(parts, dim=1)[number].clone(memory_format=torch.contiguous_format).view(-1)


class FourBitLinear(QuantisedLinear):
    """Four bits in blocks of 64. By default it has QLoRA's format: NF4, with the blocks' scales quantised too."""

    block_size = _VALUES_PER_SCALE
    format = FourBitFormat()

    def empty_tensors(self) -> Sequence[Tensor]:
        values = self.out_features * self.in_features
        scales = math.ceil(values / _VALUES_PER_SCALE)
        codes = _empty(math.ceil(values / 2), torch.uint8)
        if not self.format.double_quant:
            return codes, _empty(scales, torch.float32)
        return codes, _empty(scales, torch.uint8), _empty(math.ceil(scales / _SCALES_PER_OUTER_SCALE), torch.float32)

    def weight_in(self, dtype: torch.dtype) -> Tensor:
        self._dtype = dtype
        return self._dequantised()

    def multiply(self, inputs: Tensor) -> Tensor:
        self._dtype = inputs.dtype
        return _bnb().matmul_4bit(inputs, *self._codes_and_state())

    def _quantise(self, weight: Tensor) -> Sequence[Tensor]:
        functional, (quant_type, double_quant) = _bnb().functional, self.format
        codes, state = functional.quantize_4bit(
            weight, blocksize=_VALUES_PER_SCALE, compress_statistics=double_quant, quant_type=quant_type
        )
        self._dtype, self._levels = state.dtype, state.code
        if not double_quant:
            return self._own_part(codes), self._own_part(state.absmax)
        self._scale_offset, self._scale_levels = state.offset, state.state2.code
        if self.partition is None:
            return codes.view(-1), state.absmax, state.state2.absmax
        # A partition would divide the scales' own blocks, so it keeps the scales as they are dequantised.
        scales = functional.dequantize_blockwise(state.absmax, state.state2) + state.offset
        return self._own_part(codes), self._own_part(scales)

    def _dequantised(self) -> Tensor:
        return _bnb().functional.dequantize_4bit(*self._codes_and_state())

    def _codes_and_state(self) -> tuple[Tensor, Any]:
        state_of = _bnb().functional.QuantState
        codes, scales, *outer_scales = self.store.get()
        nested = {}
        if outer_scales:
            outer = state_of(
                *outer_scales, code=self._scale_levels, blocksize=_SCALES_PER_OUTER_SCALE, dtype=torch.float32
            )
            nested = {"offset": self._scale_offset, "state2": outer}
        quant_type = self.format.quant_type
        state = state_of(scales, self._own_shape(), self._levels, _VALUES_PER_SCALE, quant_type, self._dtype, **nested)
        return codes.view(-1, 1), state


class Int8Linear(QuantisedLinear):
    """LLM.int8()'s weights, with a scale for each row.

    Its matrix multiplication is not used. That quantises the inputs too, except for outliers that it finds across the
    batch, so an example's result would depend on the other examples in its micro-batch.
    """

    def empty_tensors(self) -> Sequence[Tensor]:
        return _empty(self.out_features * self.in_features, torch.int8), _empty(self.out_features, torch.float32)

    def _quantise(self, weight: Tensor) -> Sequence[Tensor]:
        codes, scales, _ = _bnb().functional.int8_vectorwise_quant(weight.half())
        has_all_rows = self.partition is None or self.partition.dimension == 1
        return self._own_part(codes), scales if has_all_rows else self._own_part(scales)

    def _dequantised(self) -> Tensor:
        codes, scales = self.store.get()
        return _bnb().functional.int8_vectorwise_dequant(codes.view(self._own_shape()), scales)


class _DequantisingMatmul(torch.autograd.Function):
    """Asks the layer for its weight again in the backward pass, and so keeps neither that nor its codes."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: QuantisedLinear) -> Tensor:
        ctx.layer = layer
        return layer.multiply(inputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        return grad_outputs[0] @ ctx.layer.weight_in(grad_outputs[0].dtype), None


def _empty(size: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(size, dtype=dtype, device="meta")


def _bnb() -> Any:
    """Import bitsandbytes on first use: it takes a second, and most runs never need it."""
    import bitsandbytes

    return bitsandbytes
