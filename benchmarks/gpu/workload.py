"""Models of real sizes with random weights, and documents for them."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

from benchmarks.gpu.folder import KitFolder

Rows = list[dict[str, Any]]

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_QWEN = {"model_type": "qwen2", "vocab_size": 151_936, "tie_word_embeddings": True}
_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "tie_word_embeddings": False}
_SIZES = {
    "0.5B": (_QWEN, (896, 4864, 24, 14, 2)),
    "1.5B": (_QWEN, (1536, 8960, 28, 12, 2)),
    "3B": (_QWEN, (2048, 11008, 36, 16, 2)),
    "8B": (_LLAMA, (4096, 14336, 32, 32, 8)),
}
"""The sizes of Qwen2.5 and of Llama 3."""
_TINY = (64, 64, 2, 2, 1)


def is_pair(row: Mapping[str, Any]) -> bool:
    return "prompt_ids" in row


def tokens_of(row: Mapping[str, Any]) -> int:
    """A pair's prompt counts once, however often a trainer computes it."""
    return sum(len(ids) for name, ids in row.items() if name.endswith("_ids"))


@dataclass(frozen=True)
class Workload:
    """With `tiny`, every model is tiny and the documents are short, for a rehearsal on a CPU."""

    kit: KitFolder
    scratch: Path
    tiny: bool

    @property
    def device(self) -> str:
        return "cpu" if self.tiny else "cuda"

    @property
    def max_length(self) -> int:
        return 16 if self.tiny else 1024

    def tokenizer(self) -> Any:
        import transformers

        return transformers.AutoTokenizer.from_pretrained(self.kit.tokenizer)

    def config(self, size: str) -> Any:
        import transformers

        family, sizes = _SIZES[size]
        if self.tiny:
            family, sizes = family | {"vocab_size": len(self.tokenizer())}, _TINY
        fields: dict[str, Any] = family | dict(zip(_FIELDS, sizes, strict=True))
        return transformers.AutoConfig.for_model(**fields, max_position_embeddings=2**20)

    def model_folder(self, size: str) -> Path:
        """Made by the first case that needs it. All set-ups load these files, so that losses can be compared."""
        import torch
        import transformers

        folder, unfinished = self.scratch / size, self.scratch / f"{size}.unfinished"
        if not folder.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            torch.manual_seed(0)
            with torch.device(self.device):
                model = transformers.AutoModelForCausalLM.from_config(self.config(size), dtype=torch.bfloat16)
            model.save_pretrained(unfinished, max_shard_size="2GB")
            self.tokenizer().save_pretrained(unfinished)
            unfinished.rename(folder)
        return folder

    def pairs(self, count: int) -> Rows:
        """The same documents, each as a prompt of half its tokens and two answers, of which either may be longer."""
        pairs = []
        for number, document in enumerate(self.documents(count)):
            ids = document["input_ids"]
            prompt = len(ids) // 2
            first = prompt + (len(ids) - prompt) * (4 + number % 3) // 10
            pairs.append({"prompt_ids": ids[:prompt], "chosen_ids": ids[prompt:first], "rejected_ids": ids[first:]})
        return pairs

    def documents(self, count: int, max_length: int | None = None) -> Rows:
        """Dolly's text, with every token trained. Lengths vary, as they do in real data, from 3/4 of the longest."""
        rows = json.loads(self.kit.dolly.read_bytes())[: count if self.tiny else None]
        texts = ["\n".join(row[key] for key in ("instruction", "context", "response")) for row in rows]
        stream = cycle([token for ids in self.tokenizer()(texts)["input_ids"] for token in ids])
        longest = max_length or self.max_length
        lengths = [longest - number * 37 % (longest // 4 + 1) for number in range(count)]
        documents = [[next(stream) for _ in range(length)] for length in lengths]
        return [{"input_ids": ids, "labels": ids} for ids in documents]
