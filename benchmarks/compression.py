"""What compressed activations cost in accuracy and in perplexity, in a pipeline of two stages.

    python -m benchmarks.compression --sst2 glue/SST-2 --wikitext wiki.valid.raw --folder runs --plot compression.png

A run that `--folder` already holds is not repeated. The plot needs the `benchmarks` extra.
"""

import argparse
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import print_table
from benchmarks.pairs import Flags, as_ranks, finished
from benchmarks.slow_links import MODES

_EPOCHS = 4
_SHARED = {"pipeline_parallel_size": 2, "num_train_epochs": _EPOCHS, "eval_strategy": "epoch", "bf16": False}
_SHARED |= {"save_steps": 0, "resume_from_checkpoint": "auto"}

Curves = dict[str, list[list[float]]]
"""For each mode and seed, the metric after each epoch."""


@dataclass(frozen=True)
class Experiment:
    title: str
    job: str
    flags: Flags
    metric: str
    seeds: int

    def curve(self, mode: str, seed: int, root: Path) -> list[float]:
        folder = root / f"{self.job}-{mode.replace(' ', '-').replace('/', '-')}-{seed}"
        flags = {**_SHARED, **self.flags, **MODES[mode], "seed": seed, "output_dir": folder}
        lines = finished(as_ranks(self.job, flags, None), folder)
        return [line[f"eval_{self.metric}"] for line in lines if "eval_loss" in line]

    def curves(self, root: Path, at_once: int) -> Curves:
        with ThreadPoolExecutor(at_once) as pool:
            runs = {mode: [pool.submit(self.curve, mode, seed, root) for seed in range(self.seeds)] for mode in MODES}
            return {mode: [run.result() for run in each] for mode, each in runs.items()}


def experiments(options: argparse.Namespace) -> Iterator[Experiment]:
    if options.sst2:
        flags = {"model_name_or_path": "google/bert_uncased_L-2_H-128_A-2", "task_name": "sst2"}
        numbers = {"max_train_samples": 6400, "global_batch_size": 64, "learning_rate": 3e-4}
        yield Experiment("SST-2", "classify", {**flags, **numbers, "data_dir": options.sst2}, "accuracy", seeds=3)
    if options.wikitext:
        flags = {"model_name_or_path": "EleutherAI/pythia-14m", "train_file": options.wikitext}
        numbers = {"max_length": 128, "max_train_samples": 256, "global_batch_size": 8, "learning_rate": 1e-4}
        numbers |= {"validation_split_percentage": 10, "max_eval_samples": 96}
        yield Experiment("WikiText-2", "clm", {**flags, **numbers}, "perplexity", seeds=1)


def plot(results: list[tuple[Experiment, Curves]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * len(results), 3.6), layout="constrained")
    colours, dashes = {"none": "black", "direct": "tab:orange", "delta": "tab:blue"}, {"2/4": "--"}
    for number, (experiment, curves) in enumerate(results, start=1):
        axes, epochs = figure.add_subplot(1, len(results), number), range(1, _EPOCHS + 1)
        for mode, runs in curves.items():
            method, _, bits = mode.partition(" ")
            means = [statistics.mean(values) for values in zip(*runs, strict=True)]
            axes.plot(epochs, means, dashes.get(bits, "-"), color=colours[method], marker=".", label=mode)
        axes.set(title=experiment.title, xlabel="epoch", ylabel=f"validation {experiment.metric}", xticks=epochs)
        axes.grid(alpha=0.3)
    figure.axes[0].legend(title="bits forward/back")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sst2", help="GLUE's SST-2 folder.")
    parser.add_argument("--wikitext", help="A file of WikiText-2. A tenth of it is held out.")
    parser.add_argument("--folder", required=True, type=Path)
    parser.add_argument("--plot")
    parser.add_argument("--at_once", type=int, default=2, help="Runs at a time.")
    options = parser.parse_args()
    results = [(experiment, experiment.curves(options.folder, options.at_once)) for experiment in experiments(options)]

    def cell(runs: list[list[float]]) -> str:
        ends = [run[-1] for run in runs]
        return f"{statistics.mean(ends):.4g}" + (f" ({min(ends):.4g} to {max(ends):.4g})" if len(ends) > 1 else "")

    columns = ["Compression", *(f"{experiment.title} {experiment.metric}" for experiment, _ in results)]
    print_table(columns, ([mode, *(cell(curves[mode]) for _, curves in results)] for mode in MODES))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
