"""The training functions. docs/python.md has an example of each."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

from engines import world
from engines.callbacks import Callback
from engines.errors import UsageError
from engines.objectives.base import LossFn
from engines.objectives.causal_lm.objective import CausalLM
from engines.optimization.optimizers import OptimizerFactory
from engines.optimization.schedules import SchedulerFactory
from engines.result import Result
from engines.scoring import score
from engines.session import fit
from engines.settings import Settings
from engines.task import Task

_DEFAULTS = Settings()


class Extras(TypedDict, total=False):
    """The keywords that every training function takes."""

    eval_data: Any
    """A dataset or a DataLoader, or a dict of them by name."""
    test_data: Any
    """The same, scored once with the final model."""
    callbacks: Sequence[Callback]
    optimizer: OptimizerFactory | None
    """`optimizer(parameters)`, in place of the settings' optimizer."""
    scheduler: SchedulerFactory | None
    """`scheduler(optimizer, total_steps)`, in place of the settings' schedule."""
    tokenizer: Any
    """Saved beside the model, in every checkpoint and at the end."""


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
    return fit(Task(model, CausalLM(loss_fn), train_data, **extras), settings, world.one_device())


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
    return fit(Task(model, CausalLM(loss_fn), train_data, **extras), settings, world.launched(settings.ddp_timeout))


def train_clm_ds(
    model: Any,
    train_data: Any,
    settings: Settings = _DEFAULTS,
    *,
    loss_fn: LossFn | None = None,
    **extras: Unpack[Extras],
) -> Result:
    """Train a causal LM on all launched ranks with DeepSpeed: by `settings.deepspeed`, or else the bundled zero2."""
    task = Task(model, CausalLM(loss_fn), train_data, **extras)
    return fit(task, settings, world.launched(settings.ddp_timeout), default_json="zero2")


def evaluate(model: Any, data: Any, settings: Settings = _DEFAULTS, *, loss_fn: LossFn | None = None) -> dict[str, Any]:
    """Score every example once, on all launched ranks. Gives `eval_loss`, `eval_samples` and the task's metrics."""
    return score(model, data, settings, world.launched(settings.ddp_timeout), lambda _: CausalLM(loss_fn))


def _refuse_deepspeed(settings: Settings, function: str, other: str) -> None:
    if settings.deepspeed is not None:
        raise UsageError(f"{function} does not use DeepSpeed, but settings.deepspeed is set. Call {other}.")
