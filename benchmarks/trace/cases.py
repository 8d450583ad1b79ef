"""What to trace: a model's sizes, a layout, and the shape of a step."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self


def _sizes(model_type: str, vocabulary: int, hidden: int, intermediate: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


def _decoder(key_value_heads: int, *, is_tied: bool = True) -> dict[str, Any]:
    return {"num_key_value_heads": key_value_heads, "tie_word_embeddings": is_tied, "max_position_embeddings": 2**20}


MODELS = {
    "tiny": _sizes("llama", 512, 64, 128, 2, 4) | _decoder(2),
    "135M": _sizes("llama", 49152, 576, 1536, 30, 9) | _decoder(3),
    "0.5B": _sizes("qwen2", 151936, 896, 4864, 24, 14) | _decoder(2),
    "1.5B": _sizes("qwen2", 151936, 1536, 8960, 28, 12) | _decoder(2),
    "8B": _sizes("llama", 128256, 4096, 14336, 32, 32) | _decoder(8, is_tied=False),
    "70B": _sizes("llama", 128256, 8192, 28672, 80, 64) | _decoder(8, is_tied=False),
    "bert": _sizes("bert", 30522, 768, 3072, 12, 12),
    "t5": {"model_type": "t5", "vocab_size": 32128, "d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
    | {"decoder_start_token_id": 0},
    "bart": {"model_type": "bart", "vocab_size": 50265, "d_model": 1024, "encoder_layers": 12, "decoder_layers": 12},
}
"""A tiny Llama; SmolLM2-135M, Qwen2.5-0.5B and 1.5B, Llama-3-8B and 70B, BERT-base, T5-base and BART-large."""

_OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "bert": {"job": "classify", "length": 128},
    "t5": {"job": "seq2seq"},
    "bart": {"job": "seq2seq"},
}

LAYOUTS = ("zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")
_SWITCHES = ("lora", "qlora", "gradient_checkpointing", "offload_activations", "fp16")
JOBS = ("clm", "classify", "dpo", "reward", "tag", "qa", "mlm", "seq2seq")


@dataclass(frozen=True)
class TraceCase:
    config: Mapping[str, Any]
    deepspeed: str | None = None
    ranks: int = 1
    sequence_parallel_size: int = 1
    micro_batches: int = 2
    """On each rank, in a step."""
    tokens: int = 4096
    """In a micro-batch, of which a sequence parallel rank has a slice."""
    length: int = 1024
    """The tokens of each example.

    Half of a dpo pair's are its prompt, a reward pair has two equally long texts, and a seq2seq target has a quarter.
    """
    lora: bool = False
    qlora: bool = False
    gradient_checkpointing: bool = False
    offload_activations: bool = False
    fp16: bool = False
    job: str = "clm"

    @classmethod
    def parse(cls, text: str) -> Self:
        """From words such as `1.5B,zero2,ranks=8,lora,num_hidden_layers=4`."""
        name, *words = text.split(",")
        if name not in MODELS:
            raise ValueError(f"{text}: the model must be one of {', '.join(MODELS)}")
        config, values = dict(MODELS[name]), dict(_OWN_DEFAULTS.get(name, {}))
        numbers = [field.name for field in fields(cls) if field.type is int]
        for word in words:
            key, _, value = word.partition("=")
            if word in LAYOUTS:
                values["deepspeed"] = word
            elif word in JOBS:
                values["job"] = word
            elif word in _SWITCHES:
                values[word] = True
            elif key in numbers and value.isdigit() and int(value) > 0:
                values[key] = int(value)
            elif key in config and value:
                config[key] = json.loads(value)
            else:
                known = [*LAYOUTS, *JOBS, *_SWITCHES, *(f"{setting}=" for setting in (*numbers, *config))]
                raise ValueError(f"{text}: {word!r} is none of {', '.join(known)}")
        return cls(config, **values)

    def __post_init__(self) -> None:
        if self.tokens % self.length:
            raise ValueError(f"tokens={self.tokens} must be a multiple of length={self.length}")
        if self.length % self.shortest and self.has_pairs:
            raise ValueError(f"length={self.length} must be a multiple of {self.shortest} for {self.job}")
        if self.ranks % self.sequence_parallel_size:
            raise ValueError(f"ranks={self.ranks} must be a multiple of {self.sequence_parallel_size}")
        if self.ranks > 1 and self.deepspeed is None:
            raise ValueError("DDP cannot be traced, since its reducer calls CUDA itself. Name a ZeRO stage")

    @property
    def is_classifier(self) -> bool:
        return self.job in ("classify", "reward", "tag", "qa")

    @property
    def has_adapters(self) -> bool:
        return self.lora or self.qlora

    @property
    def has_pairs(self) -> bool:
        return self.job in ("dpo", "reward")

    @property
    def shortest(self) -> int:
        """The fewest tokens that an example can have."""
        return 4 if self.job in ("dpo", "seq2seq") else 2

    def resized(self, **sizes: Any) -> Self:
        return replace(self, config={**self.config, **sizes})

    def settings(self) -> dict[str, Any]:
        """By their names both in `Settings` and as flags."""
        replicas = self.ranks // self.sequence_parallel_size
        return {
            **({"deepspeed": self.deepspeed} if self.deepspeed else {}),
            "sequence_parallel_size": self.sequence_parallel_size,
            "global_batch_size": replicas * self.micro_batches * self.tokens // self.length,
            "max_tokens_per_microbatch": self.tokens,
            "gradient_checkpointing": self.gradient_checkpointing or self.offload_activations,
            "offload_activations": self.offload_activations,
            "fp16" if self.fp16 else "bf16": True,
        }
