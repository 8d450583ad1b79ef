"""Learning rate schedules. Each is a function of the step alone, so a resume has no scheduler state to restore."""

import logging
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from engines.errors import UsageError
from engines.settings import Settings

logger = logging.getLogger(__name__)

Schedule = Callable[[int], None]
"""Sets the optimizer's learning rates, given the number of steps already taken."""

SchedulerFactory = Callable[[Optimizer, int], Any]
"""Makes one of torch's schedulers, or one of timm's."""

FACTORY_FORM = (
    "scheduler=lambda optimizer, total_steps: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_steps)"
)

_DEFAULT_WARMUP_RATIO = 0.03
_OWN_SCHEDULES = ("cosine", "linear", "constant", "constant_with_warmup")
_NEEDS_A_METRIC = "{} is not supported: a schedule must depend on the step alone."


def warmup_steps(settings: Settings, total_steps: int) -> int:
    # As in Hugging Face's Trainer, a positive number of steps wins over a ratio.
    if settings.warmup_steps or (settings.warmup_steps == 0 and settings.warmup_ratio is None):
        return settings.warmup_steps
    # A warmup starts at a learning rate of 0, so a run of one step would learn nothing.
    default = 0.0 if settings.lr_scheduler_type == "constant" or total_steps == 1 else _DEFAULT_WARMUP_RATIO
    return math.ceil(total_steps * (default if settings.warmup_ratio is None else settings.warmup_ratio))


def warn_of_cut_decay(settings: Settings, total_steps: int) -> None:
    """The phases of warmup_stable_decay are given in steps, and may not add up to the run's."""
    kwargs: Any = settings.lr_scheduler_kwargs or {}
    phases = warmup_steps(settings, total_steps) + kwargs.get("num_stable_steps", 0) + kwargs.get("num_decay_steps", 0)
    if settings.lr_scheduler_type == "warmup_stable_decay" and phases > total_steps:
        logger.warning("The schedule's phases take %d steps, but the run has only %d.", phases, total_steps)


def from_settings(optimizer: Optimizer, settings: Settings, total_steps: int) -> Schedule:
    """Build the schedule of --lr_scheduler_type. Each parameter group's initial learning rate is its peak."""
    peaks = [group["lr"] for group in optimizer.param_groups]
    for name in ("min_lr", "warmup_lr_init"):
        if getattr(settings, name) > max(peaks):
            raise UsageError(f"--{name} {getattr(settings, name)} is above the peak, --learning_rate {max(peaks)}.")
    warmup = warmup_steps(settings, total_steps)
    if settings.lr_scheduler_kwargs or settings.lr_scheduler_type not in _OWN_SCHEDULES:
        return _from_transformers(optimizer, settings, warmup, total_steps)
    decay_steps = max(total_steps - warmup, 1)
    if settings.lr_scheduler_type == "cosine":
        from timm.scheduler import CosineLRScheduler

        return CosineLRScheduler(
            optimizer,
            t_initial=decay_steps,
            lr_min=settings.min_lr,
            warmup_t=warmup,
            warmup_lr_init=settings.warmup_lr_init,
            warmup_prefix=True,
            t_in_epochs=False,
            # There is no second cycle. With the default, timm warns that a cycle of one step has no effect.
            cycle_decay=0.0,
        ).step_update

    def piecewise_linear(step: int) -> None:
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            if step < warmup:
                group["lr"] = settings.warmup_lr_init + (peak - settings.warmup_lr_init) * step / warmup
            elif settings.lr_scheduler_type == "linear":
                group["lr"] = settings.min_lr + (peak - settings.min_lr) * (total_steps - step) / decay_steps
            else:
                group["lr"] = peak

    return piecewise_linear


