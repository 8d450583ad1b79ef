"""Peak memory and time of `finetune export --merge`, against peft's merge: `python -m benchmarks.merging`."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.harness import on_fresh_ranks, print_table
from engines.system.memory import peak_memory_bytes
from finetune.commands.export import command
from tests.support.tiny import byte_tokenizer


def make(folder: Path, layers: int) -> int:
    """Save a Llama of TinyLlama's sizes in bf16 and an adapter on all its linear layers. Returns the model's bytes."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=layers, **sizes), dtype=torch.bfloat16)
    # The values change neither memory nor time, and drawing them would take longer than the merge.
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(0.01)
    model.save_pretrained(folder / "base")
    byte_tokenizer().save_pretrained(folder / "base")
    size = sum(parameter.nbytes for parameter in model.parameters())
    model.name_or_path = str(folder / "base")
    config = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(folder / "adapter")
    return size


def with_export(folder: Path, out: str) -> None:
    command.main([str(folder / "adapter"), "--merge", "--output_dir", out])


def with_gguf(folder: Path, out: str) -> None:
    command.main([str(folder / "adapter"), "--format", "gguf", "--output_dir", out])


def with_peft(folder: Path, out: str) -> None:
    base = AutoModelForCausalLM.from_pretrained(folder / "base")
    PeftModel.from_pretrained(base, folder / "adapter").merge_and_unload().save_pretrained(out)


def measure(merge: Callable[[Path, str], None], folder: Path) -> tuple[int, int, float]:
    """The peak memory before and after, and the seconds between."""
    before, started = peak_memory_bytes(torch.device("cpu")), time.perf_counter()
    with tempfile.TemporaryDirectory(dir=folder) as out:
        merge(folder, out)
        return before, peak_memory_bytes(torch.device("cpu")), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=22, help="22 make 1.1 billion parameters.")
    with tempfile.TemporaryDirectory() as name:
        (size,) = on_fresh_ranks(1, make, Path(name), parser.parse_args().layers)
        rows = []
        for title, merge in (
            ("finetune export --merge", with_export),
            ("finetune export --format gguf", with_gguf),
            ("peft's merge_and_unload", with_peft),
        ):
            ((before, peak, seconds),) = on_fresh_ranks(1, measure, merge, Path(name))
            rows.append([title, *(f"{n / 1e9:.2f}" for n in (size, peak, peak - before)), f"{seconds:.0f}"])
    print_table(["merge", "model, GB", "peak memory, GB", "above the imports, GB", "seconds"], rows)


if __name__ == "__main__":
    main()
