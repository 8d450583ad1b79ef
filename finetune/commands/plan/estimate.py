"""The bytes that one rank holds under a layout, as this toolkit's backends and DeepSpeed keep them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from engines.config.deepspeed_json import DeepSpeedJson, flat_gradient_fits
from engines.config.run_config import RunConfig
from finetune.commands.plan import pinned
from finetune.commands.plan.activations import Peaks
from finetune.commands.plan.meta_model import Counts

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


def checkpoint_bytes(counts: Counts, run_config: RunConfig, *, is_adapter: bool) -> float:
    moments = 0 if run_config.settings.save_only_model else _MOMENTS.get(run_config.settings.optim, _MOMENTS["adamw"])
    # Each rank saves the 8-bit state that it holds, which without ZeRO is all of it.
    copies = run_config.world.size if run_config.settings.optim == "adamw_8bit" and not run_config.zero_stage else 1
    return counts.trainable * (_FP32 + moments * copies) + (0 if is_adapter else counts.frozen * _FP32)


def estimate(
    counts: Counts, run_config: RunConfig, bits: int | None, peaks: Peaks, gpu_bytes: int, *, is_adapter: bool
) -> Estimate:
    """`gpu_bytes` is a GPU's memory, on which the way to sum gradients depends; 0 on a CPU."""
    rank = _Rank(counts, run_config, bits, is_adapter, gpu_bytes)
    (on_device, on_host), activations = rank.state(), max(peaks)
    saved = counts.trainable + (0 if is_adapter else counts.frozen)
    in_a_save = max(min(saved * _FP32, run_config.settings.max_shard_megabytes * 1e6), counts.largest_trainable * _FP32)
    if gpu_bytes:
        # By the time that a bucket is full, the backward pass has freed the activations of the layers in it.
        in_a_pass = rank.weights_in_use() + max(peaks.forward, rank.buckets() + max(peaks.backward, rank.reduction()))
        other = rank.standing_buffer() + max(in_a_pass, rank.update()) - activations + CUDA_RUNTIME
        host = sum(on_host) + rank.pinned_overhead() + in_a_save + _LIBRARIES + CUDA_RUNTIME
        return Estimate(on_device, activations, other, host)
    whole = State(*map(sum, zip(on_device, on_host, strict=True)))
    # A process keeps what its activations took, and a bucket takes only as much as is written to it.
    in_a_pass = rank.weights_in_use() + activations + rank.reduction()
    # gloo gathers the updated weights into a buffer of its own.
    gathered = (
        counts.trainable * run_config.dtype.itemsize * (run_config.zero_stage in (1, 2) and run_config.world.size > 1)
    )
    other = _WITH_HOLES * max(in_a_pass, rank.update(), gathered, in_a_save) - activations + _LIBRARIES
    return Estimate(whole, activations, other, sum(whole) + activations + other)


