"""A language model's answers to prompts that are already tokens."""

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
from engines.system.terminal import printable
from finetune.inputs.cache.workers import batched
from finetune.modeling.causal_lm import causal_lm_source
from finetune.modeling.loading import position_limit
from finetune.modeling.options import ModelOptions


class Answer(NamedTuple):
    text: str
    is_whole: bool
    """Whether the model ended it, and not a limit on its length."""


class TextGenerator:
    """`choices` override the model's own generation config. `limit` is the model's number of positions."""

    def __init__(self, model: Any, tokenizer: Any, choices: Mapping[str, Any], limit: int | None) -> None:
        self._model, self._tokenizer, self._limit = model, tokenizer, limit
        own = model.generation_config.eos_token_id
        stops = [*([own] if isinstance(own, int) else own or ()), tokenizer.eos_token_id]
        self._stops = list(dict.fromkeys(stop for stop in stops if stop is not None))
        # Padding is masked before an answer and cut off after it, so any token will do.
        self._pad = self._stops[0] if self._stops else 0
        self._choices = {**choices, "eos_token_id": self._stops or None, "pad_token_id": self._pad, "use_cache": True}

    def answers(self, prompts: Iterable[list[int]], batch_size: int) -> Iterator[Answer]:
        """In order. A prompt that leaves less room than the others is kept apart, so that it cuts none of theirs."""
        for _, alike in itertools.groupby(prompts, key=self._room):
            for batch in batched(alike, batch_size):
                yield from self._generate(batch)

    def streamed(self, prompt: list[int]) -> Answer:
        """Print the answer as it grows."""
        (answer,) = self._generate([prompt], _Streamer(self._tokenizer, self._stops))
        return answer

    def _room(self, prompt: list[int]) -> int:
        wanted = self._choices["max_new_tokens"]
        return wanted if self._limit is None else min(wanted, self._limit - len(prompt))

    def _generate(self, prompts: list[list[int]], streamer: TextStreamer | None = None) -> Iterator[Answer]:
        width, device = max(map(len, prompts)), self._model.device
        ids = torch.tensor([[self._pad] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        choices = self._choices | {"max_new_tokens": self._room(prompts[0])}
        output = self._model.generate(input_ids=ids, attention_mask=mask, streamer=streamer, **choices)
        for row in output[:, width:].tolist():
            before_stop = list(itertools.takewhile(lambda token: token not in self._stops, row))
            text = self._tokenizer.decode(before_stop, clean_up_tokenization_spaces=False)
            yield Answer(text, is_whole=len(before_stop) < len(row))


def load_generator(
    options: ModelOptions,
    config: Any,
    tokenizer: Any,
    choices: Mapping[str, Any],
    dtype: torch.dtype | None = None,
    bits: int | None = None,
) -> TextGenerator:
    """By default in the stored dtype, or in fp32 on a device with no instructions for that."""
    device = one_device().device
    is_fast = {torch.bfloat16: has_bf16(device), torch.float16: has_fp16(device)}.get(config.dtype, True)
    source = causal_lm_source(options, config, tokenizer, ())
    model = load_model(source, device, dtype or (None if is_fast else torch.float32), bits)
    return TextGenerator(model, tokenizer, choices, position_limit(config))


class _Streamer(TextStreamer):
    """Leaves out the stop token alone: other special tokens, such as those around a tool call, are printed."""

    def __init__(self, tokenizer: Any, stops: Sequence[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self._stops = stops

    def put(self, value: Tensor) -> None:
        is_prompt = value.ndim > 1
        if is_prompt or value.item() not in self._stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text) if sys.stdout.isatty() else text, stream_end)
