"""A causal language model's training, validation and test examples, from the flags and a tokenizer."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from engines.data import IGNORE_INDEX
from engines.errors import UsageError
from finetune.inputs.cache.keys import tokenizer_digest
from finetune.inputs.cache.store import Cache
from finetune.inputs.cache.table import Table, compact_dtype
from finetune.inputs.chat.options import parse_template_kwargs
from finetune.inputs.chat.template import TRAINED_WITH_KWARGS, TRAINED_WITHOUT_TEMPLATE, Template, choose_template
from finetune.inputs.clm.building import ClmTableBuilder
from finetune.inputs.clm.options import DEFAULT_MAX_LENGTH, ClmDataOptions
from finetune.inputs.options import SplitName, check_max_length
from finetune.inputs.readers import Split, open_split
from finetune.inputs.rows import counted

logger = logging.getLogger(__name__)


_FLAGS_IN_KEY = (
    "text_column",
    "messages_column",
    "prompt_column",
    "completion_column",
    "train_on_prompt",
    "skip_bad_rows",
)


class ClmDataset:
    """A map-style dataset on a memory-mapped table. Labels are unshifted, and -100 where a token is not trained."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        row = self.table[index]
        input_ids = row["ids"].astype(np.int64)
        labels = np.full_like(input_ids, IGNORE_INDEX)
        for start, end in row["trained"].reshape(-1, 2):
            labels[start:end] = input_ids[start:end]
        return {"input_ids": input_ids, "labels": labels}

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return (self[index] for index in range(len(self)))

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each example."""
        return self.table.lengths("ids")

    @property
    def fingerprint(self) -> str:
        """Equal exactly when the examples are, whatever the path or the machine."""
        return self.table.fingerprint

    def count_targets(self) -> int:
        """The number of trained tokens in all the examples."""
        bounds = self.table.values("trained")
        return int(bounds[1::2].sum() - bounds[::2].sum())


@dataclass(frozen=True)
class ClmExamples:
    train: ClmDataset
    validation: ClmDataset | None
    test: ClmDataset | None
    stop_token_ids: tuple[int, ...]
    """The end-of-turn or EOS tokens that training teaches, at which generation must stop."""
    max_length: int

    def by_split(self) -> dict[str, ClmDataset]:
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: dataset for name, dataset in splits.items() if dataset is not None}


def load_clm_examples(
    options: ClmDataOptions, tokenizer: Any, *, model_limit: int | None, cache_dir: str | None, seed: int
) -> ClmExamples:
    """Tokenise the data, or find it in the cache. Any number of ranks may call this at once.

    `model_limit` is the number of positions that the model has. The chat template that was used is left in
    the tokenizer, with its `--chat_template_kwargs`, so that it is saved with the model.
    """
    max_length = clm_max_length(options.max_length, model_limit)
    template = _template(options, tokenizer)
    splits = [open_split(options, name, cache_dir=cache_dir) for name in ("train", "validation", "test")]
    if splits[0] is None:
        raise UsageError("no training data is named. Pass --train_file or --dataset_name.")
    tables = _Tables(options, tokenizer, template, max_length, Cache(cache_dir))

    if options.validation_split_percentage is None:
        train = tables.of(splits[0], options.max_train_samples)
        validation = None if splits[1] is None else tables.of(splits[1], options.max_eval_samples)
    else:
        train, validation = _hold_out(tables.of(splits[0], None), options, seed)
    test = None if splits[2] is None else tables.of(splits[2], options.max_eval_samples)

    for name, table in (("validation", validation), ("test", test)):
        if table is not None and (shared := int(np.isin(table.digests, train.digests).sum())):
            logger.warning(
                "%s of %s also in the training set, so the %s loss will look better than it is.",
                f"{shared:,}",
                counted(len(table), f"{name} example") + (" is" if shared == 1 else " are"),
                name,
            )
    is_used = any(table is not None and table.notes["uses_template"] for table in (train, validation, test))
    if template is None:
        tokenizer.init_kwargs[TRAINED_WITHOUT_TEMPLATE] = True
    elif is_used or options.chat_template:
        _save_in_tokenizer(template, tokenizer)
    elif options.chat_template_kwargs:
        logger.warning("--chat_template_kwargs has no effect, because no row goes through the chat template.")
    return ClmExamples(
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
    template = _template(options, tokenizer)
    tables = _Tables(options, tokenizer, template, clm_max_length(options.max_length, model_limit), Cache(cache_dir))

    def scored(name: SplitName) -> ClmDataset | None:
        split = open_split(options, name, cache_dir=cache_dir)
        return None if split is None else ClmDataset(tables.of(split, options.max_eval_samples))

    return scored("validation"), scored("test")


class _Tables:
    """Each split's table, under a key that names everything its examples depend on."""

    def __init__(
        self, options: ClmDataOptions, tokenizer: Any, template: Template | None, max_length: int, cache: Cache
    ) -> None:
        self._arguments = options, tokenizer, template, max_length
        self._cache = cache
        self._columns = {"ids": compact_dtype(len(tokenizer)), "trained": compact_dtype(max_length + 1)}
        self._key = {
            "job": "clm",
            "tokenizer": tokenizer_digest(tokenizer),
            "template": template and [template.source, template.is_fallback, json.dumps(template.kwargs)],
            "max_length": max_length,
            **{flag: getattr(options, flag) for flag in _FLAGS_IN_KEY},
        }

    def of(self, split: Split, limit: int | None) -> Table:
        return self._cache.table(
            self._key | {"reading": split.identity, "limit": limit},
            self._columns,
            lambda writer: ClmTableBuilder(split, *self._arguments).build(writer, self._columns, limit),
            files=split.files,
        )


