"""A rank's memory in a QLoRA run under ZeRO-3, on 1, 2 and 4 CPU ranks: `python -m benchmarks.quantised_shards`.

A second table is computed on the meta device, for a model of Llama 3 70B's sizes.
"""

import argparse
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

import engines
from benchmarks.harness import print_table
from engines.backends.zero.quantised_shards import QuantisedShards
from engines.distributed.world import World
from engines.models import quantised
from engines.models.adapters.lora import Lora
from engines.models.adapters.source import Adapted
from engines.system.memory import trim_heap
from tests.support.ranks import on_ranks

_RANKS = (1, 2, 4)
_MEASURED = {"vocab_size": 256, "hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
_TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
_LLAMA_70B = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
_LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8}
_SECONDS_BETWEEN_READINGS = 0.002


class Meter(engines.Callback, logging.Handler):
    """Reads the process's anonymous memory, which leaves out the pages of the model's files."""

    def __init__(self) -> None:
        super().__init__()
        trim_heap()
        self._before, self._peak, self._done = _anonymous_bytes(), 0, threading.Event()
        self.bytes: dict[str, int] = {}
        threading.Thread(target=self._watch).start()

    def emit(self, record: logging.LogRecord) -> None:
        # A run says this as soon as its weights are loaded.
        if record.getMessage().startswith("Training on"):
            trim_heap()
            self.bytes |= {"peak while loading": self._peak, "after loading": _anonymous_bytes() - self._before}

    def on_step(self, record: Mapping[str, Any], model: nn.Module) -> None:
        self.bytes["peak of the run"] = self._peak

    def stop(self) -> None:
        self._done.set()

    def _watch(self) -> None:
        while not self._done.wait(_SECONDS_BETWEEN_READINGS):
            self._peak = max(self._peak, _anonymous_bytes() - self._before)


def _anonymous_bytes() -> int:
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


def _empty_llama(**sizes: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16)


def _save_llama(folder: Path, **sizes: Any) -> None:
    model = _empty_llama(**sizes).to_empty(device="cpu")
    # The values do not change the memory, and drawing them all would take longer than the runs.
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape[-1]) / 50)
    model.save_pretrained(folder)


def _train(base: Path, output: Path, bits: int, *callbacks: engines.Callback) -> None:
    settings = engines.Settings(
        output_dir=str(output), deepspeed="zero3", max_steps=1, save_steps=0, bf16=False, gradient_checkpointing=True
    )
    source = Adapted(engines.Pretrained(base), Lora(r=4, lora_alpha=8, target_modules=("q_proj", "v_proj")), bits)
    engines.train_clm_ds(source, [{"input_ids": list(range(8))}] * 4, settings, callbacks=callbacks)


def measure(folder: Path, ranks: int, bits: int) -> dict[str, int]:
    """A tiny model trains first, so that what the libraries allocate once is not counted."""
    _train(folder / "tiny", folder / f"warm-{ranks}", bits)
    meter, logger = Meter(), logging.getLogger("engines.trainer.setup")
    logger.setLevel(logging.INFO)
    logger.addHandler(meter)
    try:
        _train(folder / "base", folder / f"run-{ranks}", bits, meter)
    finally:
        meter.stop()
    return meter.bytes


def shares(bits: int, ranks: int, **sizes: Any) -> list[int]:
    """A rank's bytes of each block, as the run's own code lays them out."""
    model = _empty_llama(**sizes).requires_grad_(False)
    quantised.replace_layers(model, bits, excluded=())
    return [share.nbytes for share in QuantisedShards(model, World(torch.device("meta"), size=ranks), None).shares]


def computed_rows(bits: int) -> Iterator[list[str]]:
    for ranks in (*_RANKS, 8):
        blocks = shares(bits, ranks, **_LLAMA_70B)
        gathered = 2 * ranks * max(blocks) if ranks > 1 else 0
        yield [str(ranks), f"{sum(blocks) / 1e9:.2f}", f"{gathered / 1e9:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="32 make 411 million parameters.")
    parser.add_argument("--bits", type=int, default=4, choices=(4, 8))
    options, rows = parser.parse_args(), []
    sizes = _MEASURED | {"num_hidden_layers": options.layers}
    # The ranks' glibc then returns each freed tensor at once, so that the readings are of live tensors.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**16)
    with tempfile.TemporaryDirectory() as name:
        _save_llama(Path(name, "tiny"), **_TINY, num_hidden_layers=1)
        _save_llama(Path(name, "base"), **sizes)
        for ranks in _RANKS:
            # Standard output is for the table.
            with redirect_stdout(sys.stderr):
                results = on_ranks(ranks, measure, Path(name), ranks, options.bits, timeout=600)
            most = {"share": sum(shares(options.bits, ranks, **sizes))}
            most |= {key: max(result[key] for result in results) for key in results[0]}
            rows.append([str(ranks), *(f"{count / 1e6:.0f}" for count in most.values())])
    print_table(["ranks", *(f"{key}, MB" for key in most)], rows)
    print("\nComputed for Llama 3 70B:\n")
    print_table(["ranks", "share, GB", "two gathered blocks, GB"], computed_rows(options.bits))


if __name__ == "__main__":
    main()
