"""The bytes that one rank holds under a layout, as this toolkit's backends and DeepSpeed keep them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from engines.config.deepspeed_json import DeepSpeedJson
from engines.config.recipe import Recipe
from finetune.planning.sketch import Counts

_FP32 = 4
_MOMENTS = {"adamw": 8.0, "adamw_8bit": 2 + 8 / 256, "sgd": 0.0}
# NF4 has an 8-bit scale for every 64 values, and an fp32 scale for every 256 of those.
_QUANTISED = {4: 1 / 2 + 1 / 64 + 4 / (64 * 256), 8: 1.0}
# Fitted to runs on a CPU: a process with the libraries loaded, and the holes that brief tensors leave in its heap.
_LIBRARIES, _WITH_HOLES = 1.1e9, 1.25
# Assumed, not measured: the CUDA context, and NCCL's and cuBLAS's buffers.
CUDA_RUNTIME = 1.5e9
# DeepSpeed's own defaults.
_BUCKET, _LIVE_PARAMETERS, _SUB_GROUP = 5e8, 1e9, 1e9


class State(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    """The moments, and the master weights where they are a second copy."""


@dataclass(frozen=True)
class Estimate:
    state: State
    """On the device."""
    activations: float
    other: float
    """Buckets, gathered weights, the libraries, and whatever a step's update or a save needs beyond a pass."""
    host: float
    """The rank's share of its machine's memory."""

    @property
    def peak(self) -> float:
        return sum(self.state) + self.activations + self.other


def checkpoint_bytes(counts: Counts, recipe: Recipe, *, is_adapter: bool) -> float:
    moments = 0 if recipe.settings.save_only_model else _MOMENTS.get(recipe.settings.optim, _MOMENTS["adamw"])
    # Each rank saves the 8-bit state that it holds, which without ZeRO is all of it.
    copies = recipe.world.size if recipe.settings.optim == "adamw_8bit" and not recipe.zero_stage else 1
    return counts.trainable * (_FP32 + moments * copies) + (0 if is_adapter else counts.frozen * _FP32)


def estimate(counts: Counts, recipe: Recipe, bits: int | None, activations: float, *, is_adapter: bool) -> Estimate:
    rank = _Rank(counts, recipe, bits, is_adapter)
    on_device, on_host = rank.state()
    in_a_pass, in_the_update = activations + rank.buffers(), rank.update()
    saved = counts.trainable + (0 if is_adapter else counts.frozen)
    in_a_save = max(min(saved * _FP32, recipe.settings.max_shard_megabytes * 1e6), counts.largest_trainable * _FP32)
    if recipe.world.device.type == "cuda":
        other = max(in_a_pass, in_the_update) - activations + CUDA_RUNTIME
        return Estimate(on_device, activations, other, sum(on_host) + in_a_save + _LIBRARIES + CUDA_RUNTIME)
    whole = State(*map(sum, zip(on_device, on_host, strict=True)))
    # gloo gathers the updated weights into a buffer of its own.
    gathered = counts.trainable * recipe.dtype.itemsize * (recipe.zero_stage in (1, 2) and recipe.world.size > 1)
    other = _WITH_HOLES * max(in_a_pass, in_the_update, gathered, in_a_save) - activations + _LIBRARIES
    return Estimate(whole, activations, other, sum(whole) + activations + other)


