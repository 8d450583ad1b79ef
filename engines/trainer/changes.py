"""How a run differs from the one that it resumes, and which of those changes the user has allowed."""

import difflib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from engines.errors import UsageError
from engines.settings import Settings

logger = logging.getLogger(__name__)

# Keys of a run's identity. Checkpoints store them, so they must not be reworded.
DATA_SIZE = "the number of training examples"
DATA = "the training data"
WEIGHTS = "the sources' shares"
VALIDATION_DATA = "the validation data"
BEST_RULE = "the rule for the best model"

_SOURCES = ("dataset_name", "datasets", "data_dir", "max_length", "validation_split_percentage")
_DATA = ("data", "train_file", "max_train_samples", *_SOURCES)
_MODEL = ("model", "model_name_or_path", "model_revision")
_FOUR_BIT = ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant")
_OPTIMIZER = ("optim", "optimizer")
_SCHEDULE = ("lr_scheduler_type", "schedule")
_BATCH = ("global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps")
_LENGTH = ("max_steps", "num_train_epochs")
_SCHEDULE_SETTINGS = ("learning_rate", "warmup_steps", "warmup_ratio", "warmup_lr_init", "min_lr", *_SCHEDULE)

OPTIONAL_SETTINGS = ("lr_scheduler_kwargs", "neftune_noise_alpha")
"""An identity has these only if they are on, so it is the same as in the releases that lacked them."""

_ALLOWED_BY = {
    DATA: _DATA,
    DATA_SIZE: _DATA,
    WEIGHTS: ("train_weights", *_DATA),
    "the classes": _DATA,
    VALIDATION_DATA: ("validation_data", "validation_file", "max_eval_samples", *_SOURCES),
    BEST_RULE: ("metric_for_best_model", "greater_is_better"),
    "global_batch_size": _BATCH,
    "optim": _OPTIMIZER,
    "the DeepSpeed config's optimizer": _OPTIMIZER,
    "lr_scheduler_type": _SCHEDULE,
    "lr_scheduler_kwargs": ("lr_scheduler_kwargs", *_SCHEDULE),
    "neftune_noise_alpha": ("neftune_noise_alpha",),
    "the DeepSpeed config's scheduler": _SCHEDULE,
    "label_smoothing": ("label_smoothing_factor", "label_smoothing"),
    "the pictures' size": ("image_size",),
    "the adapter's lora_alpha": ("lora_alpha", *_MODEL),
    "the adapter's lora_dropout": ("lora_dropout", *_MODEL),
    "the adapter's use_rslora": ("use_rslora", *_MODEL),
    "the model's RoPE": ("rope_scaling", "rope_theta", "max_length", *_MODEL),
    "the model's max_position_embeddings": (*_MODEL, "rope_scaling", "rope_theta", "max_length"),
    "the frozen weights' bits": ("load_in_4bit", "load_in_8bit", *_FOUR_BIT, *_MODEL),
}
"""The names that allow a change in each key of an identity. Any other key is a flag's name, or describes the model."""


class Change(NamedTuple):
    description: str
    names: tuple[str, ...]
    """Any one of them in `resume_with_changes` allows it. An error advises the first."""

    @classmethod
    def of(cls, key: str, description: str | None = None) -> "Change":
        return cls(description or f"{key} changed", _names_of(key))


def between(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Change]:
    """What differs between two runs' identities. A key that only one release or library version knows is no change."""
    off = dict.fromkeys(OPTIONAL_SETTINGS, "off")
    recorded = {**off, **recorded}
    changes = {
        key: Change.of(key, None if _is_digest(value) else f"{key} was {recorded[key]} and is now {value}")
        for key, value in json.loads(json.dumps({**off, **current})).items()
        if key in recorded and recorded[key] != value
    }
    if all(key in changes for key in _LENGTH):
        # Going from epochs to steps, or back, is one change.
        changes |= {key: changes[key]._replace(names=_LENGTH) for key in _LENGTH}
    return changes


def of_learning_rate(was: float, now: float) -> Change:
    """The schedule gives another learning rate for the checkpoint's step, as a new length or batch size may cause."""
    names = ("schedule", "lr_scheduler_kwargs", *_SCHEDULE_SETTINGS, *_LENGTH, *_BATCH, *_DATA, "dataloader_drop_last")
    return Change(f"the learning rate of that step was {was} and is now {now}", names)


def check_names(settings: Settings, identity: Iterable[str]) -> None:
    """Refuse a name in `resume_with_changes` that no resume compares."""
    if isinstance(settings.resume_with_changes, bool):
        return
    known = {name for key in (*identity, *_ALLOWED_BY) for name in _names_of(key)}
    for name in settings.resume_with_changes:
        if name not in known:
            advised = sorted({_names_of(key)[0] for key in identity})
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"It compares {', '.join(advised)}."
            raise UsageError(f"--resume_with_changes: a resume compares nothing called {name!r}. {advice}")


def is_allowed(settings: Settings, change: Change) -> bool:
    allowed = settings.resume_with_changes
    return allowed if isinstance(allowed, bool) else not set(change.names).isdisjoint(allowed)


def refuse_unless_allowed(settings: Settings, path: Path, changes: Sequence[Change], consequence: str = "") -> None:
    if refused := [change for change in changes if not is_allowed(settings, change)]:
        allowed = () if isinstance(settings.resume_with_changes, bool) else settings.resume_with_changes
        names = dict.fromkeys([*allowed, *(change.names[0] for change in refused)])
        raise UsageError(
            f"cannot resume {path}: {_listed(refused)}. To go on{consequence} all the same, pass "
            f"--resume_with_changes {' '.join(names)}."
        )


def accept(settings: Settings, path: Path, changes: Sequence[Change], consequence: str = "") -> None:
    """Warn of the changes if they are allowed, and raise if they are not."""
    refuse_unless_allowed(settings, path, changes, consequence)
    logger.warning("Resuming%s although %s.", consequence, _listed(changes))


def _names_of(key: str) -> tuple[str, ...]:
    return _ALLOWED_BY.get(key, (key,) if key.isidentifier() else _MODEL)


def _listed(changes: Iterable[Change]) -> str:
    return "; ".join(change.description for change in changes)


def _is_digest(value: Any) -> bool:
    return isinstance(value, str) and len(value) >= 16 and all(letter in "0123456789abcdef" for letter in value)
