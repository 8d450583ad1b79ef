"""The special tokens that the data needs and a frozen language model may not know."""

from typing import Any

import numpy as np

from finetune.inputs.cache.table import Table
from finetune.inputs.mixing import members
from finetune.inputs.tokenising.splits import Examples, TableDataset
from finetune.modeling.loading import eos_token_ids, load_generation_config
from finetune.modeling.options import ModelOptions


def unlearned_tokens(
    options: ModelOptions, config: Any, tokenizer: Any, examples: Examples[TableDataset]
) -> tuple[set[int], set[int]]:
    """Return the tokens that the model has not learned, and those for which only its weights can tell.

    A base model's tokenizer often has chat markers that pretraining never used. The sign of that is data whose
    completions end with a token on which the model does not stop.
    """
    named = set(tokenizer.convert_tokens_to_ids([*options.added_tokens, *options.added_special_tokens]))
    own_stops = set(eos_token_ids(load_generation_config(options, config)))
    if options.tokenizer_name is None and options.eos_token is None:
        own_stops.add(tokenizer.eos_token_id)
    added = set(tokenizer.get_added_vocab().values())
    used = {token for source in members(examples.train) for token in _used(added, source.table)}
    if own_stops.issuperset(examples.stop_token_ids):
        return named, used
    return named | (used - own_stops - {getattr(config.get_text_config(), "bos_token_id", None)}), used


def _used(tokens: set[int], table: Table) -> set[int]:
    """Those of `tokens` that are in the table, or in the rows that were held out of it."""
    whole, wanted = table.unselected(), sorted(tokens)

    def find() -> list[int]:
        return sorted(
            {int(token) for ids in whole.value_chunks("ids") for token in np.unique(ids[np.isin(ids, wanted)])}
        )

    return set(whole.remembered(["used", wanted], find))
