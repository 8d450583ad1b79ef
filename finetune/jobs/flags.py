"""What the flags of every job have in common, and the choice between a user's run and the sample run."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from engines.errors import UsageError
from engines.settings import Settings
from finetune.flags import parsing
from finetune.flags.argument_parser import all_options
from finetune.flags.hf_trainer import TRAINER, ForeignFlags
from finetune.flags.parsing import ParsedFlags
from finetune.flags.record import job_record
from finetune.inputs.sources import training_sources
from finetune.jobs import JOBS
from finetune.jobs.hub_options import UploadOptions
from finetune.modeling.options import AdapterOptions

COMMON_TRAINING_FLAGS = (
    "output_dir",
    "num_train_epochs",
    "learning_rate",
    "global_batch_size",
    "deepspeed",
    "resume_from_checkpoint",
)


@dataclass(frozen=True, kw_only=True)
class JobFlags:
    """A subclass gives `model` and `data` their types, sets the class variables, and defines `sample_defaults`.

    Its docstring is the description in `--help`.
    """

    examples: ClassVar[str]
    """The commands that `--help` opens with."""
    common_flags: ClassVar[tuple[str, ...]]
    """The dozen flags that `--help` lists first."""
    data_flags: ClassVar[tuple[str, ...]]
    """The flags that name training data, the usual one first."""
    sample_task: ClassVar[str]
    """Completes the sentence "This is the sample run: MODEL learns ..."."""
    needs_model: ClassVar[bool] = True
    """False for a command that can work on the data alone."""
    foreign_flags: ClassVar[ForeignFlags] = TRAINER
    """The flags of another library that the job translates, ignores or refuses by name."""

    model: Any
    data: Any
    adapters: AdapterOptions
    hub: UploadOptions = field(default_factory=UploadOptions)
    training: Settings
    is_sample: bool = False

    @staticmethod
    def jobs_with(flag: str) -> list[str]:
        """Return the names of the jobs that have the flag, for the error of a job that lacks it."""
        return [job.name for job in JOBS if any(each.name == flag for each in all_options(job.flags))]

    @classmethod
    def parse(cls, argv: Sequence[str], prog: str) -> Self:
        return cls.from_flags(parsing.read(cls, argv, prog=prog))

    @classmethod
    def from_flags(cls, flags: ParsedFlags) -> Self:
        """Build the job. With neither a model nor data named, it is the sample run."""
        values = flags.values
        has_model = "model_name_or_path" in values
        if cls.names_data(values):
            job = cls._built(flags, cls.defaults(values), chosen=values)
            if cls.needs_model and not has_model:
                raise UsageError("data is named, but no model. Pass --model_name_or_path.")
            # A mistake in a mixture should not wait for the libraries and the tokenizer.
            training_sources(job.data)
            return job
        if has_model:
            choices = " or ".join(f"--{name}" for name in cls.data_flags)
            raise UsageError(f"a model is named, but no data for it. Pass {choices}.")
        defaults = cls.defaults(values) | cls.sample_defaults(values)
        if values.keys() & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
            defaults.pop("global_batch_size", None)
        return replace(cls._built(flags, defaults, chosen={*defaults, *values}), is_sample=True)

    @classmethod
    def _built(cls, flags: ParsedFlags, defaults: Mapping[str, Any], *, chosen: Collection[str]) -> Self:
        """The engine is given only the settings, so they carry the record of all other flags."""
        job, record = flags.into(cls, defaults), job_record(cls, {**defaults, **flags.values}, chosen)
        return replace(job, training=replace(job.training, job=record))

    def recording(self, **resolved: Any) -> Self:
        """Return the job, with these values on its record for flags whose defaults depend on the model."""
        if (record := self.training.job) is None:
            return self
        return replace(self, training=replace(self.training, job=record._replace(flags=record.flags | resolved)))

    @classmethod
    def names_data(cls, values: Mapping[str, Any]) -> bool:
        return bool(values.keys() & {*cls.data_flags, "datasets", "validation_file", "test_file"})

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return this job's defaults for shared flags. `values` are the flags that the user gave."""
        return {}

    @classmethod
    def sample_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the model, data and hyperparameters of the sample run."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class TextJobFlags(JobFlags):
    """What the jobs on prompts and answers share: how their data is named."""

    data_flags = ("train_file", "dataset_name")

    @classmethod
    def names_data(cls, values: Mapping[str, Any]) -> bool:
        """Validation or test data alone is enough only with `--do_train false`."""
        if values.get("do_train", True):
            return bool(values.keys() & {*cls.data_flags, "datasets"})
        return super().names_data(values)

    @classmethod
    def from_flags(cls, flags: ParsedFlags) -> Self:
        values = flags.values
        is_sample = "model_name_or_path" not in values and not cls.names_data(values)
        if is_sample and (unexpected := sorted(values.keys() & {"validation_file", "test_file"})):
            raise UsageError(f"--{unexpected[0]} is named, but no model or training data. Pass both.")
        return super().from_flags(flags)