def _from_transformers(optimizer: Optimizer, settings: Settings, warmup: int, total_steps: int) -> Schedule:
    """Take only the scheduler's function of the step, which gives the learning rate as a fraction of the peak."""
    from transformers import get_scheduler

    name, peaks = settings.lr_scheduler_type, [group["lr"] for group in optimizer.param_groups]
    kwargs: Any = settings.lr_scheduler_kwargs or {}
    if (floor := kwargs.get("min_lr", kwargs.get("lr_end", 0))) > max(peaks):
        raise UsageError(f"--lr_scheduler_kwargs has a minimum of {floor}, above --learning_rate {max(peaks)}.")
    if name == "cosine_with_min_lr" and settings.min_lr:
        name = "cosine"
    elif name == "polynomial" and settings.min_lr:
        kwargs = {**kwargs, "lr_end": 0.0}
    # With num_stable_steps, transformers warns if it is told the run's length too.
    length = None if "num_stable_steps" in kwargs else max(total_steps, warmup + 1)
    try:
        scheduler = get_scheduler(name, torch.optim.SGD([torch.empty(0)], lr=max(peaks)), warmup, length, kwargs)
    except (ValueError, ZeroDivisionError) as error:
        raise UsageError(f"--lr_scheduler_type {name} with --learning_rate {max(peaks)}: {error}.") from error
    (fraction,) = scheduler.lr_lambdas

    def scaled(step: int) -> None:
        lowest = settings.warmup_lr_init if step < warmup else settings.min_lr
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = lowest + (peak - lowest) * fraction(step)

    return scaled


def from_json(optimizer: Optimizer, block: Mapping[str, Any], settings: Settings, total_steps: int) -> Schedule:
    """Build a DeepSpeed config's "scheduler", with each "auto" filled in as Hugging Face does."""
    from deepspeed.runtime import lr_schedules

    automatic = {
        "warmup_min_lr": settings.warmup_lr_init,
        "warmup_max_lr": settings.learning_rate,
        "warmup_num_steps": max(1, warmup_steps(settings, total_steps)),
        "total_num_steps": total_steps,
    }
    name = block["type"]
    keywords = {key: automatic[key] if value == "auto" else value for key, value in block.get("params", {}).items()}
    is_from_deepspeed = name in lr_schedules.VALID_LR_SCHEDULES
    scheduler_class = getattr(lr_schedules if is_from_deepspeed else torch.optim.lr_scheduler, name, None)
    if scheduler_class is None:
        known = ", ".join(lr_schedules.VALID_LR_SCHEDULES)
        raise UsageError(f"the DeepSpeed config's scheduler {name!r} is unknown. DeepSpeed's are {known}.")
    try:
        scheduler = scheduler_class(optimizer, **keywords)
    except (TypeError, ValueError) as error:
        raise UsageError(f"the DeepSpeed config's scheduler {name}: {error}") from error
    if not is_from_deepspeed:
        return _replayed(scheduler)
    # DeepSpeed's engine first steps a scheduler after the first update, and calls that iteration 0.
    return lambda step: scheduler.step(step - 1) if step else None


def from_factory(optimizer: Optimizer, factory: SchedulerFactory, total_steps: int) -> Schedule:
    scheduler = factory(optimizer, total_steps)
    if not callable(getattr(scheduler, "step", None)):
        raise UsageError(f"the scheduler factory returned a {type(scheduler).__name__}. Its form is {FACTORY_FORM}.")
    return _from_timm(scheduler) if hasattr(scheduler, "step_update") else _replayed(scheduler)


def _from_timm(scheduler: Any) -> Schedule:
    """Adapt a timm scheduler, which takes the time through `step` if it counts epochs, else through `step_update`."""
    from timm.scheduler import PlateauLRScheduler

    if isinstance(scheduler, PlateauLRScheduler):
        raise UsageError(_NEEDS_A_METRIC.format("PlateauLRScheduler"))
    if not scheduler.t_in_epochs:
        return scheduler.step_update
    logger.warning(
        "The factory's %s has t_in_epochs=True, but its lengths, such as t_initial and warmup_t, are taken as steps. "
        "If they are steps, pass t_in_epochs=False.",
        type(scheduler).__name__,
    )
    return scheduler.step


def _replayed(scheduler: LRScheduler) -> Schedule:
    """Adapt a torch scheduler. Its state can be saved only as a pickle, so a resume replays the steps on a new one."""
    if isinstance(scheduler, ReduceLROnPlateau):
        raise UsageError(_NEEDS_A_METRIC.format("ReduceLROnPlateau"))
    taken = 0

    def advance(step: int) -> None:
        nonlocal taken
        # Filter only the first step, at which torch warns: changing the filters makes Python repeat old warnings.
        if taken == 0 and step > 0:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*lr_scheduler.step")
                scheduler.step()
            taken = 1
        for _ in range(taken, step):
            scheduler.step()
        taken = step

    return advance
