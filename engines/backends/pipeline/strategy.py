"""The pipeline-parallel strategy, and what it shares with other strategies that partition a model by layers."""

import logging
import math
from dataclasses import replace
from typing import Any

from torch import nn

from engines.backends import checks
from engines.backends.base import Backend, MakeOptimizer
from engines.backends.data_parallel import nested_layout
from engines.backends.pipeline.trial import try_pipeline
from engines.backends.strategy import MakeBackend, Strategy
from engines.config.run_config import RunConfig
from engines.data.loader import Loader
from engines.data.microbatches import MicroBatchLimits
from engines.errors import UsageError
from engines.models import quantised
from engines.models.families import ModelStructure, listed_family
from engines.models.source import ModelHandle
from engines.objectives.base import Objective
from engines.settings import Settings

logger = logging.getLogger(__name__)

_PER_LAYER_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


class StageStrategy(Strategy):
    """Base of the strategies whose stages send each other activations, which may be compressed."""

    def pins_examples(self, settings: Settings) -> bool:
        # An example's activations are buffered by the ranks that it passed through.
        return settings.activation_compression == "delta"

    def announce(self, settings: Settings, start_epoch: float, end_epoch: float, *, is_resumed: bool) -> None:
        if settings.activation_compression != "delta":
            return
        if is_resumed:
            logger.info("Activation buffers are not saved, so after a resume each example is sent uncompressed once.")
        # The buffers start empty, and hold every example only after a full epoch.
        warm_epoch = max(settings.compression_warmup_epochs, math.ceil(start_epoch) + 1)
        if end_epoch - warm_epoch < (end_epoch - start_epoch) / 4:
            logger.warning(
                "This run is too short to gain much from --activation_compression delta: it ends at epoch %.3g, and "
                "activations are sent uncompressed until the end of epoch %d. `direct` compresses them from the first "
                "step.",
                end_epoch,
                warm_epoch,
            )


class PipelineStrategy(StageStrategy):
    """Puts consecutive layers on each of `pp_size` ranks, and sends micro-batches through them."""

    def micro_batch_limits(self, limits: MicroBatchLimits, run_config: RunConfig) -> MicroBatchLimits:
        # Each stage idles for `pp_size - 1` micro-batches a step. With this many, that is at most a third of the time.
        return replace(limits, min_micro_batches=2 * run_config.mesh.pp_size)

    def backend_factory(self, handle: ModelHandle, run_config: RunConfig, loader: Loader | None) -> MakeBackend:
        checks.check_quantised_weights(handle.model, run_config)
        checks.check_link_settings(run_config.settings, has_link=True)
        with run_config.world.together():
            structure = checked_structure(handle.model, run_config)
            layers = layers_by_stage(structure, run_config.settings)
            buffered_lengths = buffered_lengths_of(loader) if loader else None
        # It imports DeepSpeed, which takes seconds, and only its users should wait for that.
        from engines.backends.pipeline.backend import PipelineBackend

        def make(objective: Objective, optimizer: MakeOptimizer | None) -> Backend:
            return PipelineBackend(handle, structure, objective, run_config, optimizer, layers, buffered_lengths)

        return make

    def layout(self, run_config: RunConfig) -> str:
        return nested_layout(f"{run_config.mesh.pp_size} pipeline stages", run_config)


def buffered_lengths_of(loader: Loader) -> dict[int, int] | None:
    """The token counts of the examples whose activations this rank buffers; None without delta compression."""
    if loader.pins_examples and loader.data.collate_fn is not None:
        raise UsageError(
            "--activation_compression delta needs each example's tokens, which a collate_fn or data_collator decides. "
            "Pass the dataset itself, or use direct."
        )
    return loader.own_lengths() if loader.pins_examples else None


def checked_structure(model: nn.Module, run_config: RunConfig) -> ModelStructure:
    """The model's layers and embeddings. Raises `UsageError` if it cannot be partitioned into stages."""
    flag = f"--pipeline_parallel_size {run_config.mesh.pp_size}"
    if run_config.deepspeed is not None and (run_config.zero_stage > 1 or run_config.deepspeed.offloads):
        what = f"ZeRO-{run_config.zero_stage}" if run_config.zero_stage > 1 else "offload"
        raise UsageError(
            f"{flag} does not combine with {what}, which {run_config.deepspeed.origin} asks for: a stage keeps its "
            "complete gradient until a step's last micro-batch. Use --deepspeed zero1, or no DeepSpeed config."
        )
    with checks.partition_errors_explained(flag, model, "Use --deepspeed zero3, which shards any model."):
        inner = checks.partitionable_model(model)
        for config in (inner.config, inner.config.get_text_config()):
            _check_config_for_stages(config, flag)
        return ModelStructure(inner, listed_family(inner) or try_pipeline(inner))


def _check_config_for_stages(config: Any, flag: str) -> None:
    """A trial runs in evaluation mode and compares only the logits, so it would not show these."""
    for name, value in config.to_dict().items():
        if value and name in _PER_LAYER_OUTPUTS:
            raise UsageError(
                f"the model's config sets {name}, but under {flag} the loss sees only the last stage's layers. "
                "Set it to False, or use ZeRO."
            )
        if value and name.endswith("layerdrop"):
            raise UsageError(
                f"the model's config sets {name}, but under {flag} a stage cannot skip the layer at which it starts "
                "or ends. Set it to 0, or use ZeRO."
            )


def layers_by_stage(structure: ModelStructure, settings: Settings) -> list[int]:
    """The number of layers of each stage: --pipeline_layers, or else a partition that balances the compute."""
    stages, layers, asked = settings.pipeline_parallel_size, structure.layers, list(settings.pipeline_layers)
    if stages > len(layers):
        raise UsageError(
            f"--pipeline_parallel_size {stages} is more stages than the model's {len(layers)} layers. "
            f"Use at most {len(layers)}."
        )
    if asked and (len(asked) != stages or sum(asked) != len(layers)):
        raise UsageError(
            f"--pipeline_layers must be {stages} numbers, one for each stage, that add up to the model's {len(layers)} "
            f"layers, such as {' '.join(map(str, balanced(len(layers), stages, 0)))}."
        )
    # A matrix costs its size for each token. An embedding lookup is free, and a classifier's head sees one token.
    head = structure.model.get_output_embeddings()
    head_size = 0 if head is None else structure.model.config.get_text_config().vocab_size * structure.hidden_size
    layer_size = sum(map(quantised.parameter_count, layers)) / len(layers)
    return asked or balanced(len(layers), stages, head_size / layer_size)


def balanced(layers: int, stages: int, head: float) -> list[int]:
    """The partition whose slowest stage is fastest. The last stage also has a head that costs `head` layers.

    Earlier stages keep more micro-batches' activations, so a layer that is left over goes to a later one.
    """

    def slowest(last: int) -> float:
        return max(last + head, math.ceil((layers - last) / (stages - 1)))

    last = min(range(layers - stages + 1, 0, -1), key=slowest)
    each, left_over = divmod(layers - last, stages - 1)
    return [each] * (stages - 1 - left_over) + [each + 1] * left_over + [last]
