"""Recognising a dataset's shape from its columns, and reading a row of that shape."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from engines.data import IGNORE_INDEX
from finetune.inputs.chat.columns import (
    Fields,
    check_no_context,
    filled_column,
    read_chat,
    read_history,
    read_template_kwargs,
    with_context,
)
from finetune.inputs.chat.masks import as_switch
from finetune.inputs.chat.messages import Turn, is_message, read_turns, role_meaning, spelled_messages
from finetune.inputs.chat.records import (
    BadRow,
    Completion,
    Document,
    Formatted,
    Pretokenised,
    Record,
    WrongShape,
    spans_of,
)
from finetune.inputs.chat.report import Findings, RowNotice, unread
from finetune.inputs.chat.spellings import COLUMNS, PAIRS, is_empty, meaning_of, translate
from finetune.inputs.chat.template import BLANK_LINE, Template, input_separator
from finetune.inputs.chat.values import as_boolean, parsed, read_list, read_text, shown
from finetune.inputs.clm.options import TextDataOptions
from finetune.inputs.rows import column_key
from finetune.inputs.tokenising.entries import Shape

_CONTEXT = COLUMNS["context"]
_BESIDE_CHATS = (*COLUMNS["system"], *COLUMNS["tools"])
_ABOUT_COMPLETIONS = (*COLUMNS["template_kwargs"], *COLUMNS["kto_label"])
(_ANSWER_START,) = COLUMNS["answer_start"]
(_SEQUENCE_STARTS,) = COLUMNS["sequence_starts"]
(_SEQUENCE_LENGTHS,) = COLUMNS["sequence_lengths"]


@dataclass(frozen=True)
class TextShape:
    column: str
    name = "plain text"
    optional = ()

    @property
    def required(self) -> tuple[str, ...]:
        return (self.column,)

    def read(self, fields: Fields, findings: Findings) -> list[Record]:
        return [Document(read_text(fields.get(self.column), f'"{self.column}"'))]


@dataclass(frozen=True)
class ChatShape:
    column: str
    is_guessed: bool = False
    name = "chat"
    optional = (*_BESIDE_CHATS, *_ABOUT_COMPLETIONS, *COLUMNS["masked_roles"])

    @property
    def required(self) -> tuple[str, ...]:
        return (self.column,)

    def read(self, fields: Fields, findings: Findings) -> list[Record]:
        turns = read_turns(fields.get(self.column), f'"{self.column}"', findings)
        chosen = filled_column(fields, "chosen")
        if chosen and self.is_guessed and turns and turns[-1].role != "assistant":
            raise WrongShape(
                f'"{self.column}" ends before its completion, which is in "{chosen}". Preference pairs are for '
                "`finetune dpo` and `finetune reward`. To train on the preferred completions alone, pass "
                f"--prompt_column {self.column} --completion_column {chosen}."
            )
        _check_has_assistant_turn(turns, self.column)
        if (column := filled_column(fields, "masked_roles")) and _masked_roles(fields[column]) >= {"assistant"}:
            turns = [turn.as_context() for turn in turns]
        return [read_chat(fields, turns)]


@dataclass(frozen=True)
class PairShape:
    """A prompt and its completion, each as text or as messages. Alpaca is this with a context and a history."""

    prompt: str
    completion: str
    uses_template: bool
    trains_prompt: bool = False
    """Whether the assistant turns in a prompt are trained too."""
    input_separator: str = BLANK_LINE

    @property
    def name(self) -> str:
        return "Alpaca" if self.prompt == "instruction" else f"{self.prompt}/{self.completion}"

    @property
    def required(self) -> tuple[str, ...]:
        return self.prompt, self.completion

    @property
    def optional(self) -> tuple[str, ...]:
        columns = (*_CONTEXT, *_BESIDE_CHATS, *COLUMNS["history"], *_ABOUT_COMPLETIONS)
        return tuple(column for column in columns if column not in self.required)

    def read(self, fields: Fields, findings: Findings) -> list[Record]:
        prompt, completion = fields.get(self.prompt), fields.get(self.completion)
        if isinstance(prompt, str) and (spelled := spelled_messages(prompt)):
            prompt = spelled
            if is_message(parsed(completion)):
                completion = parsed(completion)
            else:
                completion = spelled_messages(completion) or completion
        prompt, completion = ([value] if is_message(value) else value for value in (prompt, completion))
        others = {column: fields[column] for column in self.optional if not is_empty(fields.get(column))}
        history = read_history(others, findings)
        if isinstance(prompt, list):
            check_no_context(others, self.prompt)
            prompt_turns = read_turns(prompt, f'"{self.prompt}"', findings)
            if not self.trains_prompt:
                prompt_turns = [turn.as_context() for turn in prompt_turns]
        else:
            question = with_context(read_text(prompt, f'"{self.prompt}"'), others, self.input_separator)
            if not (
                self.uses_template or isinstance(completion, list) or others.keys() - {*_CONTEXT, *_ABOUT_COMPLETIONS}
            ):
                findings.update(unread(RowNotice.UNREAD_VARIABLE, read_template_kwargs(others)))
                return [Completion(question, read_text(completion, f'"{self.completion}"'))]
            prompt_turns = [Turn.of("user", question)]
        if isinstance(completion, list):
            completions = read_turns(completion, f'"{self.completion}"', findings)
            _check_has_assistant_turn(completions, self.completion)
            # Preference data often repeats the prompt at the start of each completion.
            if [turn.message() for turn in completions[: len(prompt_turns)]] == [
                turn.message() for turn in prompt_turns
            ]:
                completions = completions[len(prompt_turns) :]
        else:
            completions = [Turn.of("assistant", read_text(completion, f'"{self.completion}"'))]
        return [replace(read_chat(others, history + prompt_turns + completions), is_pair=True)]


@dataclass(frozen=True)
class InstancesShape:
    """Self-Instruct's: an instruction, and a list of inputs and outputs, each of which makes an Alpaca row with it."""

    alpaca: PairShape
    name = "Self-Instruct"
    required = ("instruction", "instances")
    optional = (*_BESIDE_CHATS, *_ABOUT_COMPLETIONS)

    def read(self, fields: Fields, findings: Findings) -> list[Record]:
        instances = read_list(fields.get("instances"), '"instances"')
        if not instances or not all(isinstance(instance, dict) for instance in instances):
            raise BadRow(f'"instances" must hold objects with "input" and "output", not {shown(instances)}.')
        records = []
        for instance in instances:
            records += self.alpaca.read({**fields, **instance}, findings)
            unknown = {key: value for key, value in instance.items() if key not in (*_CONTEXT, self.alpaca.completion)}
            findings.update(unread(RowNotice.UNREAD_KEY, unknown))
        return records


