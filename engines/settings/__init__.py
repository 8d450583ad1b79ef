"""The settings of a run, as keywords for Python callers and as flags for the jobs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from engines.errors import UsageError
from engines.options import check_options, option, options_of
from engines.settings import scheduler_kwargs
from engines.settings.batch import DEFAULT_GLOBAL_BATCH_SIZE as DEFAULT_GLOBAL_BATCH_SIZE
from engines.settings.batch import MAX_DATALOADER_WORKERS as MAX_DATALOADER_WORKERS
from engines.settings.batch import BatchSettings
from engines.settings.optimization import OptimizationSettings
from engines.settings.outputs import MIN_SHARD_MEGABYTES as MIN_SHARD_MEGABYTES
from engines.settings.outputs import OutputSettings
from engines.settings.parallelism import DEFAULT_DDP_TIMEOUT as DEFAULT_DDP_TIMEOUT
from engines.settings.parallelism import MAX_TIMEOUT as MAX_TIMEOUT
from engines.settings.parallelism import ParallelismSettings

OUTPUT_DIR_SETTINGS = ("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "resume_with_changes")
"""The settings that are tied to one output folder. The command that repeats a run leaves them out."""
TRAINER_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"), "adamw"),
    "adamw_bnb_8bit": "adamw_8bit",
}
"""The Hugging Face Trainer's names for our optimizers."""

_INTERVALS = ("logging_steps", "eval_steps", "save_steps")


class JobRecord(NamedTuple):
    """The flags of a job that are not settings: those of its model, its data and its adapters."""

    flags: dict[str, Any]
    """As JSON values, with no credentials."""
    changed: list[str]
    """The names of those that are not at their defaults."""
    given: frozenset[str]
    """The names of all flags that the user gave or a sample run chose, settings too."""


# A dataclass lists the fields of its last base first.
@dataclass(frozen=True, kw_only=True)
class Settings(ParallelismSettings, OutputSettings, OptimizationSettings, BatchSettings):
    """The settings of a run. Each keyword is also a flag of the jobs; docs/flags.md describes them."""

    profile: bool = option(
        False,
        "Profile a few steps on all ranks: write a timeline to trace.json, and print where the time went.",
        group="profiling",
    )
    profile_mode: Literal["light", "full"] = option(
        "light",
        "What to record: forward and backward passes and transfers (light), or every operator too (full).",
        group="profiling",
    )
    profile_steps: int = option(3, "Number of steps to profile, after one warmup step.", group="profiling", at_least=1)

    origins: Mapping[str, str] | None = field(default=None, repr=False, compare=False)
    """Internal: where each explicitly given setting came from, so that an error about a conflict names both sources."""
    command: str | None = field(default=None, repr=False, compare=False)
    """Internal: the command line that repeats the job's run in another folder."""
    job: JobRecord | None = field(default=None, repr=False, compare=False)
    """Internal: the job's other flags, for the run's record. None if a Python caller starts the run."""

    def __new__(cls, **keywords: Any) -> Self:
        # Only here can a keyword that is given its default value be told apart from one that was omitted.
        self = super().__new__(cls)
        object.__setattr__(self, "_keywords", tuple(keywords))
        return self

    def __post_init__(self) -> None:
        if isinstance(self.optim, str):
            object.__setattr__(self, "optim", TRAINER_OPTIMIZERS.get(self.optim, self.optim))
        check_options(self)
        for name in _INTERVALS:
            object.__setattr__(self, name, _checked_interval(name, getattr(self, name)))
        kwargs = scheduler_kwargs.checked(self.lr_scheduler_type, self.lr_scheduler_kwargs, self.min_lr)
        object.__setattr__(self, "lr_scheduler_kwargs", kwargs)
        keywords = self.__dict__.pop("_keywords")
        named = keywords if self.origins is None else ()
        given = [f.name for f in options_of(self) if f.name in named or getattr(self, f.name) != f.default]
        origins = {name: f"Settings({name}=...)" for name in given} | dict(self.origins or {})
        object.__setattr__(self, "origins", origins)
        if self.max_steps == 0:
            raise UsageError("--max_steps must be at least 1, or -1 to use --num_train_epochs.")
        if self.bf16 and self.fp16:
            raise UsageError("--bf16 and --fp16 are both set. Choose one.")
        if self.offload_activations and not self.gradient_checkpointing:
            if "gradient_checkpointing" in origins:
                raise UsageError(
                    f"{origins['offload_activations']} offloads what gradient checkpointing keeps, and "
                    f"{origins['gradient_checkpointing']} turns that off. Leave one of them out."
                )
            object.__setattr__(self, "gradient_checkpointing", True)
        if self.compression_memory_bits not in (*range(2, 9), 16):
            raise UsageError(
                f"--compression_memory_bits must be 16 or from 2 to 8, not {self.compression_memory_bits}."
            )
        if self.resume_from_checkpoint == "auto" and self.output_dir is None:
            raise UsageError("--resume_from_checkpoint auto needs --output_dir, to know where to look.")


PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "sequence_parallel_size")
"""The settings that make several ranks work on each micro-batch."""


def origin_of(settings: Settings, name: str) -> str | None:
    """Return where the user gave a setting, or None if it was left at its default."""
    return (settings.origins or {}).get(name) if getattr(settings, name) is not None else None


def in_steps(settings: Settings, total_steps: int) -> Settings:
    """Return the settings with a number of steps for each interval that is a fraction of the run."""
    intervals = {name: getattr(settings, name) for name in _INTERVALS}
    steps = {name: math.ceil(total_steps * value) for name, value in intervals.items() if isinstance(value, float)}
    return replace(settings, **steps)  # type: ignore[arg-type]


def as_record(settings: Settings) -> dict[str, Any]:
    """Return the settings as JSON values."""
    return {f.name: getattr(settings, f.name) for f in options_of(settings)}


def job_flags(settings: Settings) -> dict[str, Any]:
    """Return what run.json records of a job's flags that are not settings."""
    return {} if settings.job is None else {"flags": settings.job.flags, "changed_flags": settings.job.changed}


def _checked_interval(name: str, value: float | None) -> float | None:
    """Return an int, unless the value is a fraction of the run."""
    if value is None or 0 < value < 1:
        return value
    if value != int(value):
        raise UsageError(f"--{name} must be a whole number of steps, or a fraction of the run below 1, not {value}.")
    return int(value)
