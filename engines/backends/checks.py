"""Checks of the model and the settings that several strategies share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from engines.config.run_config import RunConfig
from engines.errors import UsageError
from engines.models import bottleneck, transformers_adapter
from engines.models.families import CannotPartition, stock_model
from engines.models.quantised import is_packed
from engines.settings import Settings, origin_of

logger = logging.getLogger(__name__)

_DELTA_SETTINGS = ("compression_warmup_epochs", "compression_memory_bits", "compression_memory_dir")


def check_link_settings(settings: Settings, *, has_link: bool) -> None:
    """Refuse, or warn of, pipeline and compression flags that would have no effect."""
    if settings.pipeline_layers and settings.pipeline_parallel_size == 1:
        raise UsageError(f"--pipeline_layers needs --pipeline_parallel_size {len(settings.pipeline_layers)}.")
    if settings.activation_compression != "none" and not has_link:
        raise UsageError(
            "--activation_compression compresses what is sent between stages, and this run has only one. "
            "Set --pipeline_parallel_size, or leave it out."
        )
    unused = {"none": ("forward_bits", "backward_bits", *_DELTA_SETTINGS), "direct": _DELTA_SETTINGS, "delta": ()}
    for name in unused[settings.activation_compression]:
        if origin := origin_of(settings, name):
            logger.warning(
                "%s has no effect with --activation_compression %s.", origin, settings.activation_compression
            )
            return


def partitionable_model(model: nn.Module) -> Any:
    """The transformers model inside `model`. Raises `CannotPartition` unless it is a single-stack text model."""
    if (inner := stock_model(model)) is None:
        raise CannotPartition("it is not one of transformers' own classes")
    if inner.main_input_name != "input_ids":
        raise CannotPartition("it does not take text")
    if inner.config.is_encoder_decoder:
        raise CannotPartition("it has both an encoder and a decoder")
    if bottleneck.Bottleneck.of(inner.config):
        raise CannotPartition("it has a low-rank bottleneck")
    return inner


@contextmanager
def partition_errors_explained(flag: str, model: nn.Module, advice: str) -> Iterator[None]:
    """Turn `CannotPartition` into a `UsageError` that names the flag and the model, and ends with `advice`."""
    try:
        yield
    except CannotPartition as error:
        name = type(transformers_adapter.inner_model(model) or model).__name__
        raise UsageError(f"{flag} cannot partition this {name}: {error}. {advice}") from error


def check_quantised_weights(model: nn.Module, run_config: RunConfig) -> None:
    """A caller's bitsandbytes layers hold packed bytes as parameters, which must not be moved, cast or sharded."""
    packed = [parameter for parameter in model.parameters() if is_packed(parameter)]
    if packed and run_config.zero_stage == 3:
        raise UsageError(
            "ZeRO-3 would separate the model's quantised weights from their scales. Use stage 2 or lower, where only "
            "the adapters' state is sharded."
        )
    for parameter in packed:
        if parameter.device != run_config.world.device:
            raise UsageError(
                f"the model is quantised on {parameter.device}, but this rank runs on {run_config.world.device}. "
                f'Load it with device_map={{"": "{run_config.world.device}"}}.'
            )
        if run_config.zero_stage and parameter.is_floating_point() and parameter.dtype != run_config.dtype:
            raise UsageError(
                f"DeepSpeed would cast the quantised weights, which are packed into {parameter.dtype}, as if they were "
                "numbers. Leave bnb_4bit_quant_storage at its default."
            )
