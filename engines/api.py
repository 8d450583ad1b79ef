"""The training functions. docs/python.md has an example of each."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack, cast

from torch import nn

from engines.callbacks import Callback
from engines.data.dataset import CollateFn, as_data
from engines.data.iterable_dataset import as_training_data
from engines.distributed import world
from engines.errors import UsageError
from engines.models.pretrained import Pretrained
from engines.objectives.base import Objective
from engines.objectives.causal_lm.objective import CausalLM
from engines.objectives.classification.examples import is_language_modelling
from engines.objectives.classification.objective import Classification
from engines.objectives.classification.problem_types import ProblemType
from engines.objectives.custom_loss import LossFn
from engines.objectives.custom_metrics import ComputeMetrics, CustomMetrics, PreprocessLogits
from engines.objectives.preference.data import PreferenceData
from engines.objectives.preference.objective import Preference
from engines.objectives.preference.options import LossType, PreferenceOptions
from engines.optim.optimizers import OptimizerFactory
from engines.optim.schedules import SchedulerFactory
from engines.settings import PARALLEL_SIZES, Settings
from engines.trainer.fit import fit
from engines.trainer.inference import score
from engines.trainer.result import Result
from engines.trainer.task import ReferenceModel, Task, evaluation_sets

_DEFAULTS = Settings()


class RunExtras(TypedDict, total=False):
    """The keywords that every training function takes."""

    eval_data: Any
    """A dataset or a DataLoader, or a dict of them by name."""
    test_data: Any
    """The same, evaluated once with the final model."""
    callbacks: Sequence[Callback]
    optimizer: OptimizerFactory | None
    """`optimizer(parameters)`, in place of the settings' optimizer."""
    scheduler: SchedulerFactory | None
    """`scheduler(optimizer, total_steps)`, in place of the settings' schedule."""
    tokenizer: Any
    """Saved beside the model, in every checkpoint and at the end."""


class Extras(RunExtras, total=False):
    """The further keywords of all but `train_dpo`."""

    data_collator: CollateFn | None
    """Makes a batch of a list of examples, for all the datasets."""
    compute_metrics: ComputeMetrics | None
    """Takes a transformers `EvalPrediction` of a complete dataset, and returns a dict of metrics."""
    preprocess_logits_for_metrics: PreprocessLogits | None
    """Takes a micro-batch's logits and labels, and returns what `compute_metrics` needs of the logits."""


class ClassifierExtras(Extras, total=False):
    """The further keywords that `train` and `train_dist` take."""

    problem_type: ProblemType | None
    """What the labels mean. Default: what the model's config says, or else what the first label looks like."""
    class_weights: Sequence[float] | None
    """One for each class, as in `CrossEntropyLoss`; for multi-label data, as `pos_weight` in `BCEWithLogitsLoss`."""
    label_smoothing: float


def train(
    model: Any,
    train_data: Any,
    settings: Settings = _DEFAULTS,
    *,
    loss_fn: LossFn | None = None,
    **extras: Unpack[ClassifierExtras],
) -> Result:
    """Train a classifier or a regressor on one device. Examples are `(x, y)`, or dicts with `labels`."""
    _refuse_deepspeed(settings, "train", "train_dist")
    _refuse_model_parallelism(settings, "train", "train_dist")
    return fit(classification_task(model, train_data, loss_fn, **extras), settings, world.one_device())


def train_dist(
    model: Any,
    train_data: Any,
    settings: Settings = _DEFAULTS,
    *,
    loss_fn: LossFn | None = None,
    **extras: Unpack[ClassifierExtras],
) -> Result:
    """Train a classifier or a regressor on all launched ranks: with DDP, or ZeRO if `settings.deepspeed` is set."""
    return fit(
        classification_task(model, train_data, loss_fn, **extras),
        settings,
        world.launched(settings.ddp_timeout),
    )


def train_clm(
    model: Any,
    train_data: Any,
    settings: Settings = _DEFAULTS,
    *,
    loss_fn: LossFn | None = None,
    **extras: Unpack[Extras],
) -> Result:
    """Train a causal LM on one device. Examples are dicts of `input_ids`, and optionally `labels`, `attention_mask`."""
    _refuse_deepspeed(settings, "train_clm", "train_clm_ds")
    _refuse_model_parallelism(settings, "train_clm", "train_clm_dist")
    return fit(_causal_lm_task(model, train_data, loss_fn, extras), settings, world.one_device())


def train_clm_dist(
    model: Any,
    train_data: Any,
    settings: Settings = _DEFAULTS,
    *,
    loss_fn: LossFn | None = None,
    **extras: Unpack[Extras],
) -> Result:
    """Train a causal LM on all launched ranks with DDP, or with the ZeRO stage that `accelerate launch` asks for."""
    _refuse_deepspeed(settings, "train_clm_dist", "train_clm_ds")
    return fit(_causal_lm_task(model, train_data, loss_fn, extras), settings, world.launched(settings.ddp_timeout))


def train_clm_ds(
    model: Any,
    train_data: Any,
    settings: Settings = _DEFAULTS,
    *,
    loss_fn: LossFn | None = None,
    **extras: Unpack[Extras],
) -> Result:
    """Train a causal LM on all launched ranks with DeepSpeed: by `settings.deepspeed`, or else the bundled zero2.

    In a pipeline, which takes no higher stage, the default is zero1.
    """
    task = _causal_lm_task(model, train_data, loss_fn, extras)
    bundled = "zero1" if settings.pipeline_parallel_size > 1 else "zero2"
    return fit(task, settings, world.launched(settings.ddp_timeout), default_json=bundled)


