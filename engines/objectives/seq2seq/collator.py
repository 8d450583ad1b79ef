"""Collates sources and their targets into micro-batches: each packed into one row, or padded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from engines.data import IGNORE_INDEX
from engines.data.batch import Batch, Collator
from engines.errors import UsageError
from engines.kernels.attention.encoder_decoder import CALL_COST, packed_rows
from engines.objectives.base import refuse_unknown_tokens
from engines.objectives.embedding_noise import Text, documents_in
from engines.objectives.seq2seq.packing import ROWS


@dataclass(frozen=True)
class Seq2SeqCollator(Collator):
    """An example has its source as `input_ids`, and its target as `labels`. Its length counts both."""

    start_id: int | None
    """The decoder's first input. None if that is the target's last token, as in mBART."""
    pad_id: int
    packed: bool = False
    call_cost: int = CALL_COST["cpu"]
    source_vocabulary: int | None = None
    target_vocabulary: int | None = None
    longest_shared: int | None = None
    stacks = 2

    def length(self, example: Any) -> int:
        return len(example["input_ids"]) + len(example["labels"])

    def collate(self, examples: Sequence[Any], numbers: Sequence[int]) -> Batch:
        pairs = sorted(map(self._tokens, examples, numbers), key=lambda pair: -len(pair[0]))
        sources, targets = (list(side) for side in zip(*pairs, strict=True))
        source_lengths, target_lengths = list(map(len, sources)), list(map(len, targets))
        decoder_ids = list(map(self.decoder_inputs, targets))
        inputs: dict[str, Any]
        if self.packed:
            inputs = {"input_ids": torch.cat(sources)[None], "decoder_input_ids": torch.cat(decoder_ids)[None]}
            inputs[ROWS] = packed_rows(source_lengths, target_lengths, self.call_cost)
            labels = torch.cat(targets)[None]
        else:
            inputs = {
                "input_ids": pad_sequence(sources, batch_first=True, padding_value=self.pad_id),
                "attention_mask": pad_sequence(list(map(torch.ones_like, sources)), batch_first=True),
                # The decoder is causal and its padding comes last, so it needs no mask.
                "decoder_input_ids": pad_sequence(decoder_ids, batch_first=True, padding_value=self.pad_id),
            }
            labels = pad_sequence(targets, batch_first=True, padding_value=IGNORE_INDEX)
        positions = (labels.flatten() != IGNORE_INDEX).nonzero()[:, 0]
        extras = {"positions": positions, "next_tokens": torch.cat(targets)}
        tokens = sum(source_lengths) + len(positions)
        return Batch(inputs | {"use_cache": False}, labels, len(positions), tokens, extras)

    def from_collated(self, collated: Any, numbers: Sequence[int]) -> Batch:
        raise UsageError("an encoder-decoder's examples are collated by the run. Pass no collator.")

    def decoder_inputs(self, target: Tensor) -> Tensor:
        shifted = target.roll(1)
        if self.start_id is not None:
            shifted[0] = self.start_id
        return shifted

    def _tokens(self, example: Mapping[str, Any], number: int) -> tuple[Tensor, Tensor]:
        source, target = (torch.as_tensor(example[name]).long() for name in ("input_ids", "labels"))
        if not (len(source) and len(target)):
            raise UsageError(f"example {number} has no tokens in its {'target' if len(source) else 'source'}.")
        refuse_unknown_tokens(source, self.source_vocabulary, number)
        refuse_unknown_tokens(target, self.target_vocabulary, number)
        return source, target


def sources_and_targets(batch: Batch) -> list[tuple[Tensor, list[Text]]]:
    """For NEFTune: the encoder's ids with their texts, and the decoder's."""
    sides = batch.inputs["input_ids"], batch.inputs["decoder_input_ids"]
    layouts: list[tuple[Tensor | None, Tensor | None]]
    if ROWS in batch.inputs:
        layouts = [(None, row["documents"]["position_ids"]) for row in batch.inputs[ROWS]]
    else:
        layouts = [(mask, None) for mask in (batch.inputs["attention_mask"], batch.labels != IGNORE_INDEX)]
    return [(ids, documents_in(ids, *layout)) for ids, layout in zip(sides, layouts, strict=True)]
