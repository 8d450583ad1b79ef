"""A causal language model's training, validation and test examples, from the flags and a tokenizer."""

from typing import Any

import numpy as np

from engines.data.parts import Parts
from finetune.inputs.cache.table import TableWriter
from finetune.inputs.chat.options import parse_template_kwargs
from finetune.inputs.chat.template import Template, choose_template, keep_template
from finetune.inputs.clm.building import ClmTableBuilder
from finetune.inputs.clm.fitting import example_of
from finetune.inputs.clm.options import DEFAULT_MAX_LENGTH, ClmDataOptions
from finetune.inputs.clm.preprocessing import ClmPreprocessor, Preprocessor
from finetune.inputs.options import max_length_or_default
from finetune.inputs.readers import Split
from finetune.inputs.tokenising.splits import (
    Examples,
    SourceTables,
    SplitLoader,
    TableDataset,
    notes_of,
    stop_token_ids,
    tokenising_key,
)


class ClmDataset(TableDataset):
    """Labels are unshifted, and -100 where a token is not trained."""

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return example_of(self.table[index])

    @property
    def holds_blocks(self) -> bool:
        """Whether `--group_texts` joined documents in it."""
        return self.table.notes.get("holds_blocks", False)

    def count_targets(self) -> int:
        """The number of trained tokens in all the examples."""
        targets = (int(bounds[1::2].sum() - bounds[::2].sum()) for bounds in self.table.value_chunks("trained"))
        return self.table.remembered("targets", lambda: sum(targets))


ClmExamples = Examples[ClmDataset]


def load_clm_examples(
    options: ClmDataOptions, tokenizer: Any, *, model_limit: int | None, cache_dir: str | None, seed: int
) -> ClmExamples:
    """Tokenise the data, or find it in the cache. Any number of ranks may call this at once.

    `model_limit` is the number of positions that the model has. The chat template that was used is left in
    the tokenizer, with its `--chat_template_kwargs`, so that it is saved with the model.
    """
    max_length = clm_max_length(options.max_length, model_limit)
    template = template_for(options, tokenizer)
    train, validation, test = split_loader(options, tokenizer, template, max_length, cache_dir).for_training(seed)
    keep_template_if_used(template, tokenizer, options, train, validation, test)
    return Examples(train, validation, test, stop_token_ids(train), max_length)


def load_scored_sets(
    options: ClmDataOptions, tokenizer: Any, *, model_limit: int | None, cache_dir: str | None, seed: int
) -> tuple[ClmDataset | Parts | None, ClmDataset | Parts | None]:
    """Only the validation and test examples. The training data is read only if they are held out of it."""
    max_length = clm_max_length(options.max_length, model_limit)
    return split_loader(options, tokenizer, template_for(options, tokenizer), max_length, cache_dir).for_scoring(seed)


def clm_max_length(wanted: int | None, model_limit: int | None) -> int:
    return max_length_or_default(wanted, DEFAULT_MAX_LENGTH, model_limit)


def keep_template_if_used(template: Template | None, tokenizer: Any, options: ClmDataOptions, *datasets: Any) -> None:
    is_used = bool(options.chat_template) or any(notes["uses_template"] for notes in notes_of(*datasets))
    keep_template(template, tokenizer, is_used=is_used, kwargs_flag=options.chat_template_kwargs)


def split_loader(
    options: ClmDataOptions, tokenizer: Any, template: Template | None, max_length: int, cache_dir: str | None
) -> SplitLoader[ClmDataOptions, ClmDataset]:
    return SplitLoader(
        options, lambda own: source_tables(ClmPreprocessor(own, tokenizer, max_length, template)), ClmDataset, cache_dir
    )


def source_tables(preprocessor: Preprocessor[Any]) -> SourceTables:
    shared = tokenising_key(preprocessor.tokenizer, preprocessor.template, preprocessor.max_length)
    key = {"job": preprocessor.job, **shared, **preprocessor.flags, "skip_bad_rows": preprocessor.options.skip_bad_rows}
    columns = preprocessor.columns

    def build(split: Split, writer: TableWriter, limit: int | None) -> dict[str, Any]:
        return ClmTableBuilder(split, preprocessor).build(writer, columns, limit)

    return SourceTables(key, columns, build)


def template_for(options: ClmDataOptions, tokenizer: Any) -> Template | None:
    return choose_template(options.chat_template, tokenizer, parse_template_kwargs(options.chat_template_kwargs))
