"""`finetune plan` against the memory of real runs, on CPU ranks.

    python -m benchmarks.planning --text_file FILE

FILE is plain text, such as WikiText-2's, which gives examples of full length.
"""

import argparse
import gc
import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import on_fresh_ranks, print_table
from benchmarks.pairs import as_words

_SMALL, _MEDIUM = "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"
_LARGE = {"hidden_size": 1280, "intermediate_size": 4096, "num_hidden_layers": 20, "num_attention_heads": 20}
_BUCKET = 50_000_000
_QLORA = {"use_peft": True, "load_in_4bit": True}


def cases(large: Path) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """A name, the ranks and the flags. Each rank has two micro-batches per step."""
    yield "pythia-14m", 2, {"model_name_or_path": _SMALL, "max_length": 2048}
    yield "pythia-14m", 2, {"model_name_or_path": _SMALL, "max_length": 128, "deepspeed": "zero3", "bf16": True}
    medium = {"model_name_or_path": _MEDIUM, "max_length": 384}
    yield "SmolLM2-135M", 1, medium | {"deepspeed": "zero2"}
    yield "SmolLM2-135M", 2, medium | {"deepspeed": "zero1", "gradient_checkpointing": True}
    yield "SmolLM2-135M", 1, medium | _QLORA
    for more in ({"deepspeed": "zero2"}, {"deepspeed": "zero3"}):
        yield "Llama, 509M", 2, {"model_name_or_path": large, "max_length": 32} | more
    yield "Llama, 509M", 1, {"model_name_or_path": large, "max_length": 192, "use_peft": True}


def planned(ranks: int, flags: Mapping[str, Any], job: str = "clm") -> dict[str, Any]:
    """The plan's row for exactly the layout that the flags name."""
    from finetune.commands.plan import command, output

    hardware = {"devices": ranks} if "device_memory" in flags else {"devices": ranks, "device_type": "cpu"}
    planner, _ = command.planner_for(as_words(job, {**hardware, **flags}))
    return output.candidate_record(planner.as_given(), planner.hardware)


def measured(flags: Mapping[str, Any]) -> dict[str, int]:
    """On each rank. The state is all the tensors that exist between the last step's two micro-batches."""
    # The command sets this, but only in time if torch has not been imported.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from engines.backends.base import Step
    from finetune import cli

    states, seed_dropout = [], Step.seed_dropout

    def before_a_micro_batch(step: Step, *arguments: Any) -> None:
        if step.number == 1 and arguments[1] == 1:
            states.append(_tensor_bytes())
        seed_dropout(step, *arguments)

    with mock.patch.object(Step, "seed_dropout", before_a_micro_batch):
        assert cli.main(as_words("clm", {**flags, "max_steps": 2, "sample_answers": 0})) == 0
    results = json.loads(Path(flags["output_dir"], "all_results.json").read_text())
    checkpoint = sum(path.stat().st_size for path in Path(flags["output_dir"], "checkpoint-2").rglob("*.safetensors"))
    return {"state": states[0], "peak": results["peak_memory_bytes"], "checkpoint": checkpoint}


def _tensor_bytes() -> int:
    import torch

    # gloo's thread lets go of a reduced bucket only a moment after the reduction has returned.
    time.sleep(0.5)
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and not each.is_meta]
    # ZeRO-1 holds on to its bucket between micro-batches, and the plan has that under "other".
    tensors = [tensor for tensor in tensors if tensor.shape != (_BUCKET,)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    return sum(
        {storage.data_ptr(): storage.nbytes() for storage in map(torch.Tensor.untyped_storage, tensors)}.values()
    )


def _save_large(folder: Path) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(_MEDIUM)
    config = transformers.LlamaConfig(**_LARGE, vocab_size=len(tokenizer), tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _rows(text_file: Path, large: Path) -> Iterator[list[str]]:
    for name, ranks, own in cases(large):
        flags = {"bf16": False, **own, "train_file": text_file, "global_batch_size": 2 * ranks, "save_steps": 0}
        flags["max_tokens_per_microbatch"] = flags["max_length"]
        with tempfile.TemporaryDirectory() as folder:
            real = max(on_fresh_ranks(ranks, measured, flags | {"output_dir": folder}), key=lambda rank: rank["state"])
        plan = planned(ranks, flags)
        shown = [own.get("deepspeed", "no ZeRO"), *(f"`--{flag}`" for flag, value in own.items() if value is True)]
        cells = (f"{plan[k] / 1e9:.3f}, {real[k] / 1e9:.3f} ({plan[k] / real[k] - 1:+.0%})" for k in ("state", "peak"))
        rank_count = "1 rank" if ranks == 1 else f"{ranks} ranks"
        yield [name, ", ".join([rank_count, *shown]), str(own["max_length"]), *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text_file", required=True, type=Path)
    text_file = parser.parse_args().text_file
    with tempfile.TemporaryDirectory() as large:
        on_fresh_ranks(1, _save_large, Path(large))
        columns = ("Model", "Layout", "Tokens per micro-batch", "State in GB: plan, run", "Peak in GB: plan, run")
        print_table(columns, _rows(text_file, Path(large)))


if __name__ == "__main__":
    main()
