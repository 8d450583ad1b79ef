"""The options of `accelerate launch`, from its flags or its YAML file. They arrive in ACCELERATE_* variables."""

import logging
import os
from collections.abc import Iterator

from engines.config.deepspeed_json import DeepSpeedJson
from engines.config.merging import Override
from engines.distributed import launch
from engines.errors import UsageError

logger = logging.getLogger(__name__)

_ORIGIN = "accelerate's config"


def check(ranks: int) -> None:
    """Refuse the launcher options that are not supported, and warn of those that have no effect."""
    for name in ("FSDP", "MEGATRON_LM"):
        if _variable(f"USE_{name}") == "true":
            raise UsageError(f"{_ORIGIN} asks for {name}, which is not supported. Use DeepSpeed or MULTI_GPU.")
    if _variable("DYNAMO_BACKEND") is not None:
        logger.warning("%s asks for a dynamo backend, which has no effect: --torch_compile decides that.", _ORIGIN)
    requested = launch.asked_of_accelerate("num_processes")
    if requested is not None and requested > ranks:
        logger.warning(
            "accelerate launch was asked for %d processes, but started %d. Without a GPU it starts several only with "
            "--multi_gpu or --use_deepspeed.",
            requested,
            ranks,
        )


def overrides() -> Iterator[Override]:
    """Yield the settings that the launcher's options set."""
    precision = _variable("MIXED_PRECISION") or launch.asked_of_accelerate("mixed_precision")
    if precision == "fp8":
        raise UsageError(f"mixed_precision in {_ORIGIN} is fp8, which is not supported. Use bf16.")
    if precision is not None:
        for name in ("bf16", "fp16"):
            yield Override(name, precision == name, f"{name} by mixed_precision: {precision} in {_ORIGIN}")
    if steps := _variable("GRADIENT_ACCUMULATION_STEPS"):
        yield Override("gradient_accumulation_steps", int(steps), f"gradient_accumulation_steps in {_ORIGIN}")
    if norm := _variable("GRADIENT_CLIPPING"):
        yield Override("max_grad_norm", float(norm), f"gradient_clipping in {_ORIGIN}")


def deepspeed_json(from_settings: DeepSpeedJson | None) -> DeepSpeedJson | None:
    """Return the run's DeepSpeed config: that of the settings or of the launcher, which must not conflict."""
    if _variable("USE_DEEPSPEED") != "true":
        return from_settings
    if _variable("DEEPSPEED_CONFIG_FILE"):
        from_launcher = DeepSpeedJson.load(os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"])
        if from_settings is not None and from_settings.content != from_launcher.content:
            raise UsageError(
                f"{_ORIGIN} names {from_launcher.origin}, but --deepspeed {from_settings.origin}. Keep one."
            )
        return from_launcher
    stage = _variable("DEEPSPEED_ZERO_STAGE")
    offloads = {key: _variable(f"DEEPSPEED_{key.upper()}_DEVICE") for key in ("offload_optimizer", "offload_param")}
    if from_settings is None:
        zero = {"stage": int(stage or 2)} | {key: {"device": device} for key, device in offloads.items() if device}
        return DeepSpeedJson({"zero_optimization": zero}, _ORIGIN)
    requested = {"stage": int(stage) if stage else None} | {f"{key}.device": device for key, device in offloads.items()}
    conflicts = [
        f"zero_optimization.{key} in {from_settings.origin} is {own}, but in {_ORIGIN} it is {value}"
        for key, value in requested.items()
        if value is not None and (own := from_settings.get(f"zero_optimization.{key}")) != value
    ]
    if conflicts:
        raise UsageError(f"settings disagree: {'; '.join(conflicts)}. Change one side.")
    return from_settings


def _variable(name: str) -> str | None:
    value = os.environ.get(f"ACCELERATE_{name}", "").lower()
    return None if value in ("", "no", "none", "auto") else value