def train_dpo(
    model: Any,
    train_data: Any,
    settings: Settings = _DEFAULTS,
    *,
    ref_model: Any = None,
    loss_type: LossType | Sequence[LossType] = "sigmoid",
    loss_weights: Sequence[float] | None = None,
    beta: float | None = None,
    label_smoothing: float = 0.0,
    simpo_gamma: float | None = None,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
    disable_dropout: bool = True,
    **extras: Unpack[RunExtras],
) -> Result:
    """Train a causal LM on preferences, on all launched ranks: with DDP, or ZeRO if `settings.deepspeed` is set.

    Examples are dicts of `prompt_ids`, `chosen_ids` and `rejected_ids`; for kto, of `prompt_ids`, `completion_ids` and
    `label`. The reference is `ref_model`, or else the model as training finds it.
    """
    options = PreferenceOptions(
        loss_type=cast(Any, loss_type),
        loss_weights=cast(Any, loss_weights),
        beta=beta,
        label_smoothing=label_smoothing,
        simpo_gamma=simpo_gamma,
        desirable_weight=desirable_weight,
        undesirable_weight=undesirable_weight,
        disable_dropout=disable_dropout,
    )
    reference = None
    if ref_model is not None and ref_model is not model:
        reference = ReferenceModel(_name_of(ref_model), lambda: ref_model)
    task = preference_task(model, train_data, options, reference, **extras)
    return fit(task, settings, world.launched(settings.ddp_timeout))


def evaluate(
    model: Any,
    data: Any,
    settings: Settings = _DEFAULTS,
    *,
    loss_fn: LossFn | None = None,
    problem_type: ProblemType | None = None,
    data_collator: CollateFn | None = None,
    compute_metrics: ComputeMetrics | None = None,
    preprocess_logits_for_metrics: PreprocessLogits | None = None,
) -> dict[str, Any]:
    """Evaluate each example once, on all launched ranks. Returns `eval_loss`, `eval_samples` and the task's metrics.

    The model and the first example show whether the task is a causal LM's or a classifier's.
    """
    sets = evaluation_sets(data, "eval", data_collator)
    metrics = CustomMetrics.of(compute_metrics, preprocess_logits_for_metrics)
    if not sets:
        raise UsageError("evaluate was given no data.")

    def objective_for(module: nn.Module) -> Objective:
        first = next(iter(sets.values()))
        if problem_type is None and is_language_modelling(module, first):
            return CausalLM(loss_fn, metrics)
        return Classification(first, loss_fn, problem_type=problem_type, custom_metrics=metrics)

    return score(model, sets, settings, world.launched(settings.ddp_timeout), objective_for)


def classification_task(
    model: Any,
    train_data: Any,
    loss_fn: LossFn | None,
    *,
    problem_type: ProblemType | None = None,
    class_weights: Sequence[float] | None = None,
    label_smoothing: float = 0.0,
    **extras: Unpack[Extras],
) -> Task:
    """The task that `train` and `train_dist` give to `fit`."""
    metrics, others = _separate_metrics(extras)
    objective = Classification(
        as_training_data(train_data, "train_data", extras.get("data_collator")),
        loss_fn,
        problem_type=problem_type,
        class_weights=class_weights,
        label_smoothing=label_smoothing,
        custom_metrics=metrics,
    )
    return Task(model, objective, train_data, **others)


def preference_task(
    model: Any,
    train_data: Any,
    options: PreferenceOptions,
    reference: ReferenceModel | None,
    **extras: Unpack[RunExtras],
) -> Task:
    """The task that `train_dpo` gives to `fit`."""
    if reference is not None and not options.needs_reference:
        raise UsageError(f"a reference model is given, but {' + '.join(options.loss_type)} uses none. Leave it out.")

    def wrapped(given: Any, name: str) -> PreferenceData:
        data = as_data(given, name)
        return PreferenceData.of(data, name, is_unpaired=options.is_unpaired, needs_reference=options.needs_reference)

    others: dict[str, Any] = dict(extras)
    for name in ("eval_data", "test_data"):
        if isinstance(given := others.get(name), Mapping):
            others[name] = {key: wrapped(data, f"{name}[{key!r}]") for key, data in given.items()}
        elif given is not None:
            others[name] = wrapped(given, name)
    return Task(model, Preference(options), wrapped(train_data, "train_data"), reference_model=reference, **others)


def _causal_lm_task(model: Any, train_data: Any, loss_fn: LossFn | None, extras: Extras) -> Task:
    metrics, others = _separate_metrics(extras)
    return Task(model, CausalLM(loss_fn, metrics), train_data, **others)


def _name_of(model: Any) -> str:
    if isinstance(model, Pretrained):
        return repr(model)
    return getattr(model, "name_or_path", None) or type(model).__name__


def _separate_metrics(extras: Extras) -> tuple[CustomMetrics | None, dict[str, Any]]:
    others: dict[str, Any] = dict(extras)
    compute, preprocess = others.pop("compute_metrics", None), others.pop("preprocess_logits_for_metrics", None)
    return CustomMetrics.of(compute, preprocess), others


def _refuse_deepspeed(settings: Settings, function: str, other: str) -> None:
    if settings.deepspeed is not None:
        raise UsageError(f"{function} does not use DeepSpeed, but settings.deepspeed is set. Call {other}.")


def _refuse_model_parallelism(settings: Settings, function: str, other: str) -> None:
    for name in PARALLEL_SIZES:
        if getattr(settings, name) > 1:
            raise UsageError(f"{function} trains on one device, but settings.{name} is set. Call {other}.")
