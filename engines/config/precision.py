"""The dtype that a run computes in."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from engines.distributed.world import World
from engines.errors import UsageError
from engines.settings import Settings, origin_of

logger = logging.getLogger(__name__)

NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def choose(settings: Settings, world: World) -> torch.dtype:
    """Collective. Return the compute dtype: the one that was asked for, else bf16 if every rank supports it."""
    # Machines may differ, and all ranks must choose the same dtype.
    lacks_bf16, lacks_fp16 = world.max([not has_bf16(world.device), not has_fp16(world.device)])
    if settings.fp16:
        if lacks_fp16:
            raise UsageError(f"{origin_of(settings, 'fp16')} asks for fp16, which this CPU lacks. Use fp32 or bf16.")
        return torch.float16
    if settings.bf16 and lacks_bf16:
        logger.warning(
            "%s is on, but this device has no bf16 instructions: the run will be several times slower than in fp32.",
            origin_of(settings, "bf16"),
        )
    return torch.bfloat16 if settings.bf16 or (settings.bf16 is None and not lacks_bf16) else torch.float32


@contextmanager
def matmul_precision(settings: Settings, device: torch.device) -> Iterator[None]:
    """Within the block, use TF32 for fp32 matrix multiplications and convolutions only if --tf32 is set."""
    with ExitStack() as undo:
        if device.type == "cuda":
            undo.enter_context(_cudnn_tf32(settings.tf32))
        if settings.tf32 and device.type == "cuda":
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high")
        elif settings.tf32:
            logger.warning("%s has no effect: the device is a CPU.", origin_of(settings, "tf32"))
        yield


@contextmanager
def _cudnn_tf32(is_allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 in cuDNN, where torch allows it by default.

    The per-operator values are saved, because `allow_tf32` cannot be read once a caller has set one of them.
    """
    cudnn: Any = torch.backends.cudnn
    conv, rnn = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = is_allowed
    try:
        yield
    finally:
        cudnn.allow_tf32 = conv == "tf32"
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = conv, rnn


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return _cpu_has("avx512_bf16", "amx_bf16", "bf16")


def has_fp16(device: torch.device) -> bool:
    return device.type == "cuda" or _cpu_has("avx512_fp16", "amx_fp16")


def _cpu_has(*features: str) -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)
