"""Sources to generate from, tokenised as they were in training."""

import logging
from collections.abc import Mapping
from typing import Any

from finetune.inputs.chat.records import BadRow
from finetune.inputs.chat.report import quoted
from finetune.inputs.chat.values import read_text
from finetune.inputs.readers import FileSplit
from finetune.inputs.rows import column_key, counted
from finetune.inputs.seq2seq.encoding import Side
from finetune.inputs.seq2seq.shapes import TRANSLATION, language_keys, text_in, translations
from finetune.inputs.tokenising.prompt_files import LINE_COLUMN, Prompt, prompts_in
from finetune.inputs.which_job import SOURCES_AND_TARGETS

logger = logging.getLogger(__name__)


class SourcePrompter:
    """`trained_column` is the column that training was told to read, if any."""

    def __init__(self, side: Side, language: str | None, trained_column: str | None) -> None:
        self._side, self._language = side, language
        usual = (source for source, _ in SOURCES_AND_TARGETS)
        named = [column_key(trained_column)] if trained_column else []
        self._columns = list(dict.fromkeys([*named, *language_keys(language), *usual, LINE_COLUMN]))

    def of_text(self, text: str) -> list[int]:
        ids, is_truncated = self._encode(text)
        if is_truncated:
            self._warn("The source is")
        return ids

    def read(self, split: FileSplit, *, column: str | None, skip_bad_rows: bool) -> list[Prompt]:
        """From a text file's lines, or from rows in any of the shapes that training takes."""
        columns = self._columns if column is None else [column_key(column)]
        truncated = 0

        def ids_of(fields: Mapping[str, Any]) -> list[int]:
            nonlocal truncated
            if column is None and self._language is not None and fields.get(TRANSLATION) is not None:
                text = text_in(self._language, translations(fields))
            elif found := next((name for name in columns if fields.get(name) is not None), None):
                text = read_text(fields[found], f'"{found}"')
            else:
                raise BadRow(f"the row has no source under {quoted(columns)}. Name its column with --prompt_column.")
            ids, is_truncated = self._encode(text)
            truncated += is_truncated
            return ids

        prompts = prompts_in(split, {*columns, TRANSLATION}, ids_of, skip_bad_rows=skip_bad_rows)
        if truncated:
            self._warn(f"{truncated:,} of {counted(len(prompts), 'source')} {'is' if truncated == 1 else 'are'}")
        return prompts

    def _encode(self, text: str) -> tuple[list[int], bool]:
        encoded = self._side.encode(text)
        if encoded.is_empty:
            raise BadRow("the source is empty.")
        return encoded.ids, encoded.is_truncated

    def _warn(self, subject: str) -> None:
        logger.warning("%s truncated at %s tokens. See --max_source_length.", subject, f"{self._side.max_length:,}")
