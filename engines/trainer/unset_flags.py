"""Warns of flags that a job's user left unset, and whose defaults are likely wrong for this run."""

import logging
import math
from collections.abc import Iterator

from engines.data.sampler import Sampler
from engines.models.formats import is_peft
from engines.optim.learning_rates import usual_learning_rate
from engines.settings import Settings, origin_of
from engines.trainer.setup import Setup

logger = logging.getLogger(__name__)

# Fine-tuning tolerates a learning rate that is off by a factor of two or three.
_WRONG_FACTOR = 4
_FEW_STEPS = 30
_SMALL_BATCH_SIZE = 8
_MAX_SUGGESTED_EPOCHS = 10
_LENGTH_FLAGS = (
    *("global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("num_train_epochs", "max_steps"),
)


def warn_of_unset_flags(setup: Setup, sampler: Sampler, total_steps: int, parameters: int) -> None:
    """A Python caller's model and loss may be any, so nothing is usual for them, and only jobs are warned."""
    if setup.run_config.settings.job is None:
        return
    for warning in (*_learning_rate(setup, parameters), *_length(setup, sampler, total_steps), *_evaluations(setup)):
        logger.warning("%s", warning)


def _learning_rate(setup: Setup, parameters: int) -> Iterator[str]:
    settings, model = setup.run_config.settings, setup.handle.model
    # SGD's rates are nothing like Adam's, and a DeepSpeed config may have a rate of its own.
    has_own_rate = any(setup.run_config.json_block(name) for name in ("optimizer", "scheduler"))
    if _is_given(settings, "learning_rate") or settings.optim == "sgd" or has_own_rate:
        return
    usual = usual_learning_rate(setup.task.objective.learning_rates, model, parameters, has_adapters=is_peft(model))
    factor = usual.value / settings.learning_rate
    if not 1 / _WRONG_FACTOR < factor < _WRONG_FACTOR:
        yield (
            f"--learning_rate is not set, and its default of {_typed(settings.learning_rate)} is likely too "
            f"{'low' if factor > 1 else 'high'} for {usual.case}. Try --learning_rate {_typed(usual.value)}."
        )


def _length(setup: Setup, sampler: Sampler, total_steps: int) -> Iterator[str]:
    settings = setup.run_config.settings
    # A launcher or a DeepSpeed config may have set the batch size, and a sample run has its own.
    is_chosen = any(origin_of(settings, name) for name in _LENGTH_FLAGS) or sampler.batch_size <= _SMALL_BATCH_SIZE
    if total_steps >= _FEW_STEPS or is_chosen:
        return
    epochs = min(math.ceil(_FEW_STEPS / math.ceil(sampler.size / _SMALL_BATCH_SIZE)), _MAX_SUGGESTED_EPOCHS)
    more_epochs = f" --num_train_epochs {epochs}" if epochs > settings.num_train_epochs else ""
    yield (
        f"With the default batch size and epochs, {sampler.size:,} examples make only {total_steps} steps, which is "
        f"likely too few to learn much. Try --global_batch_size {_SMALL_BATCH_SIZE}{more_epochs}."
    )


def _evaluations(setup: Setup) -> Iterator[str]:
    settings = setup.run_config.settings
    if setup.best_rule is not None and settings.eval_strategy == "steps" and settings.eval_steps is None:
        yield (
            "--eval_steps is not set, so only the last step is evaluated: it will be the best model, and nothing can "
            "stop early. Try --eval_steps 0.1, which evaluates ten times."
        )


def _is_given(settings: Settings, name: str) -> bool:
    """Unlike `origin_of`, this does not count a job's own default."""
    return settings.job is not None and name in settings.job.given


def _typed(rate: float) -> str:
    return f"{rate:.0e}".replace("e-0", "e-")
