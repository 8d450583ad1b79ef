"""Collates prompts and their answers: packed with each prompt once, packed with it twice, or padded."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engines.data.batch import Batch, Collator
from engines.errors import UsageError
from engines.kernels.attention.packed import Documents
from engines.objectives.base import refuse_unknown_tokens
from engines.objectives.causal_lm.collator import padded_inputs
from engines.objectives.embedding_noise import Text, texts_of_inputs
from engines.objectives.preference.data import PARTNER, REFERENCE

CHOSEN, REJECTED = 0, 1
MISMATCHED = "mismatched"
NO_CUSTOM_COLLATOR = "preference training lays out its own batches. Pass no data_collator or collate_fn."

_PROMPT = 2
_NO_TOKENS = torch.empty(0, dtype=torch.int64)


class _Example(NamedTuple):
    prompt: Tensor
    answers: tuple[Tensor, Tensor]
    constants: list[float]
    """The answers' reference log-probabilities, and whether the first answer is good."""


class _Span(NamedTuple):
    """Tokens to score. They lie in a `row` from `start` on, and the hidden state at `before` predicts the first."""

    ids: Tensor
    row: int
    start: int
    before: int


@dataclass(frozen=True)
class PreferenceCollator(Collator):
    """A batch's `labels` are the last six columns of its `Scores`.

    Its `positions` and `next_tokens` list, example by example, the scored tokens of the two answers and the prompt.
    """

    packed: bool = False
    vocabulary: int | None = None
    longest_shared: int | None = None
    shares_prompts: bool = False
    scores_prompts: bool = False
    is_unpaired: bool = False
    length_limits: tuple[int, ...] = ()
    """Lengths past which the trained model fails or changes its RoPE."""
    sides: tuple[int, ...] = (CHOSEN, REJECTED)
    """The answers that a batch holds. KTO trains on the first, and gets the second as the batch `MISMATCHED`."""

    @property
    def uses_dataset_lengths(self) -> bool:
        return len(self.sides) == 1 if self.is_unpaired else self.shares_prompts

    def for_evaluation(self) -> "PreferenceCollator":
        return replace(self, sides=(CHOSEN, REJECTED))

    def length(self, example: Any) -> int:
        prompt, answers = len(example["prompt_ids"]), [len(self._answers(example)[side]) for side in self.sides]
        if not self.packed:
            return len(answers) * (prompt + max(answers))
        return sum(answers) + prompt * (1 if self.shares_prompts else len(answers))

    def collate(self, examples: Sequence[Any], numbers: Sequence[int]) -> Batch:
        checked = list(map(self._checked, examples, numbers))
        batch = self._batch(checked, self.sides)
        if REJECTED in self.sides:
            return batch
        return replace(batch, extras={**batch.extras, MISMATCHED: self._batch(checked, (REJECTED,))})

    def from_collated(self, collated: Any, numbers: Sequence[int]) -> Batch:
        raise UsageError(NO_CUSTOM_COLLATOR)

    def _answers(self, example: Any) -> tuple[Any, Any]:
        if self.is_unpaired:
            return example["completion_ids"], example.get(PARTNER, example["completion_ids"])
        return example["chosen_ids"], example["rejected_ids"]

    def _checked(self, example: Any, number: int) -> _Example:
        prompt, first, second = (
            torch.as_tensor(ids).long() for ids in (example["prompt_ids"], *self._answers(example))
        )
        if prompt.ndim != 1 or first.ndim != 1 or second.ndim != 1:
            raise UsageError(f"example {number}: the ids of its prompt and its answers must be flat lists.")
        # With no prompt, nothing predicts an answer's first token.
        fewest = 1 if len(prompt) else 2
        if len(first) < fewest or (len(second) < fewest and not self.is_unpaired):
            raise UsageError(f"example {number} has an answer with no token to predict.")
        refuse_unknown_tokens(torch.cat([prompt, first, second]), self.vocabulary, number)
        is_good = example["label"] if self.is_unpaired else True
        if is_good not in (0, 1):
            raise UsageError(f"example {number}: `label` must be true or false, not {is_good!r:.60}.")
        if self.is_unpaired:
            second = second[: self._room_for_partner(len(prompt), len(first))]
        return _Example(prompt, (first, second), [*example.get(REFERENCE, (0.0, 0.0)), float(is_good)])

    def _room_for_partner(self, prompt: int, answer: int) -> int | None:
        """Another example's answer must not carry this prompt past a limit that its own answer keeps."""
        limits = [limit for limit in self.length_limits if prompt + answer <= limit]
        return min(limits) - prompt if limits else None

    def _batch(self, examples: Sequence[_Example], sides: tuple[int, ...]) -> Batch:
        rows: list[Tensor] = []
        shared: list[tuple[int, int] | None] = []
        spans = [span for example in examples for span in self._lay_out(example, sides, rows, shared)]
        lengths = [len(row) for row in rows]
        if self.packed:
            starts = list(accumulate(lengths, initial=0))
            documents = Documents.model_inputs(lengths, shared if any(shared) else None)
            inputs = {"input_ids": torch.cat(rows)[None], **documents}
        else:
            starts = [row * max(lengths) for row in range(len(rows))]
            inputs = padded_inputs(rows)
        counts = torch.tensor([len(span.ids) for span in spans])
        constants = torch.tensor([example.constants for example in examples], dtype=torch.float64)
        extras = {
            "positions": torch.cat([_positions(span) + starts[span.row] for span in spans]),
            "next_tokens": torch.cat([span.ids for span in spans]),
            "span_lengths": counts,
        }
        return Batch(inputs, torch.cat([counts.view(-1, 3), constants], dim=1), len(examples), sum(lengths), extras)

    def _lay_out(
        self, example: _Example, sides: tuple[int, ...], rows: list[Tensor], shared: list[tuple[int, int] | None]
    ) -> list[_Span]:
        """Append the example to `rows` and `shared`. Return its three spans; those that are not scored are empty."""
        prompt, answers = example.prompt, example.answers
        spans, end = [_Span(_NO_TOKENS, 0, 0, 0)] * 3, len(prompt)
        if self.scores_prompts:
            spans[_PROMPT] = _Span(prompt[1:], len(rows), 1, 0)
        if self.shares_prompts and len(sides) == 2 and end:
            spans[CHOSEN] = _Span(answers[CHOSEN], len(rows), end, end - 1)
            spans[REJECTED] = _Span(answers[REJECTED], len(rows), end + len(answers[CHOSEN]), end - 1)
            rows.append(torch.cat([prompt, *answers]))
            shared.append((end, len(answers[CHOSEN])))
            return spans
        first = max(end, 1)
        for side in sides:
            text = torch.cat([prompt, answers[side]])
            spans[side] = _Span(text[first:], len(rows), first, first - 1)
            rows.append(text)
            shared.append(None)
        return spans


def texts_of_examples(batch: Batch) -> list[tuple[Tensor, list[Text]]]:
    """For NEFTune, an example is one text. So its prompt has the same noise whether it is computed once or twice."""
    ((ids, rows),) = texts_of_inputs(batch)
    starts = [int(row.places[0]) for row in rows]
    counts = batch.extras["span_lengths"].view(-1, 3).sum(dim=1).tolist()
    firsts = [bisect_right(starts, int(own[0])) - 1 for own in batch.extras["positions"].split(counts)]
    texts = []
    for first, end, scored in zip(firsts, [*firsts[1:], None], batch.extras["next_tokens"].split(counts), strict=True):
        places, positions, _ = map(torch.cat, zip(*rows[first:end], strict=True))
        texts.append(Text(places, positions, scored))
    return [(ids, texts)]


def _positions(span: _Span) -> Tensor:
    positions = torch.arange(span.start - 1, span.start - 1 + len(span.ids))
    positions[:1] = span.before
    return positions
