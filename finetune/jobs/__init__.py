"""The table of jobs. Commands look a job up here and call its modules. Only `convert` knows any job by name.

A job called NAME provides:

- A row in `JOBS`.
- `finetune/NAME.py`, the script. Its `main(argv)` is what `finetune NAME` runs.
- `jobs/NAME/flags.py`, with the subclass of `JobFlags` that the row names. It must not import torch.
- `jobs/NAME/setup.py`, with the steps that the script calls. For `plan` and `predict` to pick the job from a model
  alone, it has `handles(name, config) -> bool`, where `config` is None if transformers cannot read the model's config.

It supports a further command by having a module of that name. The types are in `interfaces.py`.

- `jobs/NAME/inspect.py`: `main(argv)` for `finetune inspect` and `prepare(argv)` for `finetune prepare`. Like
  flags.py, it imports torch only inside functions, so that `--help` stays fast.
- `jobs/NAME/plan.py`: `describe(job)` returns the model on the meta device and its `PlanWorkload`.
- `jobs/NAME/predict.py`: `load(request, config)` returns a `PredictionTask`.

`finetune export` needs only the row's `head`.
"""

import importlib
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from engines.errors import UsageError
from finetune.modeling.architectures import WrongModel, names_head
from finetune.modeling.options import CONFIG_RECORD, REWARD_OBJECTIVE, ModelOptions


@dataclass(frozen=True)
class Head:
    """How a job's models are recognised, and how `finetune export` loads them and describes them in the model card."""

    pipeline_tag: str
    """The task's name on the Hugging Face hub."""
    class_suffix: str | None = None
    """transformers loads the model with `AutoModelFor<class_suffix>`. None for a timm model."""
    peft_task: str | None = None
    """The `task_type` in an adapter's config. None if peft has none for this head."""
    generates: bool = False
    """Whether the model generates text. Otherwise it has labels, which the card lists."""
    objective: str | None = None
    """The objective that its models' configs record, if only that tells them from another job's."""
    description: str | None = None
    """What the card says of the model's outputs, in place of its labels."""
    is_encoder_decoder: bool = False
    """Tells the two kinds of model that generate apart."""
    is_pretrained: bool = False
    """Whether base models come with this head, so that having it does not say what a model is to be trained for."""

    def is_in(self, config: Mapping[str, Any]) -> bool:
        """Whether a config, as JSON, names this head. The class names of models that generate follow no rule."""
        if self.class_suffix is None or self.generates:
            return False
        objective = config.get(CONFIG_RECORD, {}).get("objective")
        return self.objective in (None, objective) and names_head(config.get("architectures"), self.class_suffix)


@dataclass(frozen=True)
class JobSpec:
    name: str
    summary: str
    """Its line in `finetune --help`."""
    flags_class: str
    """The name of the dataclass in its flags.py."""
    head: Head | None = None
    """None if its models are those of another job."""

    @property
    def script(self) -> str:
        return f"finetune.{self.name}"

    @property
    def flags(self) -> Any:
        return getattr(self.module("flags"), self.flags_class)

    def module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{__name__}.{self.name}.{name}")

    def supports(self, command: str) -> bool:
        return importlib.util.find_spec(f"{__name__}.{self.name}.{command}") is not None


# Where several jobs can handle a model, and it has none of their heads, the first one is picked.
JOBS = (
    JobSpec(
        "clm",
        "Fine-tune a causal language model.",
        "ClmJob",
        Head("text-generation", "CausalLM", "CAUSAL_LM", generates=True),
    ),
    JobSpec("dpo", "Tune a causal language model on preferences: DPO, SimPO, ORPO or KTO.", "DpoJob"),
    JobSpec(
        "reward",
        "Train a reward model on preference pairs.",
        "RewardJob",
        Head(
            "text-classification",
            "SequenceClassification",
            "SEQ_CLS",
            objective=REWARD_OBJECTIVE,
            description="It is a reward model, trained on preference pairs. Its one output is a score for a prompt "
            "with its answer: of two answers to the same prompt, the better one should score higher.",
        ),
    ),
    JobSpec(
        "seq2seq",
        "Fine-tune an encoder-decoder, such as T5 or BART, to summarise or translate.",
        "Seq2SeqJob",
        Head("text-generation", "Seq2SeqLM", "SEQ_2_SEQ_LM", generates=True, is_encoder_decoder=True),
    ),
    JobSpec(
        "classify",
        "Fine-tune a text classifier or regressor.",
        "ClassifyJob",
        Head("text-classification", "SequenceClassification", "SEQ_CLS"),
    ),
    JobSpec(
        "tag",
        "Fine-tune a model that tags words, as for named entities.",
        "TagJob",
        Head("token-classification", "TokenClassification", "TOKEN_CLS"),
    ),
    JobSpec(
        "qa",
        "Fine-tune a model that finds a question's answer in a text.",
        "QaJob",
        Head(
            "question-answering",
            "QuestionAnswering",
            "QUESTION_ANS",
            description="It answers a question with a span of a text. Given the two as a pair, it scores each token "
            "as the answer's start and as its end.",
        ),
    ),
    JobSpec(
        "mlm",
        "Train an encoder further as a masked language model.",
        "MlmJob",
        Head(
            "fill-mask",
            "MaskedLM",
            is_pretrained=True,
            description="It is a masked language model: it fills in masks, and is a base for other tasks.",
        ),
    ),
    JobSpec("vision", "Fine-tune a timm image model.", "VisionJob", Head("image-classification")),
    JobSpec("split", "Fine-tune a text classifier that is split between an edge and a cloud.", "SplitJob"),
)


def jobs_supporting(command: str) -> dict[str, JobSpec]:
    return {job.name: job for job in JOBS if job.supports(command)}


def job_for_model(model: ModelOptions, candidates: Sequence[JobSpec], *, trains: bool = True) -> tuple[JobSpec, Any]:
    """Return the candidate that the model is for, and the model's config, or None if it has another format."""
    # Importing transformers takes seconds, which `--help` should not wait for.
    from finetune.modeling.loading import load_config

    # A job with no models of its own is picked only if the flags rule out the others.
    ranked = sorted(candidates, key=lambda job: job.head is None)

    def first_to_handle(config: Any) -> JobSpec | None:
        return next((job for job in ranked if job.module("setup").handles(model.model_name_or_path, config)), None)

    try:
        config = load_config(model)
    except UsageError:
        if (job := first_to_handle(None)) is None:
            raise
        return job, None
    own = _job_of_head(config, candidates)
    if own is not None and not (trains and own.head and own.head.is_pretrained):
        return own, config
    # If none handles the model, the job's own checks will say what is wrong with it.
    return first_to_handle(config) or candidates[-1], config


@contextmanager
def naming_the_right_job() -> Iterator[None]:
    """Add to the error for an unsuitable model which job that model is for."""
    try:
        yield
    except WrongModel as error:
        if error.config is None or (job := _job_of_head(error.config, JOBS) or _job_of_kind(error.config)) is None:
            raise
        raise UsageError(f"{error} As it is, it is a model for `finetune {job.name}`.") from error


def _job_of_head(config: Any, jobs: Sequence[JobSpec]) -> JobSpec | None:
    return next((job for job in jobs if job.head is not None and job.head.is_in(vars(config))), None)


def _job_of_kind(config: Any) -> JobSpec | None:
    """Return the job of a model that generates, or of an image model, whose class names say nothing."""
    unnamed = (job for job in JOBS if job.head is not None and (job.head.generates or job.head.class_suffix is None))
    return next((job for job in unnamed if job.module("setup").handles(config.name_or_path, config)), None)
