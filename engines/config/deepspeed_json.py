"""Validates a user's DeepSpeed config, and derives the config that `deepspeed.initialize` is given."""

import copy
import json
import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from engines.config.merging import Override
from engines.errors import UsageError
from engines.optim.loss_scale import LossScaling
from engines.settings import Settings
from engines.system.nesting import load_json

logger = logging.getLogger(__name__)

_SETTING_OF = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "bf16.enabled": "bf16",
    "bfloat16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_min_lr": "warmup_lr_init",
    "scheduler.params.warmup_num_steps": "warmup_steps",
}
_BY_HIDDEN_SIZE = {
    "reduce_bucket_size": lambda hidden_size: hidden_size * hidden_size,
    "stage3_prefetch_bucket_size": lambda hidden_size: int(0.9 * hidden_size * hidden_size),
    "stage3_param_persistence_threshold": lambda hidden_size: 10 * hidden_size,
}
_MAY_BE_AUTO = {
    *_SETTING_OF,
    *(f"zero_optimization.{key}" for key in _BY_HIDDEN_SIZE),
    "optimizer.params.betas",
    "scheduler.params.total_num_steps",
    "data_types.keep_in_fp32_modules",
}
_SAME_SCHEDULES = {
    "WarmupLR": ("constant", "constant_with_warmup"),
    "WarmupDecayLR": ("linear",),
    "WarmupCosineLR": ("cosine",),
}
_SAME_OPTIMIZERS = {"adam": ("adamw",), "adamw": ("adamw",), "sgd": ("sgd",), "adamw_8bit": ("adamw_8bit",)}
# The others leave --optim as it is, since checkpoints record it that way.
_OPTIMIZERS_THAT_SET_THE_FLAG = ("adafactor", "paged_adamw_8bit", "paged_adamw_32bit")
_OFFLOADS = ("offload_optimizer", "offload_param")
_MUST_BE_ONE = ("gradient_predivide_factor", "sequence_parallel_size", "zero_optimization.zero_hpz_partition_size")
_BLOCKS = ("zero_optimization", "bf16", "fp16", "optimizer", "optimizer.params", "scheduler", "scheduler.params")
_CONTAINERS: dict[str, Any] = dict.fromkeys(_BLOCKS, Mapping) | {"optimizer.params.betas": list | tuple}
_FLAG_INSTEAD = {
    "tensor_parallel": "--tensor_parallel_size",
    "pipeline": "--pipeline_parallel_size",
    "sequence_parallel_size": "--sequence_parallel_size",
}
_UNSUPPORTED = (
    "amp.enabled",
    "torch_autocast.enabled",
    "bf16.bf16_master_weights_and_grads",
    "fp16.fp16_master_weights_and_grads",
    "data_efficiency.enabled",
    "expert_parallel",
    *_FLAG_INSTEAD,
    "zero_optimization.zero_quantized_weights",
    "zero_optimization.zero_quantized_nontrainable_weights",
    "zero_optimization.zero_quantized_gradients",
    "zero_optimization.zenflow",
    "zero_optimization.reflow",
    "zero_optimization.offload_optimizer.super_offload",
)
_DEFAULT_BUCKET_SIZE = 5e8
# Fractions of a GPU's memory: the most for the other ranks' gradient partitions, and for all training state with them.
_MAX_EXTRA_MEMORY, _MAX_STATE_MEMORY = 1 / 8, 1 / 2


