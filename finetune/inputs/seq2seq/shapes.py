"""Recognising where a file's rows hold their sources and targets, and reading those."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from finetune.inputs.chat.columns import Fields
from finetune.inputs.chat.records import BadRow, WrongShape
from finetune.inputs.chat.report import Findings, quoted
from finetune.inputs.chat.values import parsed, read_text, shown
from finetune.inputs.readers import Split
from finetune.inputs.rows import column_key
from finetune.inputs.seq2seq.options import Seq2SeqDataOptions
from finetune.inputs.tokenising.entries import Entries, Shape
from finetune.inputs.which_job import SOURCES_AND_TARGETS

TRANSLATION = "translation"
COLUMN_ADVICE = "Name the columns with --source_column and --target_column, or with --source_lang and --target_lang."


class TextPair(NamedTuple):
    source: str
    target: str


@dataclass(frozen=True)
class ColumnShape:
    source: str
    target: str
    optional = ()

    @property
    def name(self) -> str:
        return f"{self.source}/{self.target}"

    @property
    def required(self) -> tuple[str, ...]:
        return self.source, self.target

    def read(self, fields: Fields, findings: Findings) -> list[TextPair]:
        return [TextPair(*(read_text(fields.get(column), f'"{column}"') for column in self.required))]


@dataclass(frozen=True)
class TranslationShape:
    """An object with a text for each language, as WMT, OPUS and IWSLT have on the hub."""

    source_lang: str | None
    target_lang: str | None
    name = TRANSLATION
    required = (TRANSLATION,)
    optional = ()

    def read(self, fields: Fields, findings: Findings) -> list[TextPair]:
        texts = translations(fields)
        if self.source_lang is None or self.target_lang is None:
            raise WrongShape(
                f'"{TRANSLATION}" has the languages {quoted(list(texts))}. Say which is translated into which, with '
                "--source_lang and --target_lang."
            )
        return [TextPair(text_in(self.source_lang, texts), text_in(self.target_lang, texts))]


class Seq2SeqEntries(Entries[TextPair]):
    jobs = ("seq2seq",)

    def __init__(self, split: Split, options: Seq2SeqDataOptions) -> None:
        super().__init__(split, _candidate_shapes(options), skip_bad_rows=options.skip_bad_rows)

    def _unknown_shape(self, columns: list[str]) -> str:
        return f"are not a known shape, such as source/target, text/summary or {TRANSLATION}. {COLUMN_ADVICE}"


def translations(fields: Fields) -> dict[str, Any]:
    if (value := fields.get(TRANSLATION)) is None:
        raise BadRow(f'"{TRANSLATION}" is missing.')
    if not isinstance(texts := parsed(value), dict):
        raise BadRow(f'"{TRANSLATION}" must be an object with a text for each language, not {shown(value)}.')
    return {column_key(str(language)): text for language, text in texts.items()}


def text_in(language: str, texts: Mapping[str, Any]) -> str:
    if (key := next((key for key in language_keys(language) if key in texts), None)) is None:
        raise BadRow(
            f'"{TRANSLATION}" has no "{language}", only {quoted(list(texts))}. If the data has another name for that '
            f"language than the model, pass --source_column {TRANSLATION}.NAME and --target_column {TRANSLATION}.NAME."
        )
    return read_text(texts[key], f'"{key}" in "{TRANSLATION}"')


def language_keys(language: str | None) -> list[str]:
    """The names that data may have for a language. mBART's `ro_RO` is WMT's `ro`."""
    return [] if language is None else list(dict.fromkeys(map(column_key, (language, re.split("[_-]", language)[0]))))


def _candidate_shapes(options: Seq2SeqDataOptions) -> list[Shape[TextPair]]:
    source_lang, target_lang = options.languages
    by_language = [(source, target) for source in language_keys(source_lang) for target in language_keys(target_lang)]
    pairs = dict.fromkeys(
        (column_key(options.source_column or source), column_key(options.target_column or target))
        for source, target in (*by_language, *SOURCES_AND_TARGETS)
    )
    shapes: list[Shape[TextPair]] = [ColumnShape(source, target) for source, target in pairs if source != target]
    if options.source_column or options.target_column:
        return shapes
    is_pair = source_lang != target_lang
    return [TranslationShape(source_lang if is_pair else None, target_lang), *shapes]
