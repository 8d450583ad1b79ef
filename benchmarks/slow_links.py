"""Bytes and seconds of a two-stage pipeline's step, between two hosts over a limited link.

    python -m benchmarks.slow_links --data_dir glue/MRPC

Each run has two epochs, and the steps of the second, after delta's warm-up, are measured. It needs root.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.harness import print_table, with_spread
from benchmarks.pairs import Flags, Steps, as_ranks, watched
from tests.support.hosts import Hosts, two_hosts

MODES: dict[str, Flags] = {"none": {}} | {
    f"{method} {forward}/{back}": {"activation_compression": method, "forward_bits": forward, "backward_bits": back}
    for forward, back in ((3, 6), (2, 4))
    for method in ("direct", "delta")
}


def cached(model: str) -> str:
    """A folder with the model, for hosts that cannot download it."""
    files = ["*.json", "*.txt", "model.safetensors"]
    return model if Path(model).is_dir() else str(snapshot_download(model, allow_patterns=files))


def measure(options: argparse.Namespace, mode: Flags, hosts: Hosts) -> Steps:
    with tempfile.TemporaryDirectory() as folder:
        flags = {"model_name_or_path": options.model, "task_name": options.task_name, "data_dir": options.data_dir}
        flags |= {"global_batch_size": options.batch, "max_train_samples": options.batch * options.steps}
        flags |= {
            "eval_steps": 10**6,
            "save_steps": 0,
            "bf16": False,
            "output_dir": folder,
            "pipeline_parallel_size": 2,
        }
        sides = as_ranks("classify", {**flags, **mode}, hosts)
        return watched(sides, Path(folder), hosts, options.steps + 1, 2 * options.steps)


def rows(options: argparse.Namespace, hosts: Hosts) -> Iterator[list[str]]:
    for megabits in options.megabits:
        hosts.limit(megabits)
        baseline = None
        for name in options.modes:
            steps = measure(options, MODES[name], hosts)
            baseline = baseline or steps
            yield [
                f"{megabits:g} Mbit/s",
                name,
                f"{statistics.mean(record['link_bytes'] for record in steps.records):,.0f}",
                f"{steps.mean_bytes:,.0f}",
                f"{baseline.mean_bytes / steps.mean_bytes:.2f}",
                with_spread(steps.seconds, ".3f"),
                f"{statistics.median(baseline.seconds) / statistics.median(steps.seconds):.2f}",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data_dir", required=True)
    parser.add_argument("--task_name", default="mrpc")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--batch", type=int, default=128, help="Examples per step.")
    parser.add_argument("--steps", type=int, default=6, help="Steps per epoch.")
    parser.add_argument("--megabits", type=float, nargs="+", default=[10, 100])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES), help="The first is the baseline.")
    options = parser.parse_args()
    options.model = cached(options.model)
    columns = ("Link", "Compression", "`link_bytes`", "Bytes on the wire", "Times fewer", "Seconds", "Times faster")
    with two_hosts() as hosts:
        print_table(columns, rows(options, hosts))


if __name__ == "__main__":
    main()
