"""Text generation from tokenised prompts."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TextStreamer

from engines.config.precision import has_bf16, has_fp16
from engines.distributed.world import one_device
from engines.models.loading import load_model
from engines.models.rope_config import is_dynamic, position_limit
from engines.models.transformers_adapter import inner_model
from engines.objectives.rope import LengthDependentRope
from engines.system.terminal import printable
from finetune.inputs.cache.workers import batched
from finetune.modeling.causal_lm import causal_lm_source
from finetune.modeling.loading import eos_token_ids
from finetune.modeling.options import ModelOptions


class GeneratedText(NamedTuple):
    text: str
    is_finished: bool
    """Whether it ended on a stop token, and not at a length limit."""


class TextGenerator:
    """`generate_kwargs` override the model's own generation config. `limit` is the model's number of positions."""

    def __init__(self, model: Any, tokenizer: Any, generate_kwargs: Mapping[str, Any], limit: int | None) -> None:
        self._model, self._tokenizer, self._limit = model, tokenizer, limit
        self._rope = LengthDependentRope(inner_model(model) if is_dynamic(model.config) else None)
        stops = [*eos_token_ids(model.generation_config), tokenizer.eos_token_id]
        self._stops = list(dict.fromkeys(stop for stop in stops if stop is not None))
        # Padding is masked before the prompt and dropped after the completion, so any token will do.
        self._pad = self._stops[0] if self._stops else 0
        self._kwargs = {
            **generate_kwargs,
            "eos_token_id": self._stops or None,
            "pad_token_id": self._pad,
            "use_cache": True,
        }

    def complete(self, prompts: Iterable[list[int]], batch_size: int) -> Iterator[GeneratedText]:
        """Yield completions in order. A prompt near the length limit gets its own batch, so it shortens no others."""
        for _, alike in itertools.groupby(prompts, key=self._max_new_tokens):
            for changes_rope, group in itertools.groupby(alike, key=self._may_change_rope):
                for batch in batched(group, 1 if changes_rope else batch_size):
                    yield from self._generate(batch)

    def stream(self, prompt: list[int]) -> GeneratedText:
        """Print the completion as it is generated."""
        (completion,) = self._generate([prompt], _Streamer(self._tokenizer, self._stops))
        return completion

    def _max_new_tokens(self, prompt: list[int]) -> int:
        wanted = self._kwargs["max_new_tokens"]
        return wanted if self._limit is None else min(wanted, self._limit - len(prompt))

    def _may_change_rope(self, prompt: list[int]) -> bool:
        """Dynamic scaling follows a batch's longest row, which would change the completions of the others."""
        return self._rope.limit is not None and len(prompt) + self._max_new_tokens(prompt) > self._rope.limit

    def _generate(self, prompts: list[list[int]], streamer: TextStreamer | None = None) -> Iterator[GeneratedText]:
        longest, device = max(map(len, prompts)), self._model.device
        ids = torch.tensor([[self._pad] * (longest - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        generate_kwargs = self._kwargs | {"max_new_tokens": self._max_new_tokens(prompts[0])}
        with self._rope.applied():
            output = self._model.generate(input_ids=ids, attention_mask=mask, streamer=streamer, **generate_kwargs)
        for row in output[:, longest:].tolist():
            before_stop = list(itertools.takewhile(lambda token: token not in self._stops, row))
            text = self._tokenizer.decode(before_stop, clean_up_tokenization_spaces=False)
            yield GeneratedText(text, is_finished=len(before_stop) < len(row))


def load_generator(
    options: ModelOptions,
    config: Any,
    tokenizer: Any,
    generate_kwargs: Mapping[str, Any],
    dtype: torch.dtype | None = None,
    bits: int | None = None,
) -> TextGenerator:
    """Load the model, by default in its stored dtype, or in fp32 if the device does not support that dtype."""
    device = one_device().device
    is_supported = {torch.bfloat16: has_bf16(device), torch.float16: has_fp16(device)}.get(config.dtype, True)
    source = causal_lm_source(options, config, tokenizer, ())
    model = load_model(source, device, dtype or (None if is_supported else torch.float32), bits)
    return TextGenerator(model, tokenizer, generate_kwargs, position_limit(config))


class _Streamer(TextStreamer):
    """Skips only the stop token. Other special tokens, such as those around a tool call, are printed."""

    def __init__(self, tokenizer: Any, stops: Sequence[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self._stops = stops

    def put(self, value: Tensor) -> None:
        is_prompt = value.ndim > 1
        if is_prompt or value.item() not in self._stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text) if sys.stdout.isatty() else text, stream_end)
