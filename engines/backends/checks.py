"""The checks that a model can be partitioned as the settings ask, made before any weight is loaded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from engines.backends import partition_trials
from engines.backends.tensor_parallel.plan import TensorPlan
from engines.config.run_config import RunConfig
from engines.data.loader import Loader
from engines.errors import UsageError
from engines.models import bottleneck, transformers_adapter
from engines.models.families import CannotPartition, ModelStructure, listed_family, stock_model
from engines.models.formats import is_peft
from engines.settings import Settings, origin_of

logger = logging.getLogger(__name__)

_OF_DELTA = ("compression_warmup_epochs", "compression_memory_bits", "compression_memory_dir")
_OF_EVERY_LAYER = ("output_hidden_states", "output_attentions", "output_router_logits")


def check_link_settings(settings: Settings, *, has_link: bool) -> None:
    """A flag that would do nothing must not pass for one that works."""
    if settings.pipeline_layers and settings.pipeline_parallel_size == 1:
        raise UsageError(f"--pipeline_layers needs --pipeline_parallel_size {len(settings.pipeline_layers)}.")
    if settings.activation_compression != "none" and not has_link:
        raise UsageError(
            "--activation_compression shrinks what crosses between stages, and this run has one. "
            "Set --pipeline_parallel_size, or leave it out."
        )
    idle = {"none": ("forward_bits", "backward_bits", *_OF_DELTA), "direct": _OF_DELTA, "delta": ()}
    if given := [origin for name in idle[settings.activation_compression] if (origin := origin_of(settings, name))]:
        logger.warning("%s has no effect with --activation_compression %s.", given[0], settings.activation_compression)


def buffered_lengths_of(loader: Loader) -> dict[int, int] | None:
    """The tokens of the examples whose activations this rank remembers, if it does."""
    if loader.pins_examples and loader.data.collate_fn is not None:
        raise UsageError(
            "--activation_compression delta needs each example's tokens, which a collate_fn or data_collator decides. "
            "Pass the dataset itself, or use direct."
        )
    return loader.own_lengths() if loader.pins_examples else None


def for_tensor_parallelism(model: nn.Module, run_config: RunConfig) -> TensorPlan:
    flag = f"--tensor_parallel_size {run_config.mesh.tp_size}"
    if is_peft(model):
        raise UsageError(f"{flag} cannot shard a model with adapters. Use --pipeline_parallel_size, or ZeRO-3.")
    if run_config.zero_stage == 3:
        raise UsageError(f"{flag} does not combine with ZeRO-3. Use --deepspeed zero2 or zero1, or ZeRO-3 alone.")
    with _refusing(flag, model, "Try --pipeline_parallel_size; or --deepspeed zero3, which shards any model."):
        inner = _text_model(model)
        plan = TensorPlan(inner)
        plan.check_size(run_config.mesh.tp_size)
        if listed_family(inner) is None:
            partition_trials.try_tensor_parallelism(inner, run_config.mesh.tp_size)
    return plan


def for_pipeline(model: nn.Module, run_config: RunConfig) -> ModelStructure:
    flag = f"--pipeline_parallel_size {run_config.mesh.pp_size}"
    if run_config.deepspeed is not None and (run_config.zero_stage > 1 or run_config.deepspeed.offloads):
        what = f"ZeRO-{run_config.zero_stage}" if run_config.zero_stage > 1 else "offload"
        raise UsageError(
            f"{flag} does not combine with {what}, which {run_config.deepspeed.origin} asks for: a stage keeps its "
            "whole gradient until a step's last micro-batch. Use --deepspeed zero1, or no DeepSpeed config."
        )
    with _refusing(flag, model, "Use --deepspeed zero3, which shards any model."):
        inner = _text_model(model)
        for config in (inner.config, inner.config.get_text_config()):
            _check_config_for_stages(config, flag)
        return ModelStructure(inner, listed_family(inner) or partition_trials.proven_stages(inner))


def _check_config_for_stages(config: Any, flag: str) -> None:
    """A trial runs in evaluation mode and compares only the logits, so it would not show these."""
    for name, value in config.to_dict().items():
        if value and name in _OF_EVERY_LAYER:
            raise UsageError(
                f"the model's config sets {name}, but under {flag} the loss sees only the last stage's layers. "
                "Set it to False, or use ZeRO."
            )
        if value and name.endswith("layerdrop"):
            raise UsageError(
                f"the model's config sets {name}, but under {flag} a stage cannot skip the layer at which it starts "
                "or ends. Set it to 0, or use ZeRO."
            )


def _text_model(model: nn.Module) -> Any:
    if (inner := stock_model(model)) is None:
        raise CannotPartition("it is not one of transformers' own classes")
    if inner.main_input_name != "input_ids":
        raise CannotPartition("it does not take text")
    if inner.config.is_encoder_decoder:
        raise CannotPartition("it has both an encoder and a decoder")
    if bottleneck.Bottleneck.of(inner.config):
        raise CannotPartition("it has a low-rank cut")
    return inner


@contextmanager
def _refusing(flag: str, model: nn.Module, way_out: str) -> Iterator[None]:
    try:
        yield
    except CannotPartition as error:
        name = type(transformers_adapter.inner_model(model) or model).__name__
        raise UsageError(f"{flag} cannot partition this {name}: {error}. {way_out}") from error
