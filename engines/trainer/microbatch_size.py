"""On a GPU, how many tokens a micro-batch may hold: first the default, then what the measured memory allows."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from engines.checkpoint.state import TrainState
from engines.config import precision
from engines.config.run_config import RunConfig
from engines.data.loader import Loader
from engines.models import transformers_adapter

logger = logging.getLogger(__name__)

# At this size a small model's kernels take several times as long as their launches, so more would gain little.
_MAX_TOKENS = 16_384
# The rest is for the allocator's fragments, NCCL's buffers, and later batches that need more for each token.
_USABLE_FRACTION = 0.8
# The optimizer's state is made in the first update, so only the second step's micro-batches run beside it.
_UPDATES_BEFORE_MEASURING = 2
_FEW_TOKENS_PER_STEP = 2000
_SETTINGS_THAT_CHANGE_MEMORY = ("gradient_checkpointing", "fused_loss", "fused_layers", "torch_compile")


class MemoryReading(NamedTuple):
    """In bytes, between two steps."""

    resting: int
    peak: int
    available: int
    """The most that this process could hold, `resting` included."""


def affordable_tokens(memory: MemoryReading, largest: int, current: int) -> int:
    """The limit on a micro-batch's tokens, doubled for as long as that is safe.

    All that a step needs beyond the resting memory is taken to grow with its largest micro-batch. Some of it does
    not, such as the gradient, so the estimate is too high.
    """
    bytes_per_token = (memory.peak - memory.resting) / max(largest, 1)
    spare = _USABLE_FRACTION * memory.available - memory.resting
    tokens = current
    while 2 * tokens <= _MAX_TOKENS and 2 * tokens * bytes_per_token <= spare:
        tokens *= 2
    return tokens


@dataclass(frozen=True)
class Gpu:
    device: torch.device

    @classmethod
    def of(cls, device: torch.device) -> "Gpu | None":
        return cls(device) if device.type == "cuda" else None

    def describe(self) -> str:
        properties = torch.cuda.get_device_properties(self.device)
        return f"{properties.name}, {properties.total_memory / 1e9:.0f} GB"

    def read_memory(self, peak: int) -> MemoryReading:
        """`peak` was read during the step: a callback may have reset torch's count since."""
        # The driver counts cached blocks as used, and they would be too small for larger micro-batches.
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        resting = torch.cuda.memory_allocated(self.device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
        return MemoryReading(resting, peak, min(resting + free, allowed))


class MicroBatchSizer:
    """Holds the training loader, and raises its token limit once. The constructor is collective.

    `saved` is a checkpoint's `as_record`. `forgotten_updates` is the number of updates before a resume whose optimizer
    state was not loaded.
    """

    def __init__(
        self,
        loader: Loader,
        run_config: RunConfig,
        layout: str,
        model: nn.Module,
        optimizer: str,
        saved: Mapping[str, Any] | None,
        forgotten_updates: int,
    ) -> None:
        self.loader = loader
        self._world, self._gpu = run_config.world, Gpu.of(run_config.world.device)
        self._forgotten_updates, self._has_stepped = forgotten_updates, False
        self._slices = run_config.mesh.sp_size
        self._record: dict[str, Any] | None = None
        devices = self._world.gather(
            self._gpu.describe() if self._gpu and _may_grow(loader, run_config, model) else None
        )
        self._is_measuring = all(devices)
        if self._is_measuring:
            self._conditions = self._world.gather(_conditions(run_config, layout, devices, optimizer))[0]
            if saved is not None and saved["conditions"] == self._conditions:
                self._set_limit(saved["tokens"], "as in the checkpoint")

    def as_record(self) -> dict[str, Any] | None:
        """The size that was found and the conditions under which it holds; None until one is found."""
        return self._record

    def after_step(self, state: TrainState, largest: int, peak_bytes: int) -> bool:
        """Collective in the step that settles the size. Returns whether `loader` has changed.

        `largest` is the tokens of this step's largest micro-batch. An earlier one may not have added to the peak,
        since it ran before there was optimizer state.
        """
        if self._gpu is not None and not self._has_stepped:
            self._warn_of_small_steps(state)
        self._has_stepped = True
        updates = state.step - state.skipped_steps - self._forgotten_updates
        if not self._is_measuring or updates < _UPDATES_BEFORE_MEASURING:
            return False
        assert self._gpu is not None
        before = self.loader.limits.tokens
        with self._world.together():
            # A sequence parallel rank holds only its slice of a micro-batch.
            own = affordable_tokens(self._gpu.read_memory(peak_bytes), largest // self._slices, before // self._slices)
        self._set_limit(min(self._world.gather(own)) * self._slices, "by the GPU's memory")
        return self.loader.limits.tokens != before

    def _warn_of_small_steps(self, state: TrainState) -> None:
        sampler = self.loader.sampler
        tokens = state.tokens / max(state.examples, 1) * sampler.batch_size / (self.loader.ranks * self._slices)
        if 0 < tokens < _FEW_TOKENS_PER_STEP and sampler.batch_size < sampler.size:
            logger.warning(
                "Each GPU gets only about %s tokens a step, so it mostly waits. A --global_batch_size of %d or more, "
                "in place of %d, would train more tokens a second, in fewer steps.",
                f"{round(tokens):,}",
                math.ceil(sampler.batch_size * _FEW_TOKENS_PER_STEP / tokens),
                sampler.batch_size,
            )

    def _set_limit(self, tokens: int, reason: str) -> None:
        self.loader = replace(self.loader, limits=replace(self.loader.limits, tokens=tokens))
        self._record, self._is_measuring = {"tokens": tokens, "conditions": self._conditions}, False
        logger.info("Micro-batches hold up to %s tokens, %s (--max_tokens_per_microbatch).", f"{tokens:,}", reason)


def _may_grow(loader: Loader, run_config: RunConfig, model: nn.Module) -> bool:
    limits = loader.limits
    if run_config.settings.max_tokens_per_microbatch is not None or limits.examples is not None:
        return False
    # Attention with a soft cap keeps its scores, so a later step with longer documents needs more for each token.
    inner = transformers_adapter.inner_model(model)
    if inner is not None and getattr(inner.config.get_text_config(), "attn_logit_softcapping", None) is not None:
        return False
    # A padded batch's attention may need memory by the square of its length. A strategy that asks for several
    # micro-batches overlaps them, and would idle longer with fewer.
    return limits.packed and limits.min_micro_batches == 1


def _conditions(run_config: RunConfig, layout: str, devices: Sequence[str], optimizer: str) -> dict[str, Any]:
    """What decides a step's memory and may change in a resume. Checkpoints store the keys."""
    return {
        "devices": sorted(set(devices)),
        "layout": layout,
        "precision": precision.NAMES[run_config.dtype],
        "optimizer": optimizer,
        "zero_optimization": run_config.json_block("zero_optimization"),
        **{name: getattr(run_config.settings, name) for name in _SETTINGS_THAT_CHANGE_MEMORY},
        # Only where it is on, so that the conditions in older checkpoints still match.
        **({"offload_activations": True} if run_config.settings.offload_activations else {}),
    }
