"""What an evaluation generates: the prompts of a dataset, their batches, and the scores of the completions."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from engines.data.dataset import Data
from engines.errors import UsageError
from engines.models.transformers_adapter import inner_model
from engines.objectives.generation.decoding import Decoder
from engines.objectives.generation.metrics import ScoredText, TextMetric, TextMetrics
from engines.objectives.generation.options import GenerationOptions
from engines.settings import PARALLEL_SIZES, Settings

logger = logging.getLogger(__name__)

_BATCH_SIZE = 32
_MICRO_BATCH_TOKENS = 4096
# A token's keys and values take far less memory than its activations do in training.
_CACHED_PER_TRAINED_TOKEN = 4

SplitExample = Callable[[Any], tuple[Sequence[int], Sequence[int] | str] | None]
"""Returns an example's prompt and its expected answer, as ids or as text. None if it has no answer."""


class Prompt(NamedTuple):
    ids: list[int]
    reference: Sequence[int] | str
    example: int


@dataclass(frozen=True)
class Generation:
    """How an objective's examples are answered and scored, if the user asks for that."""

    options: GenerationOptions
    settings: Settings
    tokenizer: Any
    split: SplitExample
    metrics: TextMetrics
    latest_answers: list[str] = field(default_factory=list, compare=False)
    """Those of the set that was evaluated last, in its order. A run ends with its test set."""

    @classmethod
    def of(
        cls,
        options: GenerationOptions,
        settings: Settings,
        tokenizer: Any,
        *,
        split: SplitExample,
        metrics: Sequence[TextMetric],
    ) -> Self | None:
        """None without `--predict_with_generate`. It needs no data or weights, so call it before they load."""
        if not options.predict_with_generate:
            return None
        for name in PARALLEL_SIZES:
            if getattr(settings, name) > 1:
                raise UsageError(
                    f"--predict_with_generate needs every rank to run the complete model on examples of its own, and "
                    f"--{name} is set. Shard the model with --deepspeed zero3 in its place, or generate afterwards, "
                    "in a run with --do_train false."
                )
        return cls(options, settings, tokenizer, split, TextMetrics(metrics))

    def metric_names(self) -> list[str]:
        return [*self.metrics.names, "gen_len", "gen_samples"]

    def check(self, model: nn.Module, sets: Mapping[str, Data]) -> None:
        """Refuse what would otherwise fail only at the first evaluation. `sets` are by their metrics' prefixes."""
        inner = inner_model(model)
        if inner is None or not inner.can_generate():
            raise UsageError(f"--predict_with_generate: {type(inner or model).__name__} cannot generate. Leave it out.")
        if not sets:
            raise UsageError("--predict_with_generate needs validation or test data. Pass --validation_file.")
        for prefix, data in sets.items():
            name, count = "test" if prefix.startswith("test") else "validation", sum(1 for _ in self._prompts(data))
            if not count:
                raise UsageError(
                    f"--predict_with_generate needs examples with a prompt and an answer, and the {name} data has "
                    "none: all of its tokens are trained, as in plain text or with --train_on_prompt. Leave it out."
                )
            if count < len(data):
                logger.warning(
                    "Only %s of the %s %s examples have a prompt and an answer. Nothing is generated for the others.",
                    *(f"{count:,}", f"{len(data):,}", name),
                )

    def batches(self, model: nn.Module, data: Data) -> "Batches":
        prompts = list(self._prompts(data))
        inner, options = inner_model(model), self.options
        length = options.generation_max_length or 2 * max(self._length(prompt.reference) for prompt in prompts)
        beams = options.generation_num_beams or inner.generation_config.num_beams or 1
        keywords = {
            # As in the Trainer, an encoder-decoder's length counts the token that starts its decoder.
            "max_new_tokens": length - 1 if inner.config.is_encoder_decoder else length,
            "num_beams": beams,
            "do_sample": False,
            # Each batch has another shape.
            "disable_compile": True,
        }
        tokens = _CACHED_PER_TRAINED_TOKEN * (self.settings.max_tokens_per_microbatch or _MICRO_BATCH_TOKENS) // beams
        examples = self.settings.per_device_eval_batch_size or _BATCH_SIZE
        return Batches(self, Decoder(model, self.tokenizer, keywords), prompts, examples, tokens)

    def _prompts(self, data: Data) -> Iterator[Prompt]:
        for index in range(len(data)):
            if (parts := self.split(data.read(index, self.settings.seed, epoch=0))) is not None:
                yield Prompt(list(map(int, parts[0])), parts[1], index)

    def _length(self, reference: Sequence[int] | str) -> int:
        ids = self.tokenizer.encode(reference, verbose=False) if isinstance(reference, str) else reference
        return max(len(ids), 1)


class Answer(NamedTuple):
    example: int
    text: ScoredText
    tokens: int


class Batches:
    """A dataset's prompts in batches that do not depend on the number of ranks, so neither does their rounding."""

    def __init__(
        self, generation: Generation, decoder: Decoder, prompts: Sequence[Prompt], examples: int, tokens: int
    ) -> None:
        self._generation, self._decoder = generation, decoder
        self._groups: list[list[list[Prompt]]] = []
        # Longest first, so that little is padding, and a lack of memory shows at once.
        ordered = sorted(prompts, key=lambda prompt: -len(prompt.ids))
        for key, alike in itertools.groupby(ordered, key=lambda prompt: decoder.batch_key(prompt.ids)):
            batches = []
            for first in alike:
                size = 1 if key.runs_alone else min(examples, tokens // (len(first.ids) + key.max_new_tokens))
                batches.append([first, *itertools.islice(alike, max(size - 1, 0))])  # noqa: B031 - it is read once
            self._groups.append(batches)

    def rounds(self, ranks: int) -> Iterator[list[list[Prompt]]]:
        """Yield at most one batch for each rank.

        A round's batches have one length limit. Under ZeRO-3 a rank keeps running its model until all have finished,
        and must not run past the model's last position.
        """
        for batches in self._groups:
            for start in range(0, len(batches), ranks):
                yield batches[start : start + ranks]

    def answer(self, batch: Sequence[Prompt], device: torch.device, *, in_lockstep: bool) -> list[Answer]:
        """Generate and score a batch. With `in_lockstep` it is collective."""
        completions = self._decoder.generate([prompt.ids for prompt in batch], device, synced_gpus=in_lockstep)
        score = self._generation.metrics.of_example
        return [
            Answer(prompt.example, score(self._text(ids), self._text(prompt.reference)), len(ids) + is_finished)
            for prompt, (ids, is_finished) in zip(batch, completions, strict=True)
        ]

    def _text(self, answer: Sequence[int] | str) -> str:
        if isinstance(answer, str):
            return answer
        ids = self._decoder.before_stop(map(int, answer))
        return self._generation.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
