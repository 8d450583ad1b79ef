"""The progress display: a progress bar on a terminal, and plain log lines anywhere else."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from tqdm import tqdm

from engines.callbacks import Callback
from engines.system.terminal import say

_SECONDS_BETWEEN_LINES = 30


class Display(Callback):
    def __init__(self, first_step: int, total_steps: int, every: float) -> None:
        self._first_step, self._total_steps, self._every = first_step, total_steps, every
        self._started = self._last = time.monotonic()
        self._tokens, self._seconds = 0, 0.0
        self._bar = tqdm(
            total=total_steps,
            initial=first_step,
            disable=not sys.stderr.isatty(),
            dynamic_ncols=True,
            smoothing=0.05,
            bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}",
        )

    def on_step(self, record: Mapping[str, Any], model: nn.Module) -> None:
        now, step = time.monotonic(), record["step"]
        self._tokens += record["tokens"]
        self._seconds += now - self._last
        self._last = now
        progress = f"loss {_formatted(record['loss'])}, lr {record['learning_rate']:.2e}"
        if self._tokens:
            progress += f", {self._tokens / self._seconds:,.0f} tokens/s"
        if not self._bar.disable:
            self._bar.set_postfix_str(progress, refresh=False)
            self._bar.update()
        elif step % self._every == 0 or step in (self._first_step + 1, self._total_steps):
            left = (now - self._started) / (step - self._first_step) * (self._total_steps - step)
            self._say(f"step {step}/{self._total_steps}: {progress}, {tqdm.format_interval(left)} left")

    def on_evaluate(self, record: Mapping[str, Any], model: nn.Module) -> None:
        self._say(f"step {record['step']}: {summary({k: v for k, v in record.items() if k.startswith('eval_')})}")
        self._last = time.monotonic()

    def on_save(self, checkpoint: Path) -> None:
        self._say(f"Saved {checkpoint}")
        self._last = time.monotonic()

    def close(self) -> None:
        self._bar.close()

    def _say(self, line: str) -> None:
        say(line, sys.stdout)


class PassDisplay:
    """The progress of a pass over examples that comes before training."""

    def __init__(self, name: str, total: int, *, is_shown: bool) -> None:
        self._name, self._total, self._done = name, total, 0
        self._writes_lines = is_shown and not sys.stderr.isatty()
        self._started = self._last = time.monotonic()
        has_bar = is_shown and sys.stderr.isatty()
        self._bar = tqdm(desc=name, total=total, unit=" examples", disable=not has_bar, dynamic_ncols=True)

    def advance(self, examples: int) -> None:
        is_first, now = self._done == 0, time.monotonic()
        self._done += examples
        self._bar.update(examples)
        if self._writes_lines and (is_first or self._done == self._total or now - self._last > _SECONDS_BETWEEN_LINES):
            left = tqdm.format_interval((now - self._started) / self._done * (self._total - self._done))
            say(f"{self._name}: {self._done:,}/{self._total:,} examples, {left} left", sys.stdout)
            self._last = now

    def close(self) -> None:
        self._bar.close()


def summary(metrics: Mapping[str, Any]) -> str:
    """Format the scalar metrics as one line."""
    return ", ".join(
        f"{name} {_formatted(value)}" for name, value in metrics.items() if not isinstance(value, list | dict)
    )


def _formatted(value: Any) -> str:
    if value is None:
        return "not finite"
    return f"{value:.4f}" if isinstance(value, float) else str(value)
