"""The flags of the job that splits a classifier between an edge and a cloud."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from engines.errors import UsageError
from engines.options import check_options, option
from engines.settings import MAX_TIMEOUT, PARALLEL_SIZES
from engines.split.address import DEFAULT_PORT, Address
from finetune.flags import command_line, parsing
from finetune.flags.parsing import ParsedFlags
from finetune.jobs.classify.flags import SAMPLE_MODEL, ClassifyJob

logger = logging.getLogger(__name__)

_GROUP = "split"
_CLOUD_FLAGS = {
    *("role", "cloud_address", "link_timeout", "ddp_timeout", "time_limit_minutes", "bf16", "compression_memory_dir"),
    *("model_name_or_path", "model_revision", "cache_dir", "attn_implementation", "trust_remote_code"),
    *("output_dir", "max_shard_megabytes", "torch_compile"),
}


@dataclass(frozen=True, kw_only=True)
class SplitOptions:
    role: Literal["edge", "cloud"] | None = option(
        None, "Which side to run. The cloud needs only a model. Default: both, on this machine.", group=_GROUP
    )
    cloud_address: str = option(
        f"127.0.0.1:{DEFAULT_PORT}",
        "HOST:PORT where the cloud listens and the edge connects. The link is neither authenticated nor encrypted.",
        group=_GROUP,
    )
    link_timeout: float = option(
        30.0,
        "Give up after this many seconds without hearing from the other side.",
        group=_GROUP,
        at_least=1,
        at_most=MAX_TIMEOUT,
    )
    split_layer: int | None = option(None, "How many layers run on the edge. Default: half.", group=_GROUP, at_least=1)
    split_rank: int = option(
        8,
        "The bottleneck's rank: the values sent per token, each way. 0 sends the full activation.",
        group=_GROUP,
        at_least=0,
    )
    split_method: Literal["pca", "svd"] = option(
        "pca",
        "Where the bottleneck is: on the layer's output (pca), or in its first feed-forward matrix (svd).",
        group=_GROUP,
    )
    freeze_edge: bool = option(
        False,
        "Train only the bottleneck and the cloud's layers, so that the edge's layers need no backward pass.",
        group=_GROUP,
    )

    def __post_init__(self) -> None:
        check_options(self)
        Address.parse(self.cloud_address)


@dataclass(frozen=True, kw_only=True)
class SplitJob(ClassifyJob):
    """Fine-tune an encoder between an edge, which has the data, and a cloud. With no flags, do the sample run."""

    examples = """
        finetune split --role cloud --cloud_address 10.0.0.2:5000 \\
            --model_name_or_path google-bert/bert-base-uncased
        finetune split --role edge --cloud_address 10.0.0.2:5000 \\
            --model_name_or_path google-bert/bert-base-uncased --train_file tickets.csv
    """
    common_flags = (
        *("role", "cloud_address", "split_layer", "split_rank", "model_name_or_path", "train_file", "validation_file"),
        *("output_dir", "num_train_epochs", "learning_rate", "global_batch_size", "resume_from_checkpoint"),
    )

    split: SplitOptions

    @classmethod
    def from_flags(cls, flags: ParsedFlags) -> Self:
        values, origins = flags.values, flags.origins
        if values.get("overwrite_output_dir"):
            raise UsageError(f"{origins['overwrite_output_dir']} cannot clear both sides. Choose another --output_dir.")
        if values.get("role") == "cloud":
            return cls._for_cloud(flags)
        if "role" not in values and "cloud_address" in values:
            raise UsageError(f"{origins['cloud_address']} needs --role edge or --role cloud.")
        for name in PARALLEL_SIZES:
            if values.get(name, 1) != 1:
                raise UsageError(f"{origins[name]} is set, but each side of a split run is one device. Leave it out.")
        if values.get("save_in_background"):
            raise UsageError(
                f"{origins['save_in_background']} is set, but the sides of a split run save their halves one after "
                "the other, and the edge must know that the cloud's is on the disk. Leave it out."
            )
        job = super().from_flags(flags)
        if not job.classifier.do_train or not job.data.names_training_data:
            raise UsageError("a split run needs data to train on. To only evaluate a model, use `finetune classify`.")
        return job

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        # The edge holds one shard of the final model in memory at a time.
        return super().defaults(values) | {"max_shard_megabytes": 100.0}

    @classmethod
    def _for_cloud(cls, flags: ParsedFlags) -> Self:
        accepted = set(_CLOUD_FLAGS)
        if flags.values.get("resume_from_checkpoint") == "auto":
            # The edge decides where to resume, and `auto` does not contradict it.
            accepted.add("resume_from_checkpoint")
        if ignored := [origin for name, origin in flags.origins.items() if name not in accepted]:
            logger.warning(
                "The cloud takes its settings from the edge, so these have no effect: %s.", ", ".join(ignored)
            )
        own = {name: value for name, value in flags.values.items() if name in _CLOUD_FLAGS}
        command = command_line.repeat_command(own, flags.argv, flags.prog)
        return parsing.build(cls, {"model_name_or_path": SAMPLE_MODEL} | own, flags.origins, command)
