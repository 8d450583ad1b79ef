"""Train any torch model on any dataset. What is named here is the public API; everything else may change."""

import importlib
from typing import TYPE_CHECKING, Any

from engines.errors import TrainingFailed, TrainingStopped, UsageError
from engines.settings import Settings

if TYPE_CHECKING:
    from engines.api import evaluate, train, train_clm, train_clm_dist, train_clm_ds, train_dist, train_dpo
    from engines.callbacks import Callback
    from engines.models.pretrained import Pretrained
    from engines.trainer.result import Result

__all__ = [
    "Callback",
    "Pretrained",
    "Result",
    "Settings",
    "TrainingFailed",
    "TrainingStopped",
    "UsageError",
    "evaluate",
    "train",
    "train_clm",
    "train_clm_dist",
    "train_clm_ds",
    "train_dist",
    "train_dpo",
]

_MODULES = {"Callback": "callbacks", "Pretrained": "models.pretrained", "Result": "trainer.result"}


def __getattr__(name: str) -> Any:
    """Import the names that need torch on first use, so that a job's `--help` does not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module 'engines' has no attribute {name!r}")
    return getattr(importlib.import_module(f"engines.{_MODULES.get(name, 'api')}"), name)
