"""What a finished run returns, and the training metrics of all_results.json."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from engines.backends.base import Backend
from engines.checkpoint.state import TrainState
from engines.data.sampler import Sampler
from engines.storage.metrics_file import MetricsFile, finite
from engines.system.memory import peak_memory_bytes


class Result:
    """A finished run."""

    def __init__(self, output_dir: Path, metrics: dict[str, Any], model: Callable[[], nn.Module]) -> None:
        self.output_dir = output_dir
        self.metrics = metrics
        """What all_results.json holds."""
        self.history = MetricsFile(output_dir).read()
        """The lines of metrics.jsonl, from step 1."""
        self._model = model

    @functools.cached_property
    def model(self) -> nn.Module:
        """The caller's own module, trained and unsharded. After a `Pretrained`, it is loaded on first use."""
        return self._model()

    def __repr__(self) -> str:
        return f"Result(output_dir={str(self.output_dir)!r}, metrics={self.metrics})"


def training_metrics(state: TrainState, sampler: Sampler, backend: Backend) -> dict[str, Any]:
    """Collective. Times and throughputs count all the run's training steps, without evaluations and saves."""
    taken = state.step - state.skipped_steps
    memory = backend.world.gather(peak_memory_bytes(backend.world.device))
    trainable = [backend.shapes[name].numel() for name, p in backend.parameters.items() if p.requires_grad]
    metrics = {
        "step": state.step,
        "epoch": round(sampler.epochs_at(state.position), 6),
        "train_loss": state.loss_sum / taken if taken else math.nan,
        "train_runtime": state.seconds,
        "train_samples": sampler.size,
        "train_samples_per_second": state.examples / state.seconds,
        "train_tokens": state.tokens,
        "train_tokens_per_second": state.tokens / state.seconds,
        "skipped_steps": state.skipped_steps,
        "total_parameters": backend.parameter_count,
        "trainable_parameters": sum(trainable),
        "peak_memory_bytes": max(memory),
        "peak_memory_bytes_by_rank": memory,
    }
    return finite(metrics)
