"""A run's sources and targets, tokenised into the cache."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from engines.errors import UsageError
from finetune.inputs.cache.keys import tokenizer_digest
from finetune.inputs.cache.table import cell_text, text_cell
from finetune.inputs.chat.report import Notice
from finetune.inputs.readers import Split
from finetune.inputs.seq2seq.encoding import Side, set_languages
from finetune.inputs.seq2seq.options import DEFAULT_LENGTH, Seq2SeqDataOptions
from finetune.inputs.seq2seq.shapes import COLUMN_ADVICE, Seq2SeqEntries, TextPair
from finetune.inputs.tokenising.building import Cells, EncodedRecord, TableBuilder
from finetune.inputs.tokenising.splits import SplitLoader, TableDataset


class Seq2SeqNotice(Notice):
    TRUNCATED_SOURCE = "the source is truncated at {max_length} tokens", "Raise --max_source_length to keep its end."
    TRUNCATED_TARGET = (
        "the target is truncated, which teaches the model to stop early",
        "Raise --max_target_length to keep its end.",
    )
    EMPTY = "the source or the target is empty, so the row is left out", ""
    UNKNOWN_IN_TARGET = (
        "the target has characters that the tokenizer lacks, which the model cannot learn to write",
        "`finetune inspect seq2seq` shows them as the unknown token, and --added_tokens adds them.",
    )


class MaxLengths(NamedTuple):
    source: int
    target: int

    @classmethod
    def of(cls, source: int | None, target: int | None, config: Any) -> "MaxLengths":
        """Check the lengths that the flags give against the model's positions, and fill in the defaults."""
        lengths = []
        for name, stack, wanted in (("source", "encoder", source), ("target", "decoder", target)):
            limit = stack_positions(config, stack)
            if wanted and limit and wanted > limit:
                raise UsageError(f"--max_{name}_length {wanted} is more than the model's {limit} positions. Lower it.")
            lengths.append(wanted or min(DEFAULT_LENGTH, limit or DEFAULT_LENGTH))
        return cls(*lengths)


class Seq2SeqDataset(TableDataset):
    """An example's source is its `input_ids`, and its target its `labels`. The table holds them end to end."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.table[index]
        source, target = np.split(row["ids"].astype(np.int64), row["source_length"])
        return {"input_ids": source, "labels": target, "reference": cell_text(row["reference"])}

    def source_lengths(self) -> np.ndarray:
        return self.table.values("source_length").astype(np.int64)


def stack_positions(config: Any, stack: str) -> int | None:
    """The most tokens that the "encoder" or the "decoder" takes. T5's relative positions have no limit."""
    own = getattr(config, stack) if stack in config.sub_configs else config
    return getattr(own, f"max_{stack}_position_embeddings", None) or getattr(own, "max_position_embeddings", None)


def split_loader(
    options: Seq2SeqDataOptions, tokenizer: Any, lengths: MaxLengths, cache_dir: str | None
) -> SplitLoader[Seq2SeqDataOptions, Seq2SeqDataset]:
    return SplitLoader(options, lambda own: _Builder(own, tokenizer, lengths).tables(), Seq2SeqDataset, cache_dir)


class _Builder(TableBuilder[TextPair]):
    options: Seq2SeqDataOptions
    advice = COLUMN_ADVICE

    def __init__(self, options: Seq2SeqDataOptions, tokenizer: Any, lengths: MaxLengths) -> None:
        super().__init__(options, lengths.source)
        set_languages(tokenizer, *options.languages)
        self._tokenizer = tokenizer
        self._source = Side(tokenizer, lengths.source, is_target=False, prefix=options.source_prefix or "")
        self._target = Side(tokenizer, lengths.target, is_target=True)

    @property
    def key(self) -> Mapping[str, Any]:
        return {
            "job": "seq2seq",
            "tokenizer": tokenizer_digest(self._tokenizer),
            "columns": [self.options.source_column, self.options.target_column, *self.options.languages],
            "sides": [self._source.key, self._target.key],
        }

    @property
    def columns(self) -> Mapping[str, str]:
        # Marian's targets may have a vocabulary of their own, whose size the tokenizer's length does not tell.
        return {"ids": "<u4", "source_length": "<u4", "reference": "<u1"}

    def entries(self, split: Split) -> Seq2SeqEntries:
        return Seq2SeqEntries(split, self.options)

    def characters_in(self, record: TextPair) -> int:
        return len(record.source) + len(record.target)

    def encode(self, record: TextPair) -> EncodedRecord:
        source, target = self._source.encode(record.source), self._target.encode(record.target)
        if source.is_empty or target.is_empty:
            return EncodedRecord([], {Seq2SeqNotice.EMPTY})
        # Some tokenizers' unknown token is also their end token.
        unknown = self._tokenizer.unk_token_id
        found = {
            Seq2SeqNotice.TRUNCATED_SOURCE: source.is_truncated,
            Seq2SeqNotice.TRUNCATED_TARGET: target.is_truncated,
            Seq2SeqNotice.UNKNOWN_IN_TARGET: unknown in target.ids and unknown not in self._target.after,
        }
        # Generated text is scored against the target as it was written: complete, and with every character.
        cells: Cells = {
            "ids": source.ids + target.ids,
            "source_length": [len(source.ids)],
            "reference": text_cell(record.target),
        }
        counts = {"truncated_sources": source.is_truncated, "truncated_targets": target.is_truncated}
        return EncodedRecord([cells], {notice for notice, is_found in found.items() if is_found}, counts)
