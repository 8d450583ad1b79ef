"""The checks that a model can be cut as the settings ask, made before any weight is loaded."""

import logging
import math

from engines.batching.feed import Feed
from engines.config.recipe import Recipe
from engines.errors import UsageError
from engines.models import cut
from engines.models.families import Anatomy
from engines.models.formats import is_peft
from engines.models.source import Blueprint
from engines.settings import Settings, origin_of

logger = logging.getLogger(__name__)

_OF_DELTA = ("compression_warmup_epochs", "compression_memory_bits", "compression_memory_dir")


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


def remembered_lengths(feed: Feed) -> dict[int, int] | None:
    """The tokens of the examples whose activations this rank remembers, if it does."""
    if feed.pins_examples and feed.data.collator is not None:
        raise UsageError(
            "--activation_compression delta needs each example's tokens, which a collate_fn or data_collator decides. "
            "Pass the dataset itself, or use direct."
        )
    return feed.own_lengths() if feed.pins_examples else None


def for_tensor_parallelism(blueprint: Blueprint, recipe: Recipe) -> Anatomy:
    shards = recipe.grid.shards
    flag = f"--tensor_parallel_size {shards}"
    if is_peft(blueprint.model):
        raise UsageError(f"{flag} cannot shard a model with adapters. Use --pipeline_parallel_size, or ZeRO-3.")
    if recipe.zero_stage == 3:
        raise UsageError(f"{flag} does not combine with ZeRO-3. Use --deepspeed zero2 or zero1, or ZeRO-3 alone.")
    anatomy = _uncut(Anatomy.of(blueprint.model, flag, lambda family: family.sharding), flag)
    config = anatomy.model.config
    counts = {
        "attention heads": config.num_attention_heads,
        "key/value heads": getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        "feed-forward columns": config.intermediate_size,
    }
    for what, count in counts.items():
        if count % shards:
            sizes = [size for size in range(2, count + 1) if math.gcd(*counts.values()) % size == 0]
            way_out = f"a size of {' or '.join(map(str, sizes))}, or " if sizes else ""
            raise UsageError(
                f"{flag} does not divide the model's {count} {what}. Use {way_out}--pipeline_parallel_size or ZeRO-3."
            )
    return anatomy


def for_pipeline(blueprint: Blueprint, recipe: Recipe) -> Anatomy:
    flag = f"--pipeline_parallel_size {recipe.grid.stages}"
    if recipe.deepspeed is not None and (recipe.zero_stage > 1 or recipe.deepspeed.offloads):
        what = f"ZeRO-{recipe.zero_stage}" if recipe.zero_stage > 1 else "offload"
        raise UsageError(
            f"{flag} does not combine with {what}, which {recipe.deepspeed.origin} asks for: a stage keeps its whole "
            "gradient until a step's last micro-batch. Use --deepspeed zero1, or no DeepSpeed config."
        )
    anatomy = _uncut(Anatomy.of(blueprint.model, flag), flag)
    for name in ("output_hidden_states", "output_attentions"):
        if getattr(anatomy.model.config, name, False):
            raise UsageError(
                f"the model's config sets {name}, but under {flag} the loss sees only the last stage's layers. "
                "Set it to False, or use ZeRO."
            )
    return anatomy


def _uncut(anatomy: Anatomy, flag: str) -> Anatomy:
    if cut.Cut.of(anatomy.model.config):
        raise UsageError(f"{flag} cannot be used on a model with a low-rank cut. Use ZeRO.")
    return anatomy
