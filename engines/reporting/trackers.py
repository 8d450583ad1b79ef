"""Sends the figures to TensorBoard."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from engines.callbacks import Callback
from engines.errors import UsageError


class TensorBoard(Callback):
    @staticmethod
    def check() -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise UsageError("--report_to tensorboard needs TensorBoard: pip install tensorboard.")

    def __init__(self, folder: Path, first_step: int, every: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # The points that a lost stretch of the run left after its checkpoint are hidden, so the curve stays one line.
        self._writer = SummaryWriter(str(folder / "runs"), purge_step=first_step + 1)
        self._every = every

    def on_step(self, record: Mapping[str, Any], model: nn.Module) -> None:
        if record["step"] % self._every == 0:
            self._send("train", record)

    def on_evaluate(self, record: Mapping[str, Any], model: nn.Module) -> None:
        self._send("eval", record)

    def close(self) -> None:
        self._writer.close()

    def _send(self, section: str, record: Mapping[str, Any]) -> None:
        for name, value in record.items():
            if name != "step" and isinstance(value, int | float):
                self._writer.add_scalar(f"{section}/{name.removeprefix('eval_')}", value, record["step"])
