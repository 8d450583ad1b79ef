"""The last lines of a job."""

from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from engines import Result
from engines.distributed.launch import launched_rank
from engines.reporting.display import summary
from engines.storage.run_folder import REPORT_FILE
from engines.system.terminal import printable


def summarise(result: Result) -> None:
    if launched_rank() != 0:
        return
    figures = result.metrics
    losses = [line["loss"] for line in result.history if line.get("loss") is not None]
    speed = f"{figures['train_samples_per_second']:,.2f} examples/s"
    if figures["train_tokens"]:
        speed += f", {figures['train_tokens_per_second']:,.0f} tokens/s"
    memory = ", ".join(f"{size / 1e9:.2f}" for size in figures["peak_memory_bytes_by_rank"])
    print(f"\nFinished {figures['step']:,} steps in {tqdm.format_interval(figures['train_runtime'])}: {speed}.")
    if losses:
        print(f"Loss: {losses[0]:.4f} at the first step, {losses[-1]:.4f} at the last.")
    show_scores(figures)
    print(f"Trained {figures['trainable_parameters']:,} of {figures['total_parameters']:,} parameters.")
    print(f"Peak memory of each rank: {memory} GB.")
    if (report := result.output_dir / REPORT_FILE).exists():
        print(f"The report is in {report}")
    print(f"The model is in {result.output_dir}", flush=True)


def show_scores(figures: Mapping[str, Any]) -> None:
    for prefix in ("eval_", "test_"):
        if scores := summary({name: value for name, value in figures.items() if name.startswith(prefix)}):
            print(printable(f"Scores: {scores}."))
