"""How one source's rows become examples. A cached table and a stream take the same steps, for clm and for mlm."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import numpy.typing as npt

from engines.data import DOCUMENT_LENGTHS
from finetune.inputs.cache.table import compact_dtype
from finetune.inputs.chat.report import RowNotice
from finetune.inputs.chat.template import Template
from finetune.inputs.clm.encoding import RecordEncoder
from finetune.inputs.clm.entries import COLUMN_ADVICE, ClmEntries
from finetune.inputs.clm.fitting import Fitter, ReportingFitter, example_of
from finetune.inputs.clm.options import ClmDataOptions, TextDataOptions
from finetune.inputs.clm.shapes import candidate_shapes, with_trained_prompt
from finetune.inputs.readers import Split
from finetune.inputs.rows import Notices

OptionsT = TypeVar("OptionsT", bound=TextDataOptions)


@dataclass(frozen=True)
class Preprocessor(ABC, Generic[OptionsT]):
    options: OptionsT
    tokenizer: Any
    max_length: int
    template: Template | None = None

    job = ""
    advice = COLUMN_ADVICE
    """What to do about a file in which most rows are bad."""

    @property
    def flags(self) -> dict[str, Any]:
        """The flags that change the examples. Checkpoints hold a digest of them for each stream."""
        names = ("text_column", "messages_column", "prompt_column", "completion_column")
        return {name: getattr(self.options, name) for name in names}

    @property
    def columns(self) -> dict[str, str]:
        """The numpy type of each of a table's columns."""
        return {"ids": compact_dtype(len(self.tokenizer))}

    @property
    @abstractmethod
    def joins_documents(self) -> bool: ...

    @property
    @abstractmethod
    def encoder(self) -> RecordEncoder: ...

    @abstractmethod
    def entries(self, split: Split, notices: Notices | None = None) -> ClmEntries: ...

    @abstractmethod
    def fitter(self, offset: int | None = None) -> ReportingFitter[Any]: ...

    @abstractmethod
    def example(self, cells: Mapping[str, npt.ArrayLike]) -> dict[str, np.ndarray]:
        """A table's row as the engine takes it."""


class ClmPreprocessor(Preprocessor[ClmDataOptions]):
    job = "clm"
    advice = f"{COLUMN_ADVICE} Name another template with --chat_template, or correct what writes the file."

    @property
    def flags(self) -> dict[str, Any]:
        names = (
            "train_on_prompt",
            "assistant_only_loss",
            "completion_only_loss",
            "group_texts",
            "attend_across_documents",
        )
        return super().flags | {name: getattr(self.options, name) for name in names}

    @property
    def columns(self) -> dict[str, str]:
        names = ("trained", DOCUMENT_LENGTHS) if self.options.keeps_documents_apart else ("trained",)
        return super().columns | dict.fromkeys(names, compact_dtype(self.max_length + 1))

    @property
    def joins_documents(self) -> bool:
        return self.options.group_texts

    @functools.cached_property
    def encoder(self) -> RecordEncoder:
        return RecordEncoder(self.tokenizer, self.template, self.max_length)

    def entries(self, split: Split, notices: Notices | None = None) -> ClmEntries:
        shapes = candidate_shapes(self.options, self.template, len(self.tokenizer))
        if self.options.completion_only_loss is False:
            shapes = list(map(with_trained_prompt, shapes))
        return ClmEntries(split, shapes, skip_bad_rows=self.options.skip_bad_rows, notices=notices)

    def fitter(self, offset: int | None = None) -> ReportingFitter[Any]:
        return ReportingFitter(Fitter(self.options, self.max_length, offset), self.max_length, {RowNotice.MASKED})

    def example(self, cells: Mapping[str, npt.ArrayLike]) -> dict[str, np.ndarray]:
        return example_of(cells)