class _Rank:
    def __init__(
        self, counts: Counts, run_config: RunConfig, bits: int | None, is_adapter: bool, gpu_bytes: int
    ) -> None:
        self._counts, self._bits, self._is_adapter = counts, bits, is_adapter
        self._json = run_config.deepspeed or DeepSpeedJson({}, "")
        self._stage, self._ranks, self._dtype = run_config.zero_stage, run_config.world.size, run_config.dtype
        self._moments = _MOMENTS.get(run_config.settings.optim, _MOMENTS["adamw"])
        self._working = run_config.dtype.itemsize
        # In bf16, gradients are summed in fp32, so that the sum does not depend on the layout.
        is_summed_in_16_bits = (
            run_config.dtype == torch.float16 or self._json.get("data_types.grad_accum_dtype") == "bf16"
        )
        self._gradient = self._working if is_summed_in_16_bits else _FP32
        self._share = counts.trainable / self._ranks
        self._quantised = counts.quantisable if bits else 0
        self._offloads_optimizer = "offload_optimizer" in self._json.offloads and self._stage > 0
        self._offloads_weights = "offload_param" in self._json.offloads and self._stage == 3
        self._is_flat = False
        if self._stage == 2 and not self._offloads_optimizer:
            config = self._json.for_engine(
                run_config.settings, run_config.dtype, run_config.world.device, counts.hidden_size
            )
            sizes = counts.trainable, counts.frozen - self._quantised
            self._is_flat = flat_gradient_fits(config, run_config.dtype, *sizes, self._ranks, gpu_bytes)

    def state(self) -> tuple[State, State]:
        """On the device, and offloaded."""
        counts, stage, share, nothing = self._counts, self._stage, self._share, State(0, 0, 0)
        packed, frozen = self._quantised * _QUANTISED.get(self._bits or 0, 0), counts.frozen - self._quantised
        if stage == 0:
            weights = counts.trainable * _FP32 + frozen * (self._working if self._is_adapter else _FP32) + packed
            copies = 0 if self._dtype == torch.float32 else counts.working_copies * self._working
            return State(weights + copies, counts.trainable * _FP32, counts.trainable * self._moments), nothing
        working = (counts.trainable + frozen) * self._working / (self._ranks if stage == 3 else 1)
        if self._offloads_optimizer:
            staging = self._working if stage < 3 else 0
            gone = working if self._offloads_weights else 0
            # The host has an fp32 gradient for the update, beside the sum so far.
            summed_on_host = 0 if self._sums_offloaded_share_on_device() else self._gradient
            host = State(gone, share * (_FP32 + summed_on_host), share * (_FP32 + self._moments + staging))
            summed_here = counts.trainable if stage == 1 else share if self._sums_offloaded_share_on_device() else 0
            return State(working - gone + packed, summed_here * self._gradient, 0), host
        masters = 0 if self._dtype == torch.float32 else _FP32
        return State(working + packed, self._gradients(), share * (masters + self._moments)), nothing

    def weights_in_use(self) -> float:
        """A quantised layer's unpacked weight; and ZeRO-3's gathered ones, which stay if they are soon needed again."""
        counts = self._counts
        unpacked = counts.largest_quantisable if self._bits else 0
        if self._stage < 3 or (self._ranks == 1 and not self._offloads_weights):
            return unpacked * self._working
        live = min(counts.trainable + counts.frozen, self._zero("stage3_max_live_parameters", _LIVE_PARAMETERS))
        return (unpacked + live) * self._working

    def buckets(self) -> float:
        """Stages 1 and 2 allocate them whole for each backward pass, however small the model."""
        if self._stage not in (1, 2) or self._is_flat or self._has_fp32_gradient_buffer():
            return 0
        return self._in_buckets() * self._working

    def reduction(self) -> float:
        """The copy of a bucket, or of a gradient that is larger, which is being reduced."""
        counts = self._counts
        if self._stage == 0 or self._is_flat:
            return 0
        bucket = 0 if self._stage == 3 else _BUCKET if self._has_fp32_gradient_buffer() else self._in_buckets()
        return max(min(counts.trainable, bucket), counts.largest_trainable) * self._gradient

    def standing_buffer(self) -> float:
        """Stage 3 keeps its bucket. With offload, stages 1 and 2 keep room for the largest gradient."""
        if self._stage == 3:
            return self._bucket_size() * self._gradient
        return self._counts.largest_trainable * self._working if self._offloads_optimizer else 0

    def update(self) -> float:
        """What the optimizer's step needs for a while: DeepSpeed's share of the gradient once more, flat, in fp32."""
        if self._stage == 0 or self._offloads_optimizer or self._is_flat or self._has_fp32_gradient_buffer():
            return 0
        if self._stage == 3:
            return min(self._share, self._zero("sub_group_size", _SUB_GROUP)) * _FP32
        return 0 if self._dtype == torch.bfloat16 and self._gradient == _FP32 else self._share * _FP32

    def pinned_overhead(self) -> float:
        """What offload's pinned buffers take beyond their values."""
        counts, ranks, overhead = self._counts, self._ranks, 0.0
        if self._offloads_optimizer and self._pins("offload_optimizer"):
            if self._stage == 3:
                groups = pinned.sub_groups(counts.trainable_sizes, ranks, self._zero("sub_group_size", _SUB_GROUP))
                # Each group's master weights, and their gradient.
                buffers = [float(size * _FP32) for size in groups] * 2
            else:
                buffers = [self._share * size for size in (_FP32, _FP32, self._working)]
                overhead += pinned.block(counts.largest_trainable * self._working)
            if not self._sums_offloaded_share_on_device():
                buffers.append(self._share * self._gradient)
            overhead += sum(map(pinned.block, buffers)) - sum(buffers)
        if self._offloads_weights and self._pins("offload_param"):
            # Each share is pinned first. Those that train then move to one buffer, but torch frees no block.
            sizes = (*counts.trainable_sizes, *counts.frozen_sizes, counts.trainable)
            overhead += sum(pinned.block(size / ranks * self._working) for size in sizes)
            overhead -= (counts.trainable + counts.frozen) / ranks * self._working
        return overhead

    def _gradients(self) -> float:
        if self._has_fp32_gradient_buffer():
            return self._counts.trainable * (self._working + _FP32)
        return (self._counts.trainable if self._stage == 1 or self._is_flat else self._share) * self._gradient

    def _has_fp32_gradient_buffer(self) -> bool:
        """DeepSpeed's stage 1 in bf16, which keeps the whole gradient in both precisions."""
        return self._stage == 1 and self._gradient > self._working and not self._offloads_optimizer

    def _sums_offloaded_share_on_device(self) -> bool:
        """DeepSpeed's stage 2 does, where the sum is in a wider dtype than the weights."""
        return self._stage == 2 and self._gradient > self._working

    def _pins(self, offload: str) -> bool:
        return self._json.get(f"zero_optimization.{offload}.pin_memory") is not False

    def _in_buckets(self) -> float:
        return self._bucket_size() * (2 if self._json.get("zero_optimization.overlap_comm") else 1)

    def _bucket_size(self) -> float:
        if self._json.content["zero_optimization"].get("reduce_bucket_size") == "auto":
            return self._counts.hidden_size**2
        return self._zero("reduce_bucket_size", _BUCKET)

    def _zero(self, key: str, default: float) -> float:
        value = self._json.get(f"zero_optimization.{key}")
        return default if value is None else float(value)