class SegmentsShape:
    """Axolotl's template-free rows: pieces of text that are already formatted, each trained or not."""

    name = "segments"
    required = ("segments",)
    optional = ()

    def read(self, fields: Fields, findings: Findings) -> list[Record]:
        texts, masked, length = [], [], 0
        for number, segment in enumerate(read_list(fields.get("segments"), '"segments"'), start=1):
            known, rest = translate("segment", segment) if isinstance(segment, dict) else ({}, {})
            text, is_trained = known.get("text"), as_switch(known.get("is_trained"))
            if not isinstance(text, str) or is_trained is None:
                raise BadRow(f'segment {number} must have "text", and a "label" of true or false: {shown(segment)}.')
            findings.update(unread(RowNotice.UNREAD_KEY, rest))
            if not is_trained:
                findings.add(RowNotice.MASKED)
                masked.append((length, length + len(text)))
            texts.append(text)
            length += len(text)
        return [Formatted("".join(texts), masked)]


def candidate_shapes(options: TextDataOptions, template: Template | None, vocabulary_size: int) -> list[Shape[Record]]:
    """The shapes that the flags allow. Where a row fits several, the earliest is meant."""
    if options.text_column:
        return [TextShape(column_key(options.text_column))]
    if options.messages_column:
        return [ChatShape(column_key(options.messages_column))]
    if options.prompt_column and options.completion_column:
        return [_pair(column_key(options.prompt_column), column_key(options.completion_column), template)]
    return [
        TokensShape(vocabulary_size),
        *(ChatShape(column, is_guessed=True) for column in COLUMNS["messages"]),
        *(_pair(*pair, template) for pair in PAIRS),
        TextShape("text"),
        InstancesShape(_pair("instruction", "output", template)),
        SegmentsShape(),
    ]


