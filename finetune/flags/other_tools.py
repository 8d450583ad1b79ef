"""Recognising a config file that was written for another fine-tuning tool."""

import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Literal

Tool = Literal["axolotl", "llama-factory", "handbook", "trl"]

TOOL_NAMES: dict[Tool, str] = {
    "axolotl": "Axolotl",
    "llama-factory": "LLaMA-Factory",
    "handbook": "the alignment handbook",
    "trl": "TRL",
}

# Each tool has these keys, and neither a job nor the tools below it do.
_OWN_KEYS: dict[Tool, tuple[str, ...]] = {
    "axolotl": ("base_model", "sequence_len", "micro_batch_size"),
    "llama-factory": ("stage", "finetuning_type", "cutoff_len", "lora_target"),
    "handbook": ("dataset_mixer", "dataset_mixture"),
    "trl": (
        *("dataset_config", "dataset_num_proc", "dataset_kwargs", "packing_strategy", "eval_packing"),
        *("chat_template_path", "max_prompt_length", "test_split_size", "accelerate_config", "num_processes"),
    ),
}


def tool_of(keys: Collection[str]) -> Tool | None:
    """A config for TRL may have no key that shows it."""
    return next((tool for tool, own in _OWN_KEYS.items() if any(key in keys for key in own)), None)


def convert_advice(path: Path, keys: Collection[str]) -> str | None:
    """What to tell a user whose `--config` is refused, if the file is another tool's."""
    if (tool := tool_of(keys)) is None:
        return None
    return f"{path} looks like a config for {TOOL_NAMES[tool]}. Translate it: finetune convert {shlex.quote(str(path))}"
