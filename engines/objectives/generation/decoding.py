"""Batched calls of a transformers model's `generate`, in which no prompt changes another's completion."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from engines.kernels.attention.sdpa import without_cudnn
from engines.models.rope_config import position_limit
from engines.models.transformers_adapter import inner_model
from engines.objectives.rope import LengthDependentRope


class Completion(NamedTuple):
    ids: list[int]
    """Without the stop token."""
    is_finished: bool
    """Whether it ended on a stop token, and not at a length limit."""


class BatchKey(NamedTuple):
    """Only prompts with equal keys may share a batch."""

    max_new_tokens: int
    """Lower for a prompt near the model's length limit."""
    runs_alone: bool
    """RoPE that depends on the length follows a batch's longest row, which would change the other completions."""


class Decoder:
    """For decoder-only and encoder-decoder models.

    `generate_kwargs` override the model's own generation config, and must have `max_new_tokens`.
    """

    def __init__(self, model: Any, tokenizer: Any, generate_kwargs: Mapping[str, Any]) -> None:
        self._model = inner_model(model)
        self.is_encoder_decoder = self._model.config.is_encoder_decoder
        self._limit = position_limit(self._model.config)
        self._rope = LengthDependentRope(self._model)
        own = self._model.generation_config.eos_token_id
        stops = [*(own if isinstance(own, list | tuple) else [own]), tokenizer.eos_token_id]
        self.stops = list(dict.fromkeys(stop for stop in stops if stop is not None))
        self._kwargs = {
            **generate_kwargs,
            "eos_token_id": self.stops or None,
            # It only fills the rows that have finished.
            "pad_token_id": self.stops[0] if self.stops else 0,
            "max_length": None,
            "num_return_sequences": 1,
            "return_dict_in_generate": False,
            "use_cache": True,
        }

    def batch_key(self, prompt: Sequence[int]) -> BatchKey:
        start, wanted = 1 if self.is_encoder_decoder else len(prompt), self._kwargs["max_new_tokens"]
        new_tokens = wanted if self._limit is None else min(wanted, self._limit - start)
        longest = max(len(prompt), start + new_tokens)
        return BatchKey(new_tokens, runs_alone=self._rope.limit is not None and longest > self._rope.limit)

    def generate(self, prompts: Sequence[Sequence[int]], device: torch.device, **keywords: Any) -> list[Completion]:
        """Complete one batch. `keywords` are further arguments of `generate`."""
        longest = max(map(len, prompts))
        # A repetition penalty sees masked tokens too, so a row is padded with a token that it has anyway.
        ids = torch.tensor([self._padded(prompt, prompt[0], longest) for prompt in prompts], device=device)
        mask = torch.tensor([self._padded([1] * len(prompt), 0, longest) for prompt in prompts], device=device)
        keywords = self._kwargs | {"max_new_tokens": self.batch_key(prompts[0]).max_new_tokens} | keywords
        with self._rope.applied(), without_cudnn():
            output = self._model.generate(input_ids=ids, attention_mask=mask, **keywords)
        completions = []
        # An encoder-decoder's output starts with the decoder's start token, which for BART is the stop token.
        for row in output[:, 1 if self.is_encoder_decoder else longest :].tolist():
            kept = self.before_stop(row)
            completions.append(Completion(kept, is_finished=len(kept) < len(row)))
        return completions

    def before_stop(self, ids: Iterable[int]) -> list[int]:
        return list(itertools.takewhile(lambda token: token not in self.stops, ids))

    def _padded(self, row: Sequence[int], value: int, length: int) -> list[int]:
        """A decoder continues from the right, and an encoder may count its positions from the left."""
        padding = [value] * (length - len(row))
        return [*row, *padding] if self.is_encoder_decoder else [*padding, *row]