def clm_max_length(wanted: int | None, model_limit: int | None) -> int:
    if wanted is None:
        return min(DEFAULT_MAX_LENGTH, model_limit or DEFAULT_MAX_LENGTH)
    check_max_length(wanted, model_limit)
    return wanted


def _hold_out(table: Table, options: ClmDataOptions, seed: int) -> tuple[Table, Table]:
    """Draw the validation examples by a hash of their tokens and the seed, which no library upgrade changes."""
    assert options.validation_split_percentage is not None
    if len(table) < 2:
        raise UsageError("--validation_split_percentage needs at least two examples, and the data gives one.")
    count = min(max(round(len(table) * options.validation_split_percentage / 100), 1), len(table) - 1)
    # Multiplying by an odd number permutes the 64-bit integers.
    multiplier = np.uint64(xxhash.xxh3_64_intdigest(str(seed).encode()) | 1)
    order = np.argsort(table.digests * multiplier, kind="stable")
    logger.info("Holding out %s of %s for validation.", f"{count:,}", counted(len(table), "example"))
    train, validation = np.sort(order[count:]), np.sort(order[:count])
    return table.select(train[: options.max_train_samples]), table.select(validation[: options.max_eval_samples])


def _template(options: ClmDataOptions, tokenizer: Any) -> Template | None:
    return choose_template(options.chat_template, tokenizer, parse_template_kwargs(options.chat_template_kwargs))


def _save_in_tokenizer(template: Template, tokenizer: Any) -> None:
    if template.is_fallback:
        logger.info("The model has no chat template, so %s is used, and saved with it.", template.name)
    if "strftime_now" in str(template.source):
        logger.warning(
            "%s can write today's date into each chat. Tokenised again on another day, the data would differ, and a "
            "run could not resume on it. Keep the cache, or fix the date in a copy passed as --chat_template.",
            template.name,
        )
    tokenizer.chat_template = template.source
    tokenizer.init_kwargs.pop(TRAINED_WITHOUT_TEMPLATE, None)
    tokenizer.init_kwargs.pop(TRAINED_WITH_KWARGS, None)
    if template.kwargs:
        tokenizer.init_kwargs[TRAINED_WITH_KWARGS] = dict(template.kwargs)
