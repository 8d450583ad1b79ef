"""Rows that are already token ids, with the labels and masks that stand beside them."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engines.data import IGNORE_INDEX
from finetune.inputs.chat.records import BadRow, Pretokenised, Record, spans_of
from finetune.inputs.chat.report import Findings
from finetune.inputs.chat.spellings import COLUMNS
from finetune.inputs.chat.values import read_list, shown

(_ANSWER_START,) = COLUMNS["answer_start"]
(_SEQUENCE_STARTS,) = COLUMNS["sequence_starts"]
(_SEQUENCE_LENGTHS,) = COLUMNS["sequence_lengths"]


@dataclass(frozen=True)
class TokensShape:
    vocabulary_size: int
    name = "already tokenised"
    required = ("input_ids",)
    optional = ("labels", "attention_mask", *COLUMNS["token_mask"], _ANSWER_START, _SEQUENCE_STARTS, _SEQUENCE_LENGTHS)

    def read(self, fields: Mapping[str, Any], findings: Findings) -> list[Record]:
        ids = _integers(fields.get("input_ids"), "input_ids")
        if ids and not 0 <= min(ids) <= max(ids) < self.vocabulary_size:
            stray = next(token for token in ids if not 0 <= token < self.vocabulary_size)
            raise BadRow(f'"input_ids" holds {stray}, but this tokenizer\'s ids end at {self.vocabulary_size - 1}.')
        given = {name: fields[name] for name in self.optional if fields.get(name) not in (None, "")}
        lists = {name: _integers(given[name], name) for name in ("labels", "attention_mask") if name in given}
        masks = {name: _mask(given[name], name) for name in COLUMNS["token_mask"] if name in given}
        for name, values in (lists | masks).items():
            if len(values) != len(ids):
                raise BadRow(f'"{name}" has {len(values)} items, and "input_ids" has {len(ids)}.')

        labels, attended = lists.get("labels", ids), lists.get("attention_mask")
        first = _answer_start(given.get(_ANSWER_START, 0), len(ids))
        bounds = [0, len(ids)]
        if _SEQUENCE_STARTS in given:
            bounds = _sequence_bounds(given[_SEQUENCE_STARTS], len(ids))
            # In Megatron's packs, an item of the mask is about the token after it.
            masks = {name: [0, *mask[:-1]] for name, mask in masks.items()}
        elif _SEQUENCE_LENGTHS in given:
            bounds = _bounds_of_lengths(given[_SEQUENCE_LENGTHS], len(ids))

        records: list[Record] = []
        for start, end in itertools.pairwise(bounds):
            kept = [index for index in range(start, end) if attended is None or attended[index]]
            if any(labels[index] not in (IGNORE_INDEX, ids[index]) for index in kept):
                raise BadRow('"labels" must repeat "input_ids", unshifted, with -100 where a token is not trained.')
            trained = (
                index >= first and labels[index] != IGNORE_INDEX and all(mask[index] for mask in masks.values())
                for index in kept
            )
            records.append(Pretokenised([ids[index] for index in kept], spans_of(trained)))
        return records


def _integers(value: Any, column: str) -> list[int]:
    values = read_list(value, f'"{column}"')
    if not set(map(type, values)) <= {int, bool}:
        raise BadRow(f'"{column}" must be a list of whole numbers, not {shown(value)}.')
    return values


def _mask(value: Any, column: str) -> list[float]:
    values = read_list(value, f'"{column}"')
    for item in values:
        if item not in (0, 1):
            raise BadRow(f'"{column}" holds {shown(item)}, which must be 0 or 1: a token is either trained or not.')
    return values


def _answer_start(value: Any, length: int) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = float(value)
    if value not in range(length + 1):
        raise BadRow(f'"{_ANSWER_START}" must be a place among the {length} "input_ids", not {shown(value)}.')
    return int(value)


def _sequence_bounds(value: Any, length: int) -> list[int]:
    bounds = [*_integers(value, _SEQUENCE_STARTS), length]
    if bounds[0] != 0 or any(start >= end for start, end in itertools.pairwise(bounds)):
        raise BadRow(f'"{_SEQUENCE_STARTS}" must rise from 0, within the {length} "input_ids", not {shown(value)}.')
    return bounds


def _bounds_of_lengths(value: Any, length: int) -> list[int]:
    lengths = _integers(value, _SEQUENCE_LENGTHS)
    if sum(lengths) != length or min(lengths, default=0) < 1:
        raise BadRow(
            f'"{_SEQUENCE_LENGTHS}" must be positive and add up to the {length} "input_ids", not {shown(value)}.'
        )
    return [0, *itertools.accumulate(lengths)]