class _Rank:
    def __init__(self, counts: Counts, recipe: Recipe, bits: int | None, is_adapter: bool) -> None:
        self._counts, self._bits, self._is_adapter = counts, bits, is_adapter
        self._json = recipe.deepspeed or DeepSpeedJson({}, "")
        self._stage, self._ranks, self._dtype = recipe.zero_stage, recipe.world.size, recipe.dtype
        self._moments = _MOMENTS.get(recipe.settings.optim, _MOMENTS["adamw"])
        self._working = recipe.dtype.itemsize
        # In bf16, gradients are summed in fp32, so that the sum does not depend on the layout.
        is_summed_in_16_bits = recipe.dtype == torch.float16 or self._json.get("data_types.grad_accum_dtype") == "bf16"
        self._gradient = self._working if is_summed_in_16_bits else _FP32
        self._share = counts.trainable / self._ranks
        self._offloads_optimizer = "offload_optimizer" in self._json.offloads and self._stage > 0

    def state(self) -> tuple[State, State]:
        """On the device, and offloaded."""
        counts, stage, share, nothing = self._counts, self._stage, self._share, State(0, 0, 0)
        quantised = counts.quantisable if self._bits else 0
        packed, frozen = quantised * _QUANTISED.get(self._bits or 0, 0), counts.frozen - quantised
        if stage == 0:
            weights = counts.trainable * _FP32 + frozen * (self._working if self._is_adapter else _FP32) + packed
            return State(weights, counts.trainable * _FP32, counts.trainable * self._moments), nothing
        working = (counts.trainable + frozen) * self._working / (self._ranks if stage == 3 else 1)
        if self._offloads_optimizer:
            staging = self._working if stage < 3 else 0
            gone = working if "offload_param" in self._json.offloads and stage == 3 else 0
            # The host has an fp32 gradient for the update, beside the sum so far.
            host = State(gone, share * (_FP32 + self._gradient), share * (_FP32 + self._moments + staging))
            return State(working - gone + packed, (stage == 1) * counts.trainable * self._gradient, 0), host
        masters = 0 if self._dtype == torch.float32 else _FP32
        return State(working + packed, self._gradients(), share * (masters + self._moments)), nothing

    def buffers(self) -> float:
        """What a forward and backward pass needs besides the activations."""
        counts, zero = self._counts, self._zero
        unpacked = (self._bits is not None) * counts.largest_quantisable * self._working
        if self._stage == 0 or self._is_flat():
            return unpacked
        if self._stage == 3:
            # Weights that the backward pass will soon need again stay gathered.
            live = min(counts.trainable + counts.frozen, zero("stage3_max_live_parameters", _LIVE_PARAMETERS))
            return unpacked + (self._ranks > 1) * live * self._working + counts.largest_trainable * self._gradient
        bucket = _BUCKET if self._has_fp32_gradient_buffer() else self._bucket()
        return unpacked + max(min(counts.trainable, bucket), counts.largest_trainable) * self._gradient

    def update(self) -> float:
        """What the optimizer's step needs for a while: DeepSpeed's share of the gradient once more, flat, in fp32."""
        if self._stage == 0 or self._offloads_optimizer or self._is_flat() or self._has_fp32_gradient_buffer():
            return 0
        if self._stage == 3:
            return min(self._share, self._zero("sub_group_size", _SUB_GROUP)) * _FP32
        return 0 if self._dtype == torch.bfloat16 and self._gradient == _FP32 else self._share * _FP32

    def _gradients(self) -> float:
        if self._has_fp32_gradient_buffer():
            return self._counts.trainable * (self._working + _FP32)
        return (self._counts.trainable if self._stage == 1 or self._is_flat() else self._share) * self._gradient

    def _has_fp32_gradient_buffer(self) -> bool:
        """DeepSpeed's stage 1 in bf16, which keeps the whole gradient in both precisions."""
        return self._stage == 1 and self._gradient > self._working and not self._offloads_optimizer

    def _is_flat(self) -> bool:
        """As engines/backends/flat_gradient.py decides it."""
        is_plain = self._stage == 2 and self._dtype == torch.float32 and not self._offloads_optimizer
        return is_plain and self._counts.trainable - self._share <= self._bucket()

    def _bucket(self) -> float:
        return self._zero("reduce_bucket_size", _BUCKET) * (
            2 if self._json.get("zero_optimization.overlap_comm") else 1
        )

    def _zero(self, key: str, default: float) -> float:
        value = self._json.get(f"zero_optimization.{key}")
        return default if value is None else float(value)