@dataclass(frozen=True)
class DeepSpeedJson:
    """A validated DeepSpeed config. `origin` names it in messages."""

    content: Mapping[str, Any]
    origin: str

    @classmethod
    def load(cls, given: str | Mapping[str, Any]) -> "DeepSpeedJson":
        """Load a config from a dict, a path, or the name of a bundled file."""
        if not isinstance(given, str):
            return cls(given, "the DeepSpeed config")
        bundled = {path.stem: path for path in sorted(_bundled_folder().glob("*.json"))}
        path = Path(given) if Path(given).is_file() else bundled.get(given)
        if path is None:
            raise UsageError(f"--deepspeed {given}: no such file. The bundled configs are {', '.join(bundled)}.")
        try:
            content = load_json(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(f"{given} is not valid JSON: {error}.") from error
        return cls(content, given)

    def __post_init__(self) -> None:
        if not isinstance(self.content, Mapping):
            raise UsageError(f"{self.origin} must hold a JSON object.")
        if unexpected := [key for key, value in _leaves(self.content) if value == "auto" and key not in _MAY_BE_AUTO]:
            raise UsageError(
                f'{unexpected[0]} in {self.origin} is "auto", but no setting fills it in. Give it a value.'
            )
        for key, kind in _CONTAINERS.items():
            parent, _, name = key.rpartition(".")
            value = ((self.get(parent) if parent else self.content) or {}).get(name, "auto")
            if value != "auto" and not isinstance(value, kind):
                wanted = "an object" if kind is Mapping else "a list"
                raise UsageError(f"{key} in {self.origin} must be {wanted}, not {json.dumps(value)}.")
        if self.get("managed_gradient_accumulation") is False:
            raise UsageError(f"managed_gradient_accumulation in {self.origin} cannot be false. Remove it.")
        if self.stage not in (0, 1, 2, 3):
            raise UsageError(f"zero_optimization.stage in {self.origin} must be 0, 1, 2 or 3, not {self.stage!r}.")
        for block in ("optimizer", "scheduler"):
            if self.get(block) is not None and not isinstance(self.get(f"{block}.type"), str):
                raise UsageError(f'{block} in {self.origin} needs a "type".')
        for key in (*_UNSUPPORTED, *_MUST_BE_ONE):
            if self.get(key) and not (key in _MUST_BE_ONE and self.get(key) == 1):
                instead = f", and pass {_FLAG_INSTEAD[key]}" if key in _FLAG_INSTEAD else ""
                raise UsageError(f"{key} in {self.origin} is not supported. Remove it{instead}.")
        for key in (f"zero_optimization.{name}" for name in _OFFLOADS):
            if self.get(f"{key}.device") == "nvme" or self.get(f"{key}.ratio") not in (None, 1):
                raise UsageError(f'{key} in {self.origin}: only full offload to "cpu" is supported.')

    @property
    def stage(self) -> int:
        return self.get("zero_optimization.stage") or 0

    @property
    def offloads(self) -> list[str]:
        return [key for key in _OFFLOADS if self.get(f"zero_optimization.{key}.device") == "cpu"]

    def get(self, key: str) -> Any:
        """Return the value at a dotted key, or None if it is absent or "auto"."""
        value: Any = self.content
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return None if value == "auto" else value

    def overrides(self) -> Iterator[Override]:
        """Yield the settings that this config sets."""
        for key, name in _SETTING_OF.items():
            if (value := self.get(key)) is not None:
                yield self._override(name, value, key)
        for name, beta in zip(("adam_beta1", "adam_beta2"), self.get("optimizer.params.betas") or (), strict=False):
            if beta != "auto":
                yield self._override(name, beta, "optimizer.params.betas")
        if (kind := self.get("optimizer.type") or "").lower() in _OPTIMIZERS_THAT_SET_THE_FLAG:
            yield self._override("optim", kind.lower(), "optimizer.type")
        elif kind:
            yield self._override("optim", kind, "optimizer.type", _SAME_OPTIMIZERS.get(kind.lower(), ()))
        if kind := self.get("scheduler.type"):
            yield self._override("lr_scheduler_type", kind, "scheduler.type", _SAME_SCHEDULES.get(kind, ()))
            yield self._override("min_lr", kind, "scheduler.type", (0,))
        if steps := self.get("scheduler.params.warmup_num_steps"):
            yield self._override("warmup_ratio", steps, "scheduler.params.warmup_num_steps", ())
        if steps := self.get("scheduler.params.total_num_steps"):
            yield self._override("max_steps", steps, "scheduler.params.total_num_steps", (steps, -1))

    def _override(self, name: str, value: Any, key: str, equivalents: tuple[Any, ...] | None = None) -> Override:
        advice = 'change one side, or write "auto" in the JSON'
        if key not in _MAY_BE_AUTO:
            advice = f'remove the "{key.partition(".")[0]}" block from the JSON, or leave out --{name}'
        return Override(name, value, f"{key} in {self.origin}", equivalents, advice)

    def loss_scaling(self) -> LossScaling:
        if fixed := self.get("fp16.loss_scale"):
            return LossScaling(initial=fixed, is_dynamic=False)
        power = self.get("fp16.initial_scale_power")
        if power is not None and not (isinstance(power, int | float) and abs(power) < sys.float_info.max_exp):
            raise UsageError(f"fp16.initial_scale_power in {self.origin} is {power!r:.60}. 16 is usual.")
        given = {
            "initial": None if power is None else 2.0**power,
            "minimum": self.get("fp16.min_loss_scale"),
            "window": self.get("fp16.loss_scale_window"),
            "hysteresis": self.get("fp16.hysteresis"),
        }
        return LossScaling(**{name: value for name, value in given.items() if value is not None})

    def for_engine(
        self, settings: Settings, dtype: torch.dtype, device: torch.device, hidden_size: int
    ) -> dict[str, Any]:
        """Return the config for `deepspeed.initialize`. `hidden_size` fills in the "auto" bucket sizes.

        The batch size, optimizer, learning rate schedule and loss scale stay with the training loop.
        """
        loop_keys = ("optimizer", "scheduler", "bfloat16", "train_batch_size", "gradient_allreduce_op")
        config = {key: copy.deepcopy(value) for key, value in self.content.items() if key not in loop_keys}
        zero = config["zero_optimization"]
        zero.update({key: fill(hidden_size) for key, fill in _BY_HIDDEN_SIZE.items() if zero.get(key) == "auto"})
        if self.stage < 3:
            zero.pop("compute_grad_norm", None)
        if zero.pop("stage3_module_granularity_threshold", 0):
            # It can make the model one leaf module, whose weights DeepSpeed then fails to gather for a fused loss.
            logger.warning("stage3_module_granularity_threshold in %s, which tunes speed, is ignored.", self.origin)
        if device.type == "cpu":
            for key in self.offloads:
                logger.info("%s in %s saves no memory here: the device is the CPU itself.", key, self.origin)
                zero[key]["pin_memory"] = False
        if dtype == torch.bfloat16:
            # DeepSpeed would accumulate and reduce gradients in bf16, and the result would depend on the layout.
            config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
            config.setdefault("communication_data_type", "fp32")
        if settings.sequence_parallel_size > 1 and config.get("communication_data_type"):
            # With sequence groups, DeepSpeed reads only this key.
            config.setdefault("seq_parallel_communication_data_type", config["communication_data_type"])
        # This timer synchronizes the device before and after each micro-batch.
        config.setdefault("timers", {}).setdefault("throughput", {"enabled": False})
        return config | {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": settings.max_grad_norm,
            "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
            "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1.0},
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }


def flat_gradient_fits(
    config: Mapping[str, Any], dtype: torch.dtype, trainable: int, frozen: int, dp_size: int, gpu_bytes: float
) -> bool:
    """Return whether ZeRO-2 can keep the unsharded fp32 gradient on each rank, and reduce it once per step.

    The other ranks' partitions must fit in the buckets that this saves, as on one rank or with adapters, or else take a
    small part of a GPU that has memory to spare. `config` comes from `for_engine`. `trainable` and `frozen` count the
    parameters of one rank's model, and `gpu_bytes` is 0 on a CPU.
    """
    zero = config["zero_optimization"]
    reduce_dtypes = config.get("data_types", {}).get("grad_accum_dtype"), config.get("communication_data_type")
    is_in_fp32 = dtype == torch.float32 or reduce_dtypes == ("fp32", "fp32")
    offloads = zero.get("cpu_offload") or (zero.get("offload_optimizer") or {}).get("device", "none") != "none"
    if zero["stage"] != 2 or offloads or not is_in_fp32:
        return False
    partition = trainable // dp_size
    buckets = 2 if zero.get("overlap_comm") else 1
    if trainable - partition <= buckets * float(zero.get("reduce_bucket_size", _DEFAULT_BUCKET_SIZE)):
        return True
    # The weights, the gradient, and this rank's partition of the master weights and of the optimizer state.
    state = (trainable + frozen) * dtype.itemsize + 4 * trainable + 12 * partition
    return 4 * (trainable - partition) <= _MAX_EXTRA_MEMORY * gpu_bytes and state <= _MAX_STATE_MEMORY * gpu_bytes


def _bundled_folder() -> Path:
    """Return ds_configs/, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "ds_configs" if (package / "ds_configs").is_dir() else package.parent / "ds_configs"


def _leaves(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
