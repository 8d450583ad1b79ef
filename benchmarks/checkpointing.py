"""How long a save stalls training, and the extra memory that a rank needs to save and to resume.

    python -m benchmarks.checkpointing

Llama models with random weights train under ZeRO-3 in fp32 with AdamW. The baselines are DeepSpeed's own
`save_checkpoint`, which neither syncs nor checksums its files, and the same call followed by an fsync.
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import on_fresh_ranks, print_table, with_spread
from engines.system.memory import trim_heap

_SAVES = 3
ZERO = {"zero_optimization": {"stage": 3, "sub_group_size": 10_000_000, "reduce_bucket_size": 10_000_000}}
ROWS = [{"input_ids": list(range(8))}] * 2


@dataclass
class BlockMeter:
    """The duration of each measured block, and the most that resident memory grew within one."""

    seconds: list[float] = field(default_factory=list)
    extra_bytes: int = 0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        process, ended = psutil.Process(), threading.Event()

        def in_use() -> int:
            """Without what the heap holds in reserve, which the block could use unseen."""
            trim_heap()
            return process.memory_info().rss

        samples = [in_use()]

        def watch() -> None:
            while not ended.wait(0.002):
                samples.append(process.memory_info().rss)

        watcher = threading.Thread(target=watch)
        watcher.start()
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds.append(time.perf_counter() - started)
            ended.set()
            watcher.join()
        # What is still held at the end, such as optimizer state that was loaded, is state and not overhead.
        self.extra_bytes = max(self.extra_bytes, max(samples) - max(samples[0], in_use()))


def write_model(folder: Path, layers: int) -> int:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=1024, hidden_size=1024, intermediate_size=2816, num_attention_heads=8, num_hidden_layers=layers
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder / "base")
    return model.num_parameters()


def with_engines(folder: Path, shard_megabytes: float) -> tuple[BlockMeter, BlockMeter]:
    """Saving, then resuming. The engine's own classes are timed in place, in a run made by the public function."""
    from unittest.mock import patch

    from engines import Pretrained, Settings, train_clm_ds
    from engines.checkpoint.resuming import Checkpoint
    from engines.checkpoint.saving import Saver

    def metered(owner: type, name: str, meter: BlockMeter) -> Any:
        return patch.object(owner, name, meter.measuring()(getattr(owner, name)))

    saving, resuming = BlockMeter(), BlockMeter()
    common: dict[str, Any] = {"deepspeed": ZERO, "bf16": False, "global_batch_size": 2, "max_steps": _SAVES}
    common |= {"save_steps": 1, "max_shard_megabytes": shard_megabytes}
    with metered(Saver, "checkpoint", saving), metered(Checkpoint, "restore", resuming):
        for start in (None, str(folder / "ours" / f"checkpoint-{_SAVES}")):
            settings = Settings(**common, output_dir=str(folder / "ours"), resume_from_checkpoint=start)
            train_clm_ds(Pretrained(folder / "base"), ROWS, settings)
    return saving, resuming


def with_deepspeed(folder: Path) -> tuple[BlockMeter, BlockMeter]:
    """DeepSpeed's save, without and with an fsync of its files."""
    import deepspeed
    import torch
    import transformers

    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // int(os.environ["WORLD_SIZE"])))
    model = transformers.LlamaForCausalLM.from_pretrained(folder / "base")
    config = ZERO | {"train_micro_batch_size_per_gpu": 1}
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    plain, durable = BlockMeter(), BlockMeter()
    for step in range(_SAVES):
        ids = torch.tensor([ROWS[0]["input_ids"]], device=engine.device)
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
        with durable.measuring():
            with plain.measuring():
                engine.save_checkpoint(folder / "theirs", tag=str(step))
            for path in (folder / "theirs" / str(step)).iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
    return plain, durable


def measure(layers: int, options: argparse.Namespace) -> list[str]:
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        (parameters,) = on_fresh_ranks(1, write_model, folder, layers)
        os.sync()
        saving, resuming = zip(*on_fresh_ranks(options.ranks, with_engines, folder, options.shard), strict=True)
        size = sum(path.stat().st_size for path in (folder / "ours" / "checkpoint-1").rglob("*"))
        plain, durable = zip(*on_fresh_ranks(options.ranks, with_deepspeed, folder), strict=True)
    stalls = [
        [max(ranks) for ranks in zip(*(m.seconds for m in meters), strict=True)] for meters in (saving, plain, durable)
    ]
    return [
        f"{parameters / 1e6:.0f}M",
        f"{size / 1e9:.2f} GB",
        *(f"{max(meter.extra_bytes for meter in meters) / 1e6:.0f} MB" for meters in (saving, resuming, plain)),
        *(with_spread(seconds, ".2f") for seconds in stalls),
        f"{statistics.median(stalls[0]) / statistics.median(stalls[2]):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 22], help="Each has 12.8M parameters.")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--shard", type=float, default=50, help="--max_shard_megabytes")
    parser.add_argument("--folder", help="Where to write. Default: the temporary folder.")
    options = parser.parse_args()
    memory = ("Extra memory to save", "to resume", "DeepSpeed's, to save")
    stall = ("Stall, s", "DeepSpeed's", "DeepSpeed's with fsync", "Ours over DeepSpeed's with fsync")
    print_table(("Parameters", "Checkpoint", *memory, *stall), (measure(count, options) for count in options.layers))


if __name__ == "__main__":
    main()
