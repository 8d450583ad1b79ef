"""Split training, by method, layer and rank: its traffic over a limited link, and its accuracy.

    python -m benchmarks.splitting traffic --data_dir glue/MRPC --task_name mrpc \\
        --model google-bert/bert-base-uncased --splits none:11 pca:11:8 pca:11:8:8bit
    python -m benchmarks.splitting accuracy --data_dir glue/SST-2 --folder runs --splits none:5 pca:5:8 --seeds 3

A split is METHOD:LAYER:RANK, then `:8bit` or `:frozen` if wanted; `none:LAYER` is rank 0. `traffic` needs root.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.harness import print_table, with_spread
from benchmarks.pairs import as_edge_and_cloud, finished, watched
from benchmarks.slow_links import cached
from tests.support.hosts import two_hosts

_EXTRAS: dict[str, dict[str, Any]] = {
    "8bit": {"activation_compression": "direct", "forward_bits": 8, "backward_bits": 8},
    "frozen": {"freeze_edge": True},
}


def flags_of(split: str, options: argparse.Namespace) -> dict[str, Any]:
    method, layer, *rest = split.split(":")
    flags = {"model_name_or_path": options.model, "task_name": options.task_name, "data_dir": options.data_dir}
    flags |= {"global_batch_size": 32, "max_train_samples": options.rows, "num_train_epochs": 1, "bf16": False}
    flags |= {"learning_rate": options.learning_rate, "save_steps": 0, "split_layer": layer}
    flags |= {"split_rank": 0} if method == "none" else {"split_method": method, "split_rank": rest[0]}
    return flags | {name: value for extra in rest[1:] for name, value in _EXTRAS[extra].items()}


def traffic(options: argparse.Namespace) -> Iterator[list[str]]:
    options.model, baseline = cached(options.model), None
    with two_hosts() as hosts:
        hosts.limit(options.megabits)
        for split in options.splits:
            with tempfile.TemporaryDirectory() as root:
                sides = as_edge_and_cloud(flags_of(split, options) | {"output_dir": Path(root, "run")}, hosts)
                steps = watched(sides, Path(root, "run"), hosts, 2, options.steps + 1)
            baseline = baseline or steps
            ratio, memory = f"{baseline.mean_bytes / steps.mean_bytes:.1f}", f"{steps.peak_bytes / 1e9:.2f} GB"
            yield [split, f"{steps.mean_bytes:,.0f}", ratio, with_spread(steps.seconds, ".2f"), memory]


def accuracy(options: argparse.Namespace) -> Iterator[list[str]]:
    def score(split: str, seed: int) -> float:
        folder = options.folder / f"{split.replace(':', '-')}-{seed}"
        flags = flags_of(split, options) | {"seed": seed, "output_dir": folder, "resume_from_checkpoint": "auto"}
        return finished(as_edge_and_cloud(flags, None), folder)[-1]["eval_accuracy"]

    with ThreadPoolExecutor(options.at_once) as pool:
        runs = {split: [pool.submit(score, split, seed) for seed in range(options.seeds)] for split in options.splits}
        for split, each in runs.items():
            scores = [run.result() for run in each]
            yield [split, f"{statistics.mean(scores):.4f}", ", ".join(f"{score:.4f}" for score in scores)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=("traffic", "accuracy"))
    parser.add_argument("--data_dir", required=True)
    parser.add_argument("--splits", nargs="+", required=True, help="For traffic, the first is the baseline.")
    parser.add_argument("--task_name", default="sst2")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int, default=9600)
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    parser.add_argument("--megabits", type=float, default=10, help="For traffic.")
    parser.add_argument("--steps", type=int, default=8, help="For traffic: steps to measure, after the first.")
    parser.add_argument("--seeds", type=int, default=1, help="For accuracy.")
    parser.add_argument("--folder", type=Path, default="checkpoints", help="For accuracy: a run here is not repeated.")
    parser.add_argument("--at_once", type=int, default=2, help="For accuracy: runs at a time.")
    options = parser.parse_args()
    if options.measure == "traffic":
        print_table(
            ("Split", "Bytes per step", "Times fewer", "Seconds per step", "The edge's memory"), traffic(options)
        )
    else:
        print_table(("Split", "Accuracy", "By seed"), accuracy(options))


if __name__ == "__main__":
    main()
