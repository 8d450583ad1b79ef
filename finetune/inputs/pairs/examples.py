"""The training, validation and test examples of a preference job, from the flags and a tokenizer."""

import logging
from dataclasses import asdict, replace
from typing import Any

from finetune.inputs.cache.table import Table, TableWriter
from finetune.inputs.chat.options import parse_template_kwargs
from finetune.inputs.chat.template import TRAINED_WITHOUT_TEMPLATE, Template, choose_template, keep_template
from finetune.inputs.options import max_length_or_default
from finetune.inputs.pairs.building import PairTableBuilder, Tokenising
from finetune.inputs.pairs.dataset import PairDataset
from finetune.inputs.pairs.options import DEFAULT_MAX_LENGTH, Form, PairDataOptions
from finetune.inputs.readers import Split
from finetune.inputs.rows import counted
from finetune.inputs.tokenising.splits import Examples, SplitTables, tokenising_key

logger = logging.getLogger(__name__)

_FLAGS_IN_KEY = (
    *("prompt_column", "chosen_column", "rejected_column", "completion_column", "label_column", "margin_column"),
    "skip_bad_rows",
)
# Lets the plain template open a chat with [CLS] and close each answer with [SEP].
_ENCODER_OPENING = "{%- set eos_token = sep_token -%}\n{{- cls_token -}}\n"

PairExamples = Examples[PairDataset]


def load_pair_examples(
    options: PairDataOptions, tokenizer: Any, *, form: Form, model_limit: int | None, cache_dir: str | None, seed: int
) -> PairExamples:
    """Tokenise the data, or find it in the cache. Any number of ranks may call this at once.

    `model_limit` is the number of positions that the model has. The tokenizer is left with the chat template that was
    used, or with a note that none was, so that the saved model is later given its inputs in the same way.
    """
    how = _tokenising(options, form, tokenizer, model_limit)
    train, validation, test = _tables(how, cache_dir).for_training(seed)
    tables = [table for table in (train, validation, test) if table is not None]
    _report_joined_texts(how, tables)
    is_used = bool(options.chat_template) or any(table.notes["chats"] for table in tables)
    keep_template(how.template, tokenizer, is_used=is_used, kwargs_flag=options.chat_template_kwargs)
    if train.notes["joined"] > train.notes["chats"]:
        tokenizer.init_kwargs[TRAINED_WITHOUT_TEMPLATE] = True
    return Examples(
        train=PairDataset(train, form, how.max_length),
        validation=_dataset(validation, how),
        test=_dataset(test, how),
        stop_token_ids=tuple(train.notes["stop_ids"]),
        max_length=how.max_length,
    )


def load_scored_pairs(
    options: PairDataOptions,
    tokenizer: Any,
    *,
    form: Form = "texts",
    model_limit: int | None,
    cache_dir: str | None,
    seed: int,
) -> tuple[PairDataset | None, PairDataset | None]:
    """Only the validation and test examples. The training data is read only if they are held out of it."""
    how = _tokenising(options, form, tokenizer, model_limit)
    tables = _tables(how, cache_dir)
    if options.validation_split_percentage is None:
        validation, test = tables.for_scoring()
    else:
        _, validation, test = tables.for_training(seed)
    _report_joined_texts(how, [table for table in (validation, test) if table is not None])
    return _dataset(validation, how), _dataset(test, how)


def pair_max_length(wanted: int | None, model_limit: int | None) -> int:
    return max_length_or_default(wanted, DEFAULT_MAX_LENGTH, model_limit)


def _tokenising(options: PairDataOptions, form: Form, tokenizer: Any, model_limit: int | None) -> Tokenising:
    options.check_form(form)
    max_length = pair_max_length(options.max_length, model_limit)
    return Tokenising(options, form, tokenizer, _template(options, form, tokenizer), max_length)


def _template(options: PairDataOptions, form: Form, tokenizer: Any) -> Template | None:
    template = choose_template(options.chat_template, tokenizer, parse_template_kwargs(options.chat_template_kwargs))
    is_encoder = form == "texts" and tokenizer.eos_token is None and tokenizer.cls_token and tokenizer.sep_token
    if template is not None and is_encoder and (template.is_fallback or options.chat_template == "plain"):
        return replace(template, source=f"{_ENCODER_OPENING}{template.source}")
    return template


def _tables(how: Tokenising, cache_dir: str | None) -> SplitTables:
    key = {
        "job": how.form,
        "names_template": how.options.chat_template is not None,
        **asdict(how.reader),
        **tokenising_key(how.tokenizer, how.template, how.max_length),
        **{flag: getattr(how.options, flag) for flag in _FLAGS_IN_KEY},
    }

    def build(split: Split, writer: TableWriter, limit: int | None) -> dict[str, Any]:
        return PairTableBuilder(split, how).build(writer, limit)

    return SplitTables(how.options, key, how.columns, build, cache_dir)


def _dataset(table: Table | None, how: Tokenising) -> PairDataset | None:
    return None if table is None else PairDataset(table, how.form, how.max_length)


def _report_joined_texts(how: Tokenising, tables: list[Table]) -> None:
    """A model that was tuned on chats is rarely meant to be tuned further without its template."""
    # A table that is held out has the notes of the one that it was drawn from.
    joined = sum({table.folder: table.notes["joined"] for table in tables}.values())
    if not joined:
        return
    fact = f"In {counted(joined, 'row')}, the prompt is joined directly to each answer, with no chat template"
    if how.reader.templates_texts:
        logger.warning("%s, because the prompt has no column of its own.", fact)
    elif how.template is not None and not how.reader.templates_questions:
        logger.info("%s, because the model was last trained that way. To apply one, pass --chat_template.", fact)
    else:
        logger.info("%s.", fact)
