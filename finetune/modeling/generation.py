"""Text generation from tokenised prompts."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TextStreamer

from engines.config.precision import has_bf16, has_fp16
from engines.distributed.world import one_device
from engines.models.loading import load_model
from engines.objectives.generation.decoding import Decoder
from engines.system.terminal import printable
from finetune.inputs.cache.workers import batched
from finetune.modeling.causal_lm import causal_lm_source
from finetune.modeling.options import ModelOptions
from finetune.modeling.seq2seq import seq2seq_source


class GeneratedText(NamedTuple):
    text: str
    is_finished: bool
    """Whether it ended on a stop token, and not at a length limit."""


class TextGenerator:
    """For decoder-only and encoder-decoder models. `generate_kwargs` override the model's own generation config."""

    def __init__(self, model: Any, tokenizer: Any, generate_kwargs: Mapping[str, Any]) -> None:
        self._tokenizer, self._device = tokenizer, model.device
        self._decoder = Decoder(model, tokenizer, generate_kwargs)
        self._beams = generate_kwargs.get("num_beams") or model.generation_config.num_beams or 1

    def complete(self, prompts: Iterable[list[int]], batch_size: int) -> Iterator[GeneratedText]:
        """Yield completions in order. A prompt near the length limit gets its own batch, so it shortens no others."""
        for key, alike in itertools.groupby(prompts, key=self._decoder.batch_key):
            for batch in batched(alike, 1 if key.runs_alone else batch_size):
                yield from self._generate(batch)

    def stream(self, prompt: list[int]) -> GeneratedText:
        """Print the completion as it is generated, or at the end of a beam search, which alone decides it."""
        streamer = _Streamer(self._tokenizer, self._decoder)
        (completion,) = self._generate([prompt], streamer if self._beams == 1 else None)
        if self._beams > 1:
            streamer.on_finalized_text(completion.text, stream_end=True)
        return completion

    def _generate(self, prompts: list[list[int]], streamer: TextStreamer | None = None) -> Iterator[GeneratedText]:
        for ids, is_finished in self._decoder.generate(prompts, self._device, streamer=streamer):
            yield GeneratedText(self._tokenizer.decode(ids, **_decode_kwargs(self._decoder)), is_finished)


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
    if config.is_encoder_decoder:
        source = seq2seq_source(options, config, tokenizer)
    else:
        source = causal_lm_source(options, config, tokenizer, ())
    model = load_model(source, device, dtype or (None if is_supported else torch.float32), bits)
    return TextGenerator(model, tokenizer, generate_kwargs)


def _decode_kwargs(decoder: Decoder) -> dict[str, bool]:
    """A causal LM's special tokens, such as those around a tool call, are shown. BART's only start its output."""
    return {"skip_special_tokens": decoder.is_encoder_decoder, "clean_up_tokenization_spaces": False}


class _Streamer(TextStreamer):
    """Does not print the stop token."""

    def __init__(self, tokenizer: Any, decoder: Decoder) -> None:
        super().__init__(tokenizer, skip_prompt=True, **_decode_kwargs(decoder))
        self._stops = decoder.stops

    def put(self, value: Tensor) -> None:
        is_prompt = value.ndim > 1
        if is_prompt or value.item() not in self._stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text) if sys.stdout.isatty() else text, stream_end)
