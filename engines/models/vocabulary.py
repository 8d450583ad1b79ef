"""Resizing for added tokens: every table with a row per token grows, not only the embeddings and the output layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from engines.models.formats import named_tensors


def other_table_sizes(config: Any) -> dict[str, int]:
    """Return the config's other vocabulary sizes, such as Gemma's `vocab_size_per_layer_input`."""
    entries = vars(config.get_text_config()).items()
    return {key: size for key, size in entries if key.startswith("vocab_size_") and isinstance(size, int)}


def grow_other_tables(config: Any, stored_size: int) -> None:
    """Raise the config's other vocabulary sizes to its `vocab_size`, if that has grown."""
    text_config = config.get_text_config()
    if text_config.vocab_size <= stored_size:
        return
    for key, size in other_table_sizes(config).items():
        setattr(text_config, key, max(size, text_config.vocab_size))
    # Gemma 3n looks up every token from some id onwards in its table of audio tokens.
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        if hasattr(part, "vocab_offset") and part.vocab_offset + part.vocab_size == stored_size:
            part.vocab_size = text_config.vocab_size - part.vocab_offset


class VocabularyGrowth:
    """The rows that a model's token tables have beyond the stored ones. `stored` holds the shapes in its files."""

    def __init__(self, model: Any, stored: Mapping[str, torch.Size]) -> None:
        self._model, self._stored, self._tensors = model, stored, named_tensors(model)
        self._size = getattr(model.config.get_text_config(), "vocab_size", 0)

    def has_grown(self, name: str) -> bool:
        shape, stored = self._tensors[name].shape, self._stored[name]
        if stored[1:] != shape[1:] or stored[:1] >= shape[:1]:
            return False
        if shape[0] == self._size or self._owner(name) is self._model.get_output_embeddings():
            return True
        return isinstance(self._owner(name), nn.Embedding) and shape[0] - stored[0] == self._added_tokens()

    def first_new_token(self, name: str) -> int | None:
        """Return the first added token of a table that has grown, or None if its rows are not indexed by token id."""
        if self._starts_late(name):
            return None
        # An embedding may have had fewer rows than there were tokens, or spare ones: Mllama's has eight.
        is_embedding = isinstance(self._owner(name), nn.Embedding)
        return self._size - self._added_tokens() if is_embedding else self._stored[name][0]

    def extended(self, name: str, table: Tensor) -> Tensor:
        """Append the new rows. They are the mean of the old ones, unless the model relies on another value."""
        if self._starts_late(name):
            # The last row of Gemma 3n's table of audio tokens is also their padding.
            row = table[-1:]
        elif self._ended_early(name) or not table.is_floating_point():
            # Tokens past the end of a table were given its first row. A table of expert indices has no mean.
            row = table[:1]
        else:
            row = table.mean(dim=0, keepdim=True, dtype=torch.float32).to(table.dtype)
        return torch.cat([table, row.expand(len(self._tensors[name]) - len(table), *table.shape[1:])])

    def _owner(self, name: str) -> nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])

    def _starts_late(self, name: str) -> bool:
        """Whether it is an embedding of the last tokens only."""
        return isinstance(self._owner(name), nn.Embedding) and len(self._tensors[name]) < self._size

    def _ended_early(self, name: str) -> bool:
        """Whether it is an embedding that was stored for the first tokens only."""
        return isinstance(self._owner(name), nn.Embedding) and self._stored[name][0] < self._size - self._added_tokens()

    def _added_tokens(self) -> int:
        embeddings = getattr(self._model.get_input_embeddings(), "weight", None)
        names = (name for name in self._stored if self._tensors[name] is embeddings)
        return next((len(self._tensors[name]) - self._stored[name][0] for name in names), 0)
