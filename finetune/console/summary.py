"""The summary that a job prints when it ends."""

from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from engines import Result
from engines.distributed.launch import launched_rank
from engines.reporting.display import summary
from engines.reporting.learning_curve import learning_note
from engines.reporting.sources import SOURCES_KEY, describe_sources
from engines.storage.run_folder import REPORT_FILE
from engines.system.terminal import printable


def print_summary(result: Result) -> None:
    if launched_rank() != 0:
        return
    metrics = result.metrics
    losses = [line["loss"] for line in result.history if line.get("loss") is not None]
    speed = f"{metrics['train_samples_per_second']:,.2f} examples/s"
    if metrics["train_tokens"]:
        speed += f", {metrics['train_tokens_per_second']:,.0f} tokens/s"
    memory = ", ".join(f"{size / 1e9:.2f}" for size in metrics["peak_memory_bytes_by_rank"])
    print(f"\nFinished {metrics['step']:,} steps in {tqdm.format_interval(metrics['train_runtime'])}: {speed}.")
    if losses:
        print(f"Loss: {losses[0]:.4f} at the first step, {losses[-1]:.4f} at the last.")
    for line in describe_sources(metrics.get(SOURCES_KEY, {})):
        print(printable(line))
    print_metrics(metrics)
    if note := learning_note(result.history):
        print(note)
    print(f"Trained {metrics['trainable_parameters']:,} of {metrics['total_parameters']:,} parameters.")
    print(f"Peak memory of each rank: {memory} GB.")
    if (report := result.output_dir / REPORT_FILE).exists():
        print(f"The report is in {report}")
    print(f"The model is in {result.output_dir}", flush=True)


def print_metrics(metrics: Mapping[str, Any]) -> None:
    for prefix in ("eval_", "test_"):
        if line := summary({name: value for name, value in metrics.items() if name.startswith(prefix)}):
            print(printable(f"Metrics: {line}."))
