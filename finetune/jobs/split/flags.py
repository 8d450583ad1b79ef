"""The flags of the job that splits a classifier between an edge and a cloud."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from engines.errors import UsageError
from engines.options import check_options, option
from engines.settings import MAX_TIMEOUT
from engines.split.address import DEFAULT_PORT, Address
from finetune.flags import command_line, parsing
from finetune.jobs.classify.flags import SAMPLE_MODEL, ClassifyJob, parse_classify_job

logger = logging.getLogger(__name__)

_GROUP = "split"
_CLOUDS_OWN = {
    *("role", "cloud_address", "link_timeout", "ddp_timeout", "time_limit_minutes", "bf16", "compression_memory_dir"),
    *("model_name_or_path", "model_revision", "cache_dir", "attn_implementation", "trust_remote_code"),
    *("output_dir", "max_shard_megabytes", "torch_compile"),
}


@dataclass(frozen=True, kw_only=True)
class SplitOptions:
    role: Literal["edge", "cloud"] | None = option(
        None, "Which side this is. The cloud needs only a model. Default: both, on this machine.", group=_GROUP
    )
    cloud_address: str = option(
        f"127.0.0.1:{DEFAULT_PORT}",
        "HOST:PORT where the cloud listens and the edge connects. The link is neither authenticated nor encrypted.",
        group=_GROUP,
    )
    link_timeout: float = option(
        30.0,
        "Give up after this many seconds with no sign of life from the other side.",
        group=_GROUP,
        at_least=1,
        at_most=MAX_TIMEOUT,
    )
    split_layer: int | None = option(None, "How many layers the edge has. Default: half.", group=_GROUP, at_least=1)
    split_rank: int = option(
        8, "The numbers that cross for a token, each way; 0 sends the whole activation.", group=_GROUP, at_least=0
    )
    split_method: Literal["pca", "svd"] = option(
        "pca", "Where the cut is: on the layer's output, or in its first feed-forward matrix.", group=_GROUP
    )
    freeze_edge: bool = option(
        False, "Train only the cut and the cloud's part, so that the edge just runs forward.", group=_GROUP
    )

    def __post_init__(self) -> None:
        check_options(self)
        Address.parse(self.cloud_address)


@dataclass(frozen=True, kw_only=True)
class SplitJob(ClassifyJob):
    """Fine-tune an encoder between an edge, which has the data, and a cloud. With no flags, do the sample run."""

    split: SplitOptions


def parse_split_job(argv: Sequence[str], prog: str) -> SplitJob:
    given, origins, _ = parsing.given(SplitJob, argv, prog=prog)
    if given.get("overwrite_output_dir"):
        raise UsageError(f"{origins['overwrite_output_dir']} cannot clear both sides. Choose another --output_dir.")
    if given.get("role") == "cloud":
        # The edge decides where to resume, and `auto` says no more than that.
        is_auto = given.get("resume_from_checkpoint") == "auto"
        harmless = _CLOUDS_OWN | ({"resume_from_checkpoint"} if is_auto else set())
        if ignored := [origin for name, origin in origins.items() if name not in harmless]:
            logger.warning(
                "The cloud takes its settings from the edge, so these have no effect: %s.", ", ".join(ignored)
            )
        own = {name: value for name, value in given.items() if name in _CLOUDS_OWN}
        command = command_line.repetition(own, argv, prog)
        return parsing.build(SplitJob, {"model_name_or_path": SAMPLE_MODEL} | own, origins, command)
    if "role" not in given and "cloud_address" in given:
        raise UsageError(f"{origins['cloud_address']} needs --role edge or --role cloud.")
    for name in ("tensor_parallel_size", "pipeline_parallel_size"):
        if given.get(name, 1) != 1:
            raise UsageError(f"{origins[name]} is set, but each side of a split run is one device. Leave it out.")
    # The edge holds one file of the final model at a time.
    job = parse_classify_job(SplitJob, argv, prog, defaults={"max_shard_megabytes": 100.0})
    if not job.goal.do_train or not job.data.names_training_data:
        raise UsageError("a split run needs data to train on. To score a model alone, use `finetune classify`.")
    return job
