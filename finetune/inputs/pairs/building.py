"""Filling a cache table from a split: fitting each row to `max_length`, and accounting for every one."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from engines.errors import UsageError
from finetune.inputs.cache.table import Chunk, TableWriter
from finetune.inputs.cache.workers import batched, batched_by_size, map_in_order, progress_bar
from finetune.inputs.chat.records import BadRow, shared_length
from finetune.inputs.chat.report import Findings, Notice, Report, RowNotice
from finetune.inputs.chat.template import TRAINED_WITHOUT_TEMPLATE, Template, input_separator
from finetune.inputs.mixing import FileTally
from finetune.inputs.pairs.dataset import StoredRow, stored_row, table_columns
from finetune.inputs.pairs.encoding import Encoded, EncodedSide, PairEncoder
from finetune.inputs.pairs.options import Form, PairDataOptions
from finetune.inputs.pairs.records import characters_in
from finetune.inputs.pairs.shapes import PairEntries, column_advice
from finetune.inputs.pairs.sides import SideReader
from finetune.inputs.readers import Split
from finetune.inputs.rows import Place, RowErrors
from finetune.inputs.tokenising.texts import BATCH_CHARACTERS, BATCH_ROWS

logger = logging.getLogger(__name__)

# The usual advice on these is about loss masks, which an answer cannot have.
_ADVICE: dict[Notice, str] = {RowNotice.UNREAD_KEY: "", RowNotice.PROMPT_MARKED_TO_TRAIN: ""}
_LEFT_OUT = (RowNotice.COMPLETION_TRUNCATED, RowNotice.EQUAL_ANSWERS, RowNotice.EQUAL_WHEN_CUT, RowNotice.TOO_LONG)


@dataclass(frozen=True)
class Tokenising:
    """Everything that turns a split's rows into examples."""

    options: PairDataOptions
    form: Form
    tokenizer: Any
    template: Template | None
    max_length: int

    @property
    def columns(self) -> dict[str, str]:
        return table_columns(len(self.tokenizer), self.max_length)

    @property
    def reader(self) -> SideReader:
        """Texts are formatted as `finetune clm` formats them, or as it did if the model was trained with none."""
        scores_texts = self.form == "texts"
        was_joined = self.options.chat_template is None and self.tokenizer.init_kwargs.get(TRAINED_WITHOUT_TEMPLATE)
        if self.template is None or was_joined:
            return SideReader(templates_questions=False, templates_texts=False, scores_texts=scores_texts)
        return SideReader(
            templates_questions=True,
            templates_texts=not self.template.is_fallback,
            scores_texts=scores_texts,
            input_separator=input_separator(self.template),
        )


