"""The resolved configuration of a run: its settings, DeepSpeed config, dtype and device mesh."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from engines.config import accelerate_launch, precision
from engines.config.deepspeed_json import DeepSpeedJson
from engines.config.merging import Override, merge
from engines.data.microbatches import MicroBatchLimits
from engines.distributed.mesh import Mesh
from engines.distributed.world import World
from engines.errors import UsageError
from engines.optim.loss_scale import NO_SCALING, LossScaling
from engines.settings import DEFAULT_GLOBAL_BATCH_SIZE, Settings, origin_of

logger = logging.getLogger(__name__)

_PER_DEVICE_FLAGS = ("per_device_train_batch_size", "gradient_accumulation_steps")
_LOADER_NAMES = {
    "per_device_train_batch_size": "batch_size",
    "shuffle": "shuffle",
    "dataloader_drop_last": "drop_last",
    "dataloader_num_workers": "num_workers",
}
_DEFAULT_PER_DEVICE = 8
_DEFAULT_MICRO_BATCH_TOKENS = {"cuda": 4096, "cpu": 1024}
_OVERHEAD_TOKENS = {"cuda": 1024, "cpu": 64}


@dataclass(frozen=True)
class RunConfig:
    settings: Settings
    deepspeed: DeepSpeedJson | None
    dtype: torch.dtype
    mesh: Mesh

    @property
    def world(self) -> World:
        return self.mesh.world

    @property
    def zero_stage(self) -> int:
        return self.deepspeed.stage if self.deepspeed else 0

    @property
    def flattens_parameters(self) -> bool:
        """Whether the optimizer gets ZeRO's flat partitions. A pipeline's ZeRO-1 assigns whole parameters to ranks."""
        return self.zero_stage > 0 and self.mesh.pp_size == 1

    @property
    def loss_scaling(self) -> LossScaling:
        if self.dtype != torch.float16:
            return NO_SCALING
        return self.deepspeed.loss_scaling() if self.deepspeed else LossScaling()

    def json_block(self, name: str) -> Mapping[str, Any] | None:
        return self.deepspeed.get(name) if self.deepspeed else None

    def global_batch_size(self, resumed: Mapping[str, Any] | None = None, resumed_size: int = 0) -> int:
        """Return the number of examples per optimizer step.

        On a resume, `resumed` has the checkpoint's settings and `resumed_size` its global batch size. That size is kept
        unless the batch flags changed.
        """
        settings, dp_size = self.settings, self.mesh.dp_size
        per_device, steps = (getattr(settings, name) for name in _PER_DEVICE_FLAGS)
        product = (per_device or _DEFAULT_PER_DEVICE) * (steps or 1) * dp_size
        if settings.global_batch_size is not None:
            if per_device and steps and product != settings.global_batch_size:
                origins = [origin_of(settings, name) for name in ("global_batch_size", *_PER_DEVICE_FLAGS)]
                replicas = f"{dp_size} {'ranks' if dp_size == self.world.size else 'data parallel replicas'}"
                raise UsageError(
                    f"settings disagree: {origins[0]} is {settings.global_batch_size}, but {origins[1]} ({per_device}) "
                    f"times {origins[2]} ({steps}) times {replicas} is {product}. Leave one out."
                )
            return settings.global_batch_size
        if per_device is None and steps is None:
            return DEFAULT_GLOBAL_BATCH_SIZE
        names = ("global_batch_size", *_PER_DEVICE_FLAGS)
        if resumed is None or any(resumed[name] != getattr(settings, name) for name in names):
            return product
        if resumed_size != product:
            logger.warning(
                "On %d ranks the per-device flags would give a global batch size of %d. "
                "The run keeps the checkpoint's %d.",
                self.world.size,
                product,
                resumed_size,
            )
        return resumed_size

    def limits(
        self, *, packed: bool, has_tokens: bool, examples: int | None = None, stacks: int = 1
    ) -> MicroBatchLimits:
        """Return the limits of a micro-batch. If its size is given in examples, there is no default token limit."""
        settings, device = self.settings, self.world.device.type
        examples = examples or settings.per_device_train_batch_size
        if examples is None and settings.gradient_accumulation_steps is not None:
            examples = math.ceil(self.global_batch_size() / self.mesh.dp_size / settings.gradient_accumulation_steps)
        if not has_tokens:
            return MicroBatchLimits(examples or DEFAULT_GLOBAL_BATCH_SIZE, examples, overhead_tokens=1)
        # The limit is on the complete micro-batch, of which each sequence parallel rank holds a slice.
        default = _DEFAULT_MICRO_BATCH_TOKENS[device] * self.mesh.sp_size
        if device == "cpu":
            # Each stack needs that many rows for fast matrix multiplications. A GPU raises its limit by itself.
            default *= stacks
        tokens = settings.max_tokens_per_microbatch or (2**62 if examples else default)
        return MicroBatchLimits(tokens, examples, packed, _OVERHEAD_TOKENS[device])


def resolve(
    settings: Settings, world: World, loader: Mapping[str, Any], *, default_json: str | None = None
) -> RunConfig:
    """Collective. Merge the settings with the DeepSpeed config, the launcher's options and the DataLoader's.

    `loader` has the training DataLoader's settings. `default_json` is the DeepSpeed config to use if none is given, for
    a caller that requires DeepSpeed.
    """
    accelerate_launch.check(world.size)
    given = None if settings.deepspeed is None else DeepSpeedJson.load(settings.deepspeed)
    deepspeed = accelerate_launch.deepspeed_json(given)
    if deepspeed is None and default_json:
        deepspeed = DeepSpeedJson.load(default_json)
    overrides = [
        *(deepspeed.overrides() if deepspeed else ()),
        *accelerate_launch.overrides(),
        *(Override(name, value, f"the DataLoader's {_LOADER_NAMES[name]}") for name, value in loader.items()),
    ]
    settings = merge(settings, overrides)
    if deepspeed and settings.fp16:
        # A wrong value should not wait for the weights to load.
        deepspeed.loss_scaling()
    return RunConfig(settings, deepspeed, precision.choose(settings, world), Mesh.of(settings, world))
