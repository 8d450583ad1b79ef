"""A caller's view of a run as it goes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn


class Callback:
    """Override what you need. Every rank makes every call, with the same record.

    To finish the run early, return True from `on_step` or `on_evaluate`, on any rank. Under ZeRO-3 the model's
    parameters are sharded.
    """

    def on_step(self, record: Mapping[str, Any], model: nn.Module) -> bool | None:
        """After each step, with its line of metrics.jsonl."""
        return None

    def on_evaluate(self, record: Mapping[str, Any], model: nn.Module) -> bool | None:
        """After each evaluation, with its line of metrics.jsonl."""
        return None

    def on_save(self, checkpoint: Path) -> None:
        """After a checkpoint is safely in place."""
