"""The memory that each further token of a long document takes on a CPU, with gradient checkpointing.

    python -m benchmarks.long_documents [--tokens 16384 49152] [--variants tiled untiled]

A two-layer Llama with a hidden size of 128 and an MLP of 2,048 trains for one step on one document, in fp32.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import on_fresh_ranks, print_table
from benchmarks.pairs import as_words

TOKENS = (16_384, 49_152)
VARIANTS = ("tiled", "untiled")

_SIZES = {"hidden_size": 128, "intermediate_size": 2048, "num_attention_heads": 2, "num_key_value_heads": 2}


def table(tokens: Sequence[int] = TOKENS, variants: Sequence[str] = VARIANTS) -> None:
    columns = ["MLP", *(f"Peak at {count:,} tokens" for count in tokens), "For each further token"]
    print_table(columns, (_row(variant, tokens) for variant in variants))


def _row(variant: str, tokens: Sequence[int]) -> list[str]:
    peaks = [on_fresh_ranks(1, _peak_bytes, count, variant)[0] for count in tokens]
    slope = (peaks[-1] - peaks[0]) / (tokens[-1] - tokens[0])
    return [variant.capitalize(), *(f"{peak / 1e6:,.0f} MB" for peak in peaks), f"{slope / 1e3:.1f} kB"]


def _peak_bytes(tokens: int, variant: str) -> int:
    """The resident memory of a process that runs the job."""
    # The job sets this too, but here torch, which reads it, is imported first.
    os.environ.update(THP_MEM_ALLOC_ENABLE="1", CUDA_VISIBLE_DEVICES="")
    from engines.kernels.tiling.mlps import TILE_TOKENS
    from finetune import cli
    from tests.support import tiny

    if variant == "untiled":
        TILE_TOKENS["cpu"] = tokens
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # The tokenizer has a token for each byte, and adds one at the end.
        (folder / "document.jsonl").write_text(json.dumps({"text": ("A long document. " * tokens)[: tokens - 1]}))
        flags = {
            "model_name_or_path": tiny.save_causal_lm(folder / "model", max_position_embeddings=tokens, **_SIZES),
            "train_file": folder / "document.jsonl",
            "cache_dir": folder / "cache",
            "output_dir": folder / "run",
            "max_length": tokens,
            "gradient_checkpointing": True,
            "bf16": False,
            "max_steps": 1,
            "global_batch_size": 1,
            "save_steps": 0,
            "sample_answers": 0,
        }
        assert cli.main(as_words("clm", flags)) == 0
        results = json.loads((folder / "run/all_results.json").read_text())
    assert results["train_tokens"] == tokens
    return int(results["peak_memory_bytes"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs=2, default=TOKENS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    options = parser.parse_args()
    table(options.tokens, options.variants)


if __name__ == "__main__":
    main()
