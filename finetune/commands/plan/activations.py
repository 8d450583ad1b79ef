"""A rank's activation memory in a layout, from trials of micro-batches on one device."""

import bisect
import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from engines.config.run_config import RunConfig
from engines.kernels.attention.ulysses import share_heads, slice_length
from engines.kernels.offloading import CHUNK_BYTES
from engines.kernels.tiling.mlps import TILE_TOKENS
from engines.models import transformers_adapter
from finetune.commands.plan.layouts import Savings
from finetune.commands.plan.meta_model import MetaModel
from finetune.commands.plan.trial import Measured, MicroBatchShape, Trials

# The lengths between which memory is interpolated, in tiles. It grows more slowly from the first tile on, and a trial's
# time grows with the number of tiles.
_ANCHORS = (1 / 64, 1 / 8, 1, 2, 4)
# With offload: the input of the block that runs, and the one that is being copied.
_INPUTS_ON_DEVICE = 2


class Peaks(NamedTuple):
    forward: float
    backward: float
    on_host: float = 0

    @property
    def on_device(self) -> float:
        return max(self.forward, self.backward)


class Activations:
    def __init__(self, meta_model: MetaModel, run_config: RunConfig) -> None:
        self.trials, device = Trials(meta_model, run_config), run_config.world.device
        self._model, self._workload = meta_model.model, meta_model.workload
        self._tile, self._is_gpu = TILE_TOKENS[device.type], device.type == "cuda"

    def peaks(self, shape: MicroBatchShape, savings: Savings) -> Peaks:
        """By a trial of this very micro-batch, unless it is sliced or has many tiles."""
        has_many_tiles = shape.gradient_checkpointing and max(shape.lengths) > self._anchors[-1]
        if savings.sequence_parallel_size > 1 or has_many_tiles:
            return self.interpolated(shape, savings)
        return self._with_savings(self.trials.measure(shape), shape, savings)

    def interpolated(self, shape: MicroBatchShape, savings: Savings) -> Peaks:
        """By the line through two trials, which serve many lengths. A slice takes what a document of its size does."""
        tokens, anchors = slice_length(sum(shape.lengths), savings.sequence_parallel_size), self._anchors
        index = bisect.bisect_left(anchors, tokens)
        if index == 0 or tokens in anchors:
            return self._with_savings(self.trials.measure(replace(shape, lengths=(anchors[index],))), shape, savings)
        short, long = anchors[: index + 1][-2:]
        ends = zip(*(self.trials.measure(replace(shape, lengths=(length,))) for length in (short, long)), strict=True)
        line = (first + max(second - first, 0) * (tokens - short) / (long - short) for first, second in ends)
        return self._with_savings(Measured(*line), shape, savings)

    @property
    def attention_heads(self) -> int:
        return getattr(self._config, "num_attention_heads", 1)

    @cached_property
    def _anchors(self) -> list[int]:
        lengths, limit = [int(tiles * self._tile) for tiles in _ANCHORS], self._workload.length_limit
        if limit is None:
            return lengths
        limit = self._workload.example_length(limit)
        return [*(length for length in lengths if length < limit), limit] if limit < lengths[-1] else lengths

    @cached_property
    def _config(self) -> Any:
        return transformers_adapter.inner_model(self._model).config.get_text_config()

    def _with_savings(self, measured: Measured, shape: MicroBatchShape, savings: Savings) -> Peaks:
        change, on_host = 0.0, 0
        if savings.sequence_parallel_size > 1:
            layers_alive = 1 if shape.gradient_checkpointing else self._config.num_hidden_layers
            change += layers_alive * self._exchanged_bytes(shape, savings.sequence_parallel_size)
        if savings.offload_activations and self._is_gpu:
            layers = self._config.num_hidden_layers
            change -= max(layers - _INPUTS_ON_DEVICE, 0) * measured.block_input
            on_host = layers * math.ceil(measured.block_input / CHUNK_BYTES) * CHUNK_BYTES
        backward = max(measured.loss_backward, measured.layers_backward)
        return Peaks(measured.forward + change, backward + change, on_host)

    def _exchanged_bytes(self, shape: MicroBatchShape, ranks: int) -> float:
        """What a layer keeps beyond one device's tensors: its output in both layouts, and repeated or padded heads."""
        config, queries = self._config, self.attention_heads
        keys = getattr(config, "num_key_value_heads", None) or queries
        shares = share_heads(queries, keys, ranks)
        heads = 2 * ranks * (shares.queries_per_rank + shares.keys_per_rank) - queries - 2 * keys
        head_size = getattr(config, "head_dim", None) or config.hidden_size // queries
        return slice_length(sum(shape.lengths), ranks) * heads * head_size * shape.dtype.itemsize
