"""A causal language model's training, validation and test examples, from the flags and a tokenizer."""

from typing import Any

import numpy as np

from engines.data import DOCUMENT_LENGTHS
from finetune.inputs.cache.table import TableWriter, compact_dtype
from finetune.inputs.chat.options import parse_template_kwargs
from finetune.inputs.chat.template import Template, choose_template, keep_template
from finetune.inputs.clm.building import ClmTableBuilder
from finetune.inputs.clm.fitting import example_of
from finetune.inputs.clm.options import DEFAULT_MAX_LENGTH, ClmDataOptions
from finetune.inputs.options import max_length_or_default
from finetune.inputs.readers import Split
from finetune.inputs.tokenising.splits import Examples, SplitTables, TableDataset, tokenising_key

_FLAGS_IN_KEY = (
    "text_column",
    "messages_column",
    "prompt_column",
    "completion_column",
    "train_on_prompt",
    "group_texts",
    "attend_across_documents",
    "skip_bad_rows",
)


class ClmDataset(TableDataset):
    """Labels are unshifted, and -100 where a token is not trained."""

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return example_of(self.table[index])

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
    template = _template(options, tokenizer)
    tables = _tables(options, tokenizer, template, max_length, cache_dir)
    train, validation, test = tables.for_training(seed)
    is_used = any(table is not None and table.notes["uses_template"] for table in (train, validation, test))
    keep_template(
        template, tokenizer, is_used=is_used or bool(options.chat_template), kwargs_flag=options.chat_template_kwargs
    )
    return Examples(
        train=ClmDataset(train),
        validation=None if validation is None else ClmDataset(validation),
        test=None if test is None else ClmDataset(test),
        stop_token_ids=tuple(train.notes["stop_ids"]),
        max_length=max_length,
    )


def load_scored_sets(
    options: ClmDataOptions, tokenizer: Any, *, model_limit: int | None, cache_dir: str | None, seed: int
) -> tuple[ClmDataset | None, ClmDataset | None]:
    """Only the validation and test examples. The training data is read only if they are held out of it."""
    if options.validation_split_percentage is not None:
        examples = load_clm_examples(options, tokenizer, model_limit=model_limit, cache_dir=cache_dir, seed=seed)
        return examples.validation, examples.test
    max_length = clm_max_length(options.max_length, model_limit)
    validation, test = _tables(options, tokenizer, _template(options, tokenizer), max_length, cache_dir).for_scoring()
    return None if validation is None else ClmDataset(validation), None if test is None else ClmDataset(test)


def clm_max_length(wanted: int | None, model_limit: int | None) -> int:
    return max_length_or_default(wanted, DEFAULT_MAX_LENGTH, model_limit)


def _tables(
    options: ClmDataOptions, tokenizer: Any, template: Template | None, max_length: int, cache_dir: str | None
) -> SplitTables:
    columns = {"ids": compact_dtype(len(tokenizer)), "trained": compact_dtype(max_length + 1)}
    if options.keeps_documents_apart:
        columns[DOCUMENT_LENGTHS] = columns["trained"]
    flags = {flag: getattr(options, flag) for flag in _FLAGS_IN_KEY}
    key = {"job": "clm", **tokenising_key(tokenizer, template, max_length), **flags}

    def build(split: Split, writer: TableWriter, limit: int | None) -> dict[str, Any]:
        return ClmTableBuilder(split, options, tokenizer, template, max_length).build(writer, columns, limit)

    return SplitTables(options, key, columns, build, cache_dir)


def _template(options: ClmDataOptions, tokenizer: Any) -> Template | None:
    return choose_template(options.chat_template, tokenizer, parse_template_kwargs(options.chat_template_kwargs))