class PairTableBuilder:
    """Tokenises one split into one table."""

    def __init__(self, split: Split, tokenising: Tokenising) -> None:
        self._split = split
        self._tokenising = tokenising
        self._max_length = tokenising.max_length
        advice = f"{column_advice(tokenising.form)} Name another template with --chat_template, or correct the file."
        self._errors = RowErrors(tokenising.options.skip_bad_rows, advice=advice)
        self._report = Report(tokenising.max_length, advice=_ADVICE)
        self._stop_ids: set[int] = set()
        self._chats = 0
        self._joined = 0
        self._margins = 0
        self._tally = FileTally(split)

    def build(self, writer: TableWriter, limit: int | None) -> dict[str, Any]:
        """Write the first `limit` examples, and return the table's notes."""
        how, reader = self._tokenising, self._tokenising.reader
        entries = PairEntries(self._split, how.options, how.form, reader)
        encoder = PairEncoder(how.tokenizer, how.template, how.max_length, scores_texts=reader.scores_texts)
        work = batched_by_size(entries, BATCH_ROWS, lambda entry: characters_in(entry.record), BATCH_CHARACTERS)
        batches = map_in_order(encoder, work, how.options.preprocessing_num_workers)
        with closing(batches), progress_bar(f"Tokenising {self._split.name}") as bar:
            examples = itertools.islice(self._examples(itertools.chain.from_iterable(batches)), limit)
            for batch in batched(examples, BATCH_ROWS):
                writer.append(Chunk.of(batch, how.columns))
                bar.update(len(batch))

        self._errors.finish()
        ignored = [] if self._margins else [RowNotice.NO_MARGIN]
        lines = self._report.lines(ignored=[*ignored, RowNotice.TEMPLATED_TEXTS])
        if not writer.rows:
            raise UsageError("\n  ".join([f"{self._split.name} has no usable row:", *(lines or ["Every row is bad."])]))
        for line in lines:
            logger.warning("%s", line)
        if self._report.counts[RowNotice.TEMPLATED_TEXTS] and how.options.chat_template is None:
            logger.info("%s", self._report.line(RowNotice.TEMPLATED_TEXTS))
        return {
            "shapes": entries.shape_names,
            "rows": self._report.rows,
            "truncated": self._report.counts[RowNotice.TRUNCATED],
            "left_out": sum(self._report.counts[notice] for notice in _LEFT_OUT),
            "chats": self._chats,
            "joined": self._joined,
            "has_margins": self._margins > 0,
            "stop_ids": sorted(self._stop_ids),
            "examples_by_file": self._tally.counts(),
        }

    def _examples(self, results: Iterable[tuple[Place | str, Encoded | BadRow]]) -> Iterator[StoredRow]:
        fit = {"pairs": self._pair, "unpaired": self._unpaired, "texts": self._texts}[self._tokenising.form]
        for place, row in results:
            if isinstance(row, BadRow):
                self._errors.add(place, str(row))
                continue
            self._errors.add_good(place)
            # The reader has dealt with masks: those of a prompt change nothing, and an answer's are refused or noted.
            findings = row.findings - {RowNotice.MASKED}
            examples = []
            if len(row.sides) == 2 and row.sides[0].ids == row.sides[1].ids:
                findings.add(RowNotice.EQUAL_ANSWERS)
            else:
                examples = fit(row, findings)
            self._report.rows += 1
            self._report.add(findings, place)
            if examples:
                self._tally.add(place, len(examples))
                self._chats += row.is_chat
                self._joined += not row.is_chat
                self._margins += row.margin is not None
                self._stop_ids.update(*(side.stop_ids for side in row.sides))
            yield from examples

    def _pair(self, row: Encoded, findings: Findings) -> list[StoredRow]:
        chosen, rejected = row.sides
        # A template may open the two answers differently, and then the prompt ends where they part.
        start = min(chosen.prompt_length, rejected.prompt_length, shared_length(chosen.ids, rejected.ids))
        if not self._fits(row.sides, start, findings):
            return []
        end = self._max_length
        return [stored_row(chosen.ids[:start], chosen.ids[start:end], rejected.ids[start:end])]

    def _unpaired(self, row: Encoded, findings: Findings) -> list[StoredRow]:
        if not self._fits(row.sides, max(side.prompt_length for side in row.sides), findings):
            return []
        labels = (True, False) if row.label is None else (row.label,)
        return [
            stored_row(ids[:start], ids[start : self._max_length], label=labels[index], is_second_half=index == 1)
            for index, (ids, start, _) in enumerate(row.sides)
        ]

    def _texts(self, row: Encoded, findings: Findings) -> list[StoredRow]:
        # The reward is read at a text's last token, so a text that is cut would be scored without its end.
        if any(len(side.ids) > self._max_length for side in row.sides):
            findings.add(RowNotice.TOO_LONG)
            return []
        if row.margin is None:
            findings.add(RowNotice.NO_MARGIN)
        return [stored_row(*(side.ids for side in row.sides), margin=row.margin)]

    def _fits(self, sides: list[EncodedSide], prompt_length: int, findings: Findings) -> bool:
        """Whether the first `max_length` tokens of each side leave something to learn."""
        if prompt_length >= self._max_length:
            findings.add(RowNotice.COMPLETION_TRUNCATED)
            return False
        if len(sides) == 2 and sides[0].ids[: self._max_length] == sides[1].ids[: self._max_length]:
            findings.add(RowNotice.EQUAL_WHEN_CUT)
            return False
        if any(len(side.ids) > self._max_length for side in sides):
            findings.add(RowNotice.TRUNCATED)
        return True