def with_trained_prompt(shape: Shape[Record]) -> Shape[Record]:
    """The shape for `--completion_only_loss false`."""
    return replace(shape, trains_prompt=True) if isinstance(shape, PairShape | TokensShape) else shape


def is_read(shape: Shape[Record], column: str, value: Any) -> bool:
    """Whether a cell has an effect. "label" and "mask" are common names, so there it depends on the value."""
    if column not in shape.optional:
        return column in shape.required
    match meaning_of("column", column):
        case "kto_label":
            return as_boolean(value) is not None
        case "masked_roles":
            return bool(_masked_roles(value))
    return True


def is_rejected(shape: Shape[Record], fields: Fields) -> bool:
    """Whether KTO's label says that the row's completion is one to avoid."""
    return any(as_boolean(fields.get(column)) is False and column in shape.optional for column in COLUMNS["kto_label"])


def _pair(prompt: str, completion: str, template: Template | None) -> PairShape:
    # With no template of the model's or the user's, what is called a completion is taken to continue its prompt.
    is_joined = template is None or (template.is_fallback and completion == "completion")
    return PairShape(prompt, completion, uses_template=not is_joined, input_separator=input_separator(template))


def _masked_roles(value: Any) -> set[str | None]:
    """Of "User" or "User,Assistant". Empty for a value that names no speakers."""
    roles = set(map(role_meaning, value.split(","))) if isinstance(value, str) else set()
    return set() if None in roles else roles


def _check_has_assistant_turn(turns: list[Turn], column: str) -> None:
    if all(turn.role != "assistant" for turn in turns):
        raise BadRow(f'"{column}" has no assistant turn, so there is nothing to learn from.')


@dataclass(frozen=True)
class TokensShape:
    vocabulary_size: int
    trains_prompt: bool = False
    """Whether TRL's `completion_mask` is left unapplied."""
    name = "already tokenised"
    required = ("input_ids",)
    optional = ("labels", "attention_mask", *COLUMNS["token_mask"], _ANSWER_START, _SEQUENCE_STARTS, _SEQUENCE_LENGTHS)

    def read(self, fields: Mapping[str, Any], findings: Findings) -> list[Record]:
        ids = _integers(fields.get("input_ids"), "input_ids")
        if ids and not 0 <= min(ids) <= max(ids) < self.vocabulary_size:
            unexpected = next(token for token in ids if not 0 <= token < self.vocabulary_size)
            raise BadRow(
                f'"input_ids" holds {unexpected}, but this tokenizer\'s ids end at {self.vocabulary_size - 1}.'
            )
        given = {name: fields[name] for name in self.optional if fields.get(name) not in (None, "")}
        lists = {name: _integers(given[name], name) for name in ("labels", "attention_mask") if name in given}
        masks = {name: _mask(given[name], name) for name in COLUMNS["token_mask"] if name in given}
        for name, values in (lists | masks).items():
            if len(values) != len(ids):
                raise BadRow(f'"{name}" has {len(values)} items, and "input_ids" has {len(ids)}.')

        if self.trains_prompt:
            masks.pop("completion_mask", None)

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
        raise BadRow(f'"{column}" must be a list of integers, not {shown(value)}.')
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
        raise BadRow(f'"{_ANSWER_START}" must be a position among the {length} "input_ids", not {shown(value)}.')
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
