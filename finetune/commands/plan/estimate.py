"""The bytes that one rank holds in a given layout, following how our backends and DeepSpeed allocate them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from engines.checkpoint.background import copy_bytes
from engines.config.deepspeed_json import DeepSpeedJson, flat_gradient_fits
from engines.config.run_config import RunConfig
from engines.optim.kinds import KINDS
from finetune.commands.plan.activations import Peaks
from finetune.commands.plan.hardware import Hardware
from finetune.commands.plan.meta_model import ParameterCounts
from finetune.commands.plan.methods import Method

_FP32 = 4
# NF4 has an 8-bit scale for every 64 values, and an fp32 scale for every 256 of those.
_QUANTISED_BYTES = {4: 1 / 2 + 1 / 64 + 4 / (64 * 256), 8: 1.0}
# Without double quantisation, and in a tensor parallel shard, the first of those are in fp32.
_SINGLE_QUANT_BYTES = 1 / 2 + 4 / 64
# Fitted to runs on a CPU: a process with the libraries loaded, and heap fragmentation by short-lived tensors.
_LIBRARIES, _FRAGMENTATION = 1.1e9, 1.25
# Assumed, not measured: the CUDA context, and NCCL's and cuBLAS's buffers.
CUDA_RUNTIME = 1.5e9
# DeepSpeed's own defaults.
_BUCKET, _LIVE_PARAMETERS, _SUB_GROUP = 5e8, 1e9, 1e9


class ModelState(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    """The optimizer state, and the master weights where they are a second copy."""


@dataclass(frozen=True)
class Estimate:
    state: ModelState
    """On the device."""
    activations: float
    other: float
    """Buckets, gathered weights, the libraries, and what the optimizer step or a save needs beyond a micro-batch."""
    host: float
    """The host memory of all the ranks of one machine."""

    @property
    def peak(self) -> float:
        return sum(self.state) + self.activations + self.other


def checkpoint_bytes(method: Method, run_config: RunConfig, *, with_optimizer: bool) -> float:
    counts, kind = method.counts, KINDS[run_config.settings.optim]
    weights = _saved_values(method) * _FP32
    if not with_optimizer:
        return weights
    # Each rank saves the 8-bit state that it holds, which without ZeRO is all of it.
    copies = 1 if kind.is_portable or run_config.zero_stage else run_config.mesh.dp_sp_size
    return weights + counts.trainable * kind.bytes_per_value * copies + counts.factor_bytes


def estimate(method: Method, run_config: RunConfig, peaks: Peaks, hardware: Hardware) -> Estimate:
    settings, counts, ranks = run_config.settings, method.shard_counts, hardware.devices_per_machine
    # A GPU's memory decides how gradients are accumulated.
    gpu_bytes = hardware.device_memory if hardware.is_gpu else 0
    rank = _Rank(counts, run_config, method, gpu_bytes)
    (on_device, on_host), activations = rank.state(), peaks.on_device
    for_saving = max(
        min(_saved_values(method) * _FP32, settings.max_shard_megabytes * 1e6), method.counts.largest_trainable * _FP32
    )
    background_copy = 0.0
    if settings.save_in_background:
        with_optimizer = bool(settings.save_minutes) or not settings.save_only_model
        background_copy = copy_bytes(
            checkpoint_bytes(method, run_config, with_optimizer=with_optimizer), hardware.devices
        )
    if gpu_bytes:
        # By the time that a bucket is full, the backward pass has freed the activations of the layers in it.
        for_micro_batch = rank.weights_in_use() + max(
            peaks.forward, rank.buckets() + max(peaks.backward, rank.reduction())
        )
        other = rank.persistent_buffer() + max(for_micro_batch, rank.update()) - activations + CUDA_RUNTIME
        offloaded = sum(on_host) + rank.pinned_overhead() + peaks.on_host
        host = offloaded + for_saving + background_copy + _LIBRARIES + CUDA_RUNTIME
        return Estimate(on_device, activations, other, host * ranks)
    total = ModelState(*map(sum, zip(on_device, on_host, strict=True)))
    # A process keeps what its activations took, and a bucket takes only as much as is written to it.
    for_micro_batch = rank.weights_in_use() + activations + rank.reduction()
    gathered = 0
    if run_config.zero_stage in (1, 2) and run_config.mesh.dp_sp_size > 1:
        # gloo gathers the updated weights into a buffer of its own.
        gathered = counts.trainable * run_config.dtype.itemsize
    other = _FRAGMENTATION * max(for_micro_batch, rank.update(), gathered, for_saving) - activations + _LIBRARIES
    other += background_copy
    return Estimate(total, activations, other, (sum(total) + activations + other) * ranks)


class _Rank:
    def __init__(self, counts: ParameterCounts, run_config: RunConfig, method: Method, gpu_bytes: int) -> None:
        self._counts, self._bits, self._is_adapter = counts, method.bits, method.is_adapter
        self._json = run_config.deepspeed or DeepSpeedJson({}, "")
        self._stage, self._ranks, self._dtype = run_config.zero_stage, run_config.mesh.dp_sp_size, run_config.dtype
        self._state_bytes = KINDS[run_config.settings.optim].bytes_per_value
        self._working = run_config.dtype.itemsize
        # In bf16, gradients are summed in fp32, so that the sum does not depend on the layout.
        is_summed_in_16_bits = (
            run_config.dtype == torch.float16 or self._json.get("data_types.grad_accum_dtype") == "bf16"
        )
        self._gradient = self._working if is_summed_in_16_bits else _FP32
        self._share = counts.trainable / self._ranks
        self._quantised = counts.quantisable if method.bits else 0
        has_fp32_scales = method.bits == 4 and (run_config.mesh.tp_size > 1 or not method.double_quant)
        self._packed_bytes = _SINGLE_QUANT_BYTES if has_fp32_scales else _QUANTISED_BYTES.get(method.bits or 0, 0)
        self._offloads_optimizer = "offload_optimizer" in self._json.offloads and self._stage > 0
        self._offloads_weights = "offload_param" in self._json.offloads and self._stage == 3
        self._is_flat = False
        if self._stage == 2 and not self._offloads_optimizer:
            config = self._json.for_engine(
                run_config.settings, run_config.dtype, run_config.world.device, counts.hidden_size
            )
            sizes = counts.trainable, counts.frozen - self._quantised
            self._is_flat = flat_gradient_fits(config, run_config.dtype, *sizes, self._ranks, gpu_bytes)

    def state(self) -> tuple[ModelState, ModelState]:
        """Return the state on the device, and the state offloaded to the host."""
        counts, stage, share, none = self._counts, self._stage, self._share, ModelState(0, 0, 0)
        packed, frozen = self._quantised * self._packed_bytes, counts.frozen - self._quantised
        if stage == 0:
            weights = counts.trainable * _FP32 + frozen * (self._working if self._is_adapter else _FP32) + packed
            copies = 0 if self._dtype == torch.float32 else counts.working_copies * self._working
            optimizer = counts.trainable * self._state_bytes + counts.factor_bytes
            return ModelState(weights + copies, counts.trainable * _FP32, optimizer), none
        working = (counts.trainable + frozen) * self._working / (self._ranks if stage == 3 else 1)
        if stage == 3:
            packed /= self._ranks
        if self._offloads_optimizer:
            staging = self._working if stage < 3 else 0
            offloaded_weights = working if self._offloads_weights else 0
            # The host has an fp32 gradient for the update, beside the sum so far.
            summed_on_host = 0 if self._sums_offloaded_share_on_device() else self._gradient
            optimizer = share * (_FP32 + self._state_bytes + staging) + counts.factor_bytes
            host = ModelState(offloaded_weights, share * (_FP32 + summed_on_host), optimizer)
            summed_here = share if self._sums_offloaded_share_on_device() else 0
            if stage == 1:
                summed_here = counts.trainable
            return ModelState(working - offloaded_weights + packed, summed_here * self._gradient, 0), host
        masters = 0 if self._dtype == torch.float32 else _FP32
        optimizer = share * (masters + self._state_bytes) + counts.factor_bytes
        return ModelState(working + packed, self._gradients(), optimizer), none

    def weights_in_use(self) -> float:
        """One dequantised layer, and the weights that ZeRO-3 has gathered and keeps for reuse."""
        counts = self._counts
        dequantised = counts.largest_quantisable if self._bits else 0
        if self._stage < 3 or (self._ranks == 1 and not self._offloads_weights):
            return dequantised * self._working
        unquantised = counts.trainable + counts.frozen - self._quantised
        live = min(unquantised, self._zero("stage3_max_live_parameters", _LIVE_PARAMETERS))
        if self._is_adapter:
            # A weight that is gathered together with an adapter's small ones is copied out of their common buffer.
            live = max(live, 2 * counts.largest_frozen)
        # The quantised weights of the block that runs, and of the next.
        blocks = 2 * counts.quantisable_per_block * self._packed_bytes if self._ranks > 1 else 0
        return (dequantised + live) * self._working + blocks

    def buckets(self) -> float:
        """Stages 1 and 2 allocate full-size buckets for each backward pass, however small the model."""
        if self._stage not in (1, 2) or self._is_flat or self._has_fp32_gradient_buffer():
            return 0
        return self._in_buckets() * self._working

    def reduction(self) -> float:
        """The copy of a bucket, or of a gradient that is larger, which is being reduced."""
        counts = self._counts
        if self._stage == 0 or self._is_flat:
            return 0
        bucket = 0.0
        if self._stage < 3:
            bucket = _BUCKET if self._has_fp32_gradient_buffer() else self._in_buckets()
        return max(min(counts.trainable, bucket), counts.largest_trainable) * self._gradient

    def persistent_buffer(self) -> float:
        """Stage 3 keeps its bucket. With offload, stages 1 and 2 keep a buffer for the largest gradient."""
        if self._stage == 3:
            return self._bucket_size() * self._gradient
        return self._counts.largest_trainable * self._working if self._offloads_optimizer else 0

    def update(self) -> float:
        """The optimizer step's temporary memory. Adafactor holds the update of one weight at a time."""
        is_factored_here = self._counts.factor_bytes and not self._offloads_optimizer
        return self._flat_gradient_copy() + (self._counts.largest_trainable * _FP32 if is_factored_here else 0)

    def pinned_overhead(self) -> float:
        """The bytes that rounding adds to offload's pinned buffers."""
        counts, ranks, overhead = self._counts, self._ranks, 0.0
        if self._offloads_optimizer and self._pins("offload_optimizer"):
            if self._stage == 3:
                groups = _sub_groups(counts.trainable_sizes, ranks, self._zero("sub_group_size", _SUB_GROUP))
                # Each group's master weights, and their gradient.
                buffers = [float(size * _FP32) for size in groups] * 2
            else:
                buffers = [self._share * size for size in (_FP32, _FP32, self._working)]
                overhead += _pinned_size(counts.largest_trainable * self._working)
            if not self._sums_offloaded_share_on_device():
                buffers.append(self._share * self._gradient)
            overhead += sum(map(_pinned_size, buffers)) - sum(buffers)
        if self._offloads_weights and self._pins("offload_param"):
            # Each partition is pinned first. The trainable ones then move to one buffer, but torch frees no block.
            sizes = (*counts.trainable_sizes, *counts.frozen_sizes, counts.trainable)
            overhead += sum(_pinned_size(size / ranks * self._working) for size in sizes)
            overhead -= (counts.trainable + counts.frozen) / ranks * self._working
        return overhead

    def _flat_gradient_copy(self) -> float:
        """An fp32 copy of the rank's partition of the gradient."""
        if self._stage == 0 or self._offloads_optimizer or self._is_flat or self._has_fp32_gradient_buffer():
            return 0
        if self._stage == 3:
            return min(self._share, self._zero("sub_group_size", _SUB_GROUP)) * _FP32
        return 0 if self._dtype == torch.bfloat16 and self._gradient == _FP32 else self._share * _FP32

    def _gradients(self) -> float:
        if self._has_fp32_gradient_buffer():
            return self._counts.trainable * (self._working + _FP32)
        return (self._counts.trainable if self._stage == 1 or self._is_flat else self._share) * self._gradient

    def _has_fp32_gradient_buffer(self) -> bool:
        """True for DeepSpeed's stage 1 in bf16, which keeps the unsharded gradient in both precisions."""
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


def _pinned_size(size: float) -> int:
    """torch's pinned-memory allocator rounds each request up to a power of two."""
    return 1 << (math.ceil(size) - 1).bit_length()


def _sub_groups(sizes: Iterable[int], ranks: int, min_size: float) -> Iterator[int]:
    """ZeRO-3 closes a group of parameters once a rank's partitions of them have `min_size` elements."""
    group = 0
    for size in sizes:
        group += math.ceil(size / ranks)
        if group >= min_size:
            yield group
            group = 0
    if group:
        yield group


def _saved_values(method: Method) -> int:
    return method.counts.trainable + (0 if method.is_adapter else method.counts.frozen)
