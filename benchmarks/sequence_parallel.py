"""How much activation memory a rank needs for each token of a long document, with and without sequence parallelism.

    python -m benchmarks.sequence_parallel --tokens 2048

A run trains on a short document and then on a long one. The figure is the growth of the peak resident memory between
the two, on the rank where it is largest, so it holds all that depends on the length, such as the exchange's buffers.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import engines
from benchmarks.harness import print_table
from engines.kernels.tiling.mlps import TILE_TOKENS
from engines.system.memory import peak_memory_bytes
from tests.support.ranks import on_ranks

_MODELS = {
    "Llama 3's proportions": {"hidden_size": 256, "intermediate_size": 896, "heads": 8, "key_heads": 2},
    "SmolLM2's, 9 heads": {"hidden_size": 288, "intermediate_size": 768, "heads": 9, "key_heads": 3},
}
_LAYERS, _VOCABULARY = 4, 512
_SHORT_FRACTION = 4
# Either every slice of both documents is tiled or none is. Otherwise a tile's fixed size would count as growth.
_TILE_BY_MODE = {"no": None, "yes": 2**30, "yes, with tiles": 128}


class _Peaks(engines.Callback):
    """Records the peak of each step."""

    def __init__(self) -> None:
        self.by_step: list[int] = []

    def on_step(self, record: Mapping[str, Any], model: nn.Module) -> None:
        self.by_step.append(peak_memory_bytes(torch.device("cpu")))
        Path("/proc/self/clear_refs").write_text("5")


def bytes_per_token(sizes: Mapping[str, int], tokens: int, tile: int | None, settings: engines.Settings) -> float:
    if tile is not None:
        TILE_TOKENS["cpu"] = tile
    config = AutoConfig.for_model(
        "llama",
        vocab_size=_VOCABULARY,
        hidden_size=sizes["hidden_size"],
        intermediate_size=sizes["intermediate_size"],
        num_hidden_layers=_LAYERS,
        num_attention_heads=sizes["heads"],
        num_key_value_heads=sizes["key_heads"],
        max_position_embeddings=tokens,
    )
    torch.manual_seed(0)
    short, peaks = tokens // _SHORT_FRACTION, _Peaks()
    # The first step makes the optimizer's state.
    rows = [{"input_ids": torch.randint(_VOCABULARY, (length,))} for length in (short, short, tokens)]
    engines.train_clm_dist(AutoModelForCausalLM.from_config(config), rows, settings, callbacks=[peaks])
    return (peaks.by_step[2] - peaks.by_step[1]) / (tokens - short)


def _rows(tokens: int, slices: list[int]) -> Iterator[list[str]]:
    for name, sizes in _MODELS.items():
        for mode, tile in _TILE_BY_MODE.items():
            complete, *sliced = (_measure(sizes, tokens, size, tile) for size in (1, *slices))
            cells = [f"{each / 1e3:.1f} kB ({each / complete:.2f})" for each in sliced]
            yield [name, mode, f"{complete / 1e3:.1f} kB", *cells]


def _measure(sizes: Mapping[str, int], tokens: int, slices: int, tile: int | None) -> float:
    # A single rank would free its gradient after each step, so that its peak had another fixed part than DDP's.
    ranks = max(slices, 2)
    with tempfile.TemporaryDirectory() as folder:
        settings = engines.Settings(
            output_dir=folder,
            sequence_parallel_size=slices,
            gradient_checkpointing=tile is not None,
            global_batch_size=1,
            num_train_epochs=1,
            shuffle=False,
            save_steps=0,
            bf16=False,
        )
        # Standard output is for the table.
        with redirect_stdout(sys.stderr):
            return max(on_ranks(ranks, bytes_per_token, sizes, tokens, tile, settings, timeout=3600))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--slices", type=int, nargs="+", default=[2, 4])
    flags = parser.parse_args()
    # The ranks' glibc then gives a freed tensor back to the system at once.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    columns = ["Model", "Gradient checkpointing", "N = 1", *(f"N = {size}" for size in flags.slices)]
    # The ranks' server prints as it starts, which must not happen within the table.
    print_table(columns, list(_rows(flags.tokens, flags.slices)))


if __name__ == "__main__":
    main()
