"""The special tokens that the data needs and a frozen language model may not know."""

from typing import Any

import numpy as np

from finetune.inputs.cache.table import Table
from finetune.inputs.clm.examples import ClmExamples
from finetune.modeling.loading import load_generation_config
from finetune.modeling.options import ModelOptions

_TOKENS_AT_ONCE = 1 << 22


def unlearned_tokens(
    options: ModelOptions, config: Any, tokenizer: Any, examples: ClmExamples
) -> tuple[set[int], set[int]]:
    """The tokens that the model has not learned, and those of which only its weights can tell.

    A base model's tokenizer often has chat markers that pretraining never used. That shows in the data ending its
    answers with a token on which the model does not stop.
    """
    named = set(tokenizer.convert_tokens_to_ids([*options.added_tokens, *options.added_special_tokens]))
    stops = load_generation_config(options, config).eos_token_id
    own_stops = {*([stops] if isinstance(stops, int) else stops or ())}
    if options.tokenizer_name is None:
        own_stops.add(tokenizer.eos_token_id)
    used = _used(set(tokenizer.get_added_vocab().values()), examples.train.table)
    if own_stops.issuperset(examples.stop_token_ids):
        return named, used
    return named | (used - own_stops - {getattr(config.get_text_config(), "bos_token_id", None)}), used


def _used(tokens: set[int], table: Table) -> set[int]:
    # The whole table is mapped from its file, where a selection of its rows would be copied.
    ids, wanted = Table(table.folder).values("ids"), sorted(tokens)
    chunks = (ids[start : start + _TOKENS_AT_ONCE] for start in range(0, len(ids), _TOKENS_AT_ONCE))
    return {int(token) for chunk in chunks for token in np.unique(chunk[np.isin(chunk, wanted)])}
