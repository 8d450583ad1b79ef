"""A masked language model's training, validation and test examples, from the flags and a tokenizer."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from engines.data.parts import Parts
from finetune.inputs.chat.report import RowNotice
from finetune.inputs.clm.examples import source_tables
from finetune.inputs.clm.fitting import ReportingFitter
from finetune.inputs.clm.preprocessing import Preprocessor
from finetune.inputs.clm.streams import load_streams
from finetune.inputs.mlm.blocks import Blocks, DocumentEncoder
from finetune.inputs.mlm.entries import MlmEntries
from finetune.inputs.mlm.options import DEFAULT_MAX_LENGTH, MlmDataOptions
from finetune.inputs.mlm.vocabulary import Frame
from finetune.inputs.options import check_max_length
from finetune.inputs.readers import Split
from finetune.inputs.rows import Notices
from finetune.inputs.tokenising.splits import Examples, SplitLoader, TableDataset


class MlmDataset(TableDataset):
    """Its examples are not masked. The objective does that, anew in each epoch."""

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return _example(self.table[index])

    @property
    def holds_blocks(self) -> bool:
        return self.table.notes["holds_blocks"]


MlmExamples = Examples[MlmDataset]


class MlmPreprocessor(Preprocessor[MlmDataOptions]):
    job = "mlm"

    @property
    def flags(self) -> dict[str, Any]:
        return super().flags | {"line_by_line": self.options.line_by_line}

    @property
    def joins_documents(self) -> bool:
        return not self.options.line_by_line

    @functools.cached_property
    def encoder(self) -> DocumentEncoder:
        return DocumentEncoder(self.tokenizer, self.max_length)

    def entries(self, split: Split, notices: Notices | None = None) -> MlmEntries:
        return MlmEntries(split, self.options, len(self.tokenizer), notices)

    def fitter(self, offset: int | None = None) -> ReportingFitter[Any]:
        frame, special = Frame.of(self.tokenizer), set(self.tokenizer.all_special_ids)
        blocks = Blocks[Any](frame, special, self.max_length, joins=self.joins_documents, offset=offset)
        return ReportingFitter(blocks, self.max_length, {RowNotice.MASKED, RowNotice.PROMPT_MARKED_TO_TRAIN})

    def example(self, cells: Mapping[str, npt.ArrayLike]) -> dict[str, np.ndarray]:
        return _example(cells)


def load_mlm_examples(
    options: MlmDataOptions, tokenizer: Any, *, max_length: int, cache_dir: str | None, seed: int
) -> MlmExamples:
    """Tokenise the data, or find it in the cache. With --streaming, the training files are only listed and sampled."""
    preprocessor = MlmPreprocessor(options, tokenizer, max_length)
    loader = _split_loader(preprocessor, cache_dir)
    if options.streaming:
        return load_streams(loader, preprocessor, seed)
    return Examples(*loader.for_training(seed), (), max_length)


def load_scored_sets(
    options: MlmDataOptions, tokenizer: Any, *, max_length: int, cache_dir: str | None, seed: int
) -> tuple[MlmDataset | Parts | None, MlmDataset | Parts | None]:
    return _split_loader(MlmPreprocessor(options, tokenizer, max_length), cache_dir).for_scoring(seed)


def mlm_max_length(wanted: int | None, model_limit: int | None) -> int:
    if wanted is None:
        return min(DEFAULT_MAX_LENGTH, model_limit or DEFAULT_MAX_LENGTH)
    check_max_length(wanted, model_limit)
    return wanted


def _split_loader(preprocessor: Preprocessor[Any], cache_dir: str | None) -> SplitLoader[MlmDataOptions, MlmDataset]:
    return SplitLoader(
        preprocessor.options, lambda own: source_tables(replace(preprocessor, options=own)), MlmDataset, cache_dir
    )


def _example(cells: Mapping[str, npt.ArrayLike]) -> dict[str, np.ndarray]:
    return {"input_ids": np.array(cells["ids"], np.int64)}
