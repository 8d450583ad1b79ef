"""The training, validation and test examples of a preference job, from the flags and a tokenizer."""

import logging
from dataclasses import asdict, replace
from typing import Any

from engines.data.parts import Parts
from finetune.inputs.cache.table import TableWriter
from finetune.inputs.chat.options import parse_template_kwargs
from finetune.inputs.chat.template import TRAINED_WITHOUT_TEMPLATE, Template, choose_template, keep_template
from finetune.inputs.mixing import count_per_epoch
from finetune.inputs.options import max_length_or_default
from finetune.inputs.pairs.building import PairTableBuilder, Tokenising
from finetune.inputs.pairs.dataset import PairDataset
from finetune.inputs.pairs.options import DEFAULT_MAX_LENGTH, Form, PairDataOptions
from finetune.inputs.readers import Split
from finetune.inputs.rows import counted
from finetune.inputs.sources import all_sources
from finetune.inputs.tokenising.splits import (
    Examples,
    SourceTables,
    SplitLoader,
    notes_of,
    stop_token_ids,
    tokenising_key,
)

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
    train, validation, test = _loader(how, cache_dir).for_training(seed)
    all_notes = notes_of(train, validation, test)
    _report_joined_texts(how, all_notes)
    is_used = bool(options.chat_template) or any(notes["chats"] for notes in all_notes)
    keep_template(how.template, tokenizer, is_used=is_used, kwargs_flag=options.chat_template_kwargs)
    if count_per_epoch(train, _joined_beyond_chats) > 0:
        tokenizer.init_kwargs[TRAINED_WITHOUT_TEMPLATE] = True
    return Examples(train, validation, test, stop_token_ids(train), how.max_length)


def load_scored_pairs(
    options: PairDataOptions,
    tokenizer: Any,
    *,
    form: Form = "texts",
    model_limit: int | None,
    cache_dir: str | None,
    seed: int,
) -> tuple[PairDataset | Parts | None, PairDataset | Parts | None]:
    """Only the validation and test examples. The training data is read only if they are held out of it."""
    how = _tokenising(options, form, tokenizer, model_limit)
    validation, test = _loader(how, cache_dir).for_scoring(seed)
    _report_joined_texts(how, notes_of(validation, test))
    return validation, test


def pair_max_length(wanted: int | None, model_limit: int | None) -> int:
    return max_length_or_default(wanted, DEFAULT_MAX_LENGTH, model_limit)


def _tokenising(options: PairDataOptions, form: Form, tokenizer: Any, model_limit: int | None) -> Tokenising:
    for source in all_sources(options):
        source.options.check_form(form)
    max_length = pair_max_length(options.max_length, model_limit)
    return Tokenising(options, form, tokenizer, _template(options, form, tokenizer), max_length)


def _template(options: PairDataOptions, form: Form, tokenizer: Any) -> Template | None:
    template = choose_template(options.chat_template, tokenizer, parse_template_kwargs(options.chat_template_kwargs))
    is_encoder = form == "texts" and tokenizer.eos_token is None and tokenizer.cls_token and tokenizer.sep_token
    if template is not None and is_encoder and (template.is_fallback or options.chat_template == "plain"):
        return replace(template, source=f"{_ENCODER_OPENING}{template.source}")
    return template


def _loader(how: Tokenising, cache_dir: str | None) -> SplitLoader[PairDataOptions, PairDataset]:
    shared = tokenising_key(how.tokenizer, how.template, how.max_length)
    return SplitLoader(
        how.options,
        lambda own: _tables(replace(how, options=own), shared),
        lambda table: PairDataset(table, how.form, how.max_length),
        cache_dir,
    )


def _tables(how: Tokenising, shared_key: dict[str, Any]) -> SourceTables:
    key = {
        "job": how.form,
        "names_template": how.options.chat_template is not None,
        **asdict(how.reader),
        **shared_key,
        **{flag: getattr(how.options, flag) for flag in _FLAGS_IN_KEY},
    }

    def build(split: Split, writer: TableWriter, limit: int | None) -> dict[str, Any]:
        return PairTableBuilder(split, how).build(writer, limit)

    return SourceTables(key, how.columns, build)


def _joined_beyond_chats(dataset: PairDataset) -> float:
    """How many more of the examples are joined texts than chats. The notes count rows, held out or not."""
    joined, chats = dataset.table.notes["joined"], dataset.table.notes["chats"]
    return len(dataset) * (joined - chats) / (joined + chats)


def _report_joined_texts(how: Tokenising, all_notes: list[dict[str, Any]]) -> None:
    """A model that was tuned on chats is rarely meant to be tuned further without its template."""
    joined = sum(notes["joined"] for notes in all_notes)
    if not joined:
        return
    fact = f"In {counted(joined, 'row')}, the prompt is joined directly to each answer, with no chat template"
    if how.reader.templates_texts:
        logger.warning("%s, because the prompt has no column of its own.", fact)
    elif how.template is not None and not how.reader.templates_questions:
        logger.info("%s, because the model was last trained that way. To apply one, pass --chat_template.", fact)
    else:
        logger.info("%s.", fact)
