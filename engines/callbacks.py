"""Callbacks, through which a caller follows a run and can end it early."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn


class Callback:
    """Override the methods that you need. Each is called on every rank, with the same record.

    To finish the run early, return True from `on_step` or `on_evaluate`, on any rank. Under ZeRO-3 the model's
    parameters are sharded.
    """

    def on_step(self, record: Mapping[str, Any], model: nn.Module) -> bool | None:
        """Called after each optimizer step, with its line of metrics.jsonl."""
        return None

    def on_evaluate(self, record: Mapping[str, Any], model: nn.Module) -> bool | None:
        """Called after each evaluation, with its line of metrics.jsonl."""
        return None

    def on_save(self, checkpoint: Path) -> None:
        """Called after a checkpoint has been completely written. With `save_in_background`, steps may have passed."""
