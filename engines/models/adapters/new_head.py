"""A masked language model's adapter as the start of another task, whose model has a new head."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor

from engines.models.adapters import peft_adapter
from engines.models.adapters.names import is_inside
from engines.models.adapters.saved import SavedAdapter, is_plain_lora
from engines.models.heads import gets_new_head, head_modules, peft_task
from engines.models.source import ModelHandle


def adapter_for(path: Path, base: ModelHandle) -> SavedAdapter:
    """Read the adapter that `base` is to run with."""
    saved = SavedAdapter(path)
    if gets_new_head(saved.folder, base.model) and is_plain_lora(saved.config):
        return _UnderNewHead(path, base)
    return saved


class _UnderNewHead(SavedAdapter):
    """The tensors of the old head are left behind, as they are when a full model gets another head."""

    def __init__(self, path: Path, base: ModelHandle) -> None:
        super().__init__(path)
        model: Any = base.model
        self._encoder = [model.base_model_prefix]
        new = (name.rpartition(".")[0] for name, stored_rows in base.new_parameters().items() if not stored_rows)
        heads = head_modules(model)
        self._new = sorted({*heads, *(name for name in new if not is_inside(name, heads))})
        config, names = self.config, map(peft_adapter.base_name, self._stored())
        config.task_type, config.auto_mapping, config.ensure_weight_tying = peft_task(model), None, False
        # A short name such as "dense" would also match layers of the new head.
        config.target_modules = {name.partition(".lora_")[0] for name in names if ".lora_" in name}
        kept = [name for name in config.modules_to_save or () if is_inside(name, self._encoder)]
        config.modules_to_save = [*kept, *self._new]
        if isinstance(rows := config.trainable_token_indices, dict):
            config.trainable_token_indices = {name: ids for name, ids in rows.items() if is_inside(name, self._encoder)}

    def check_complete(self, missing: Collection[str], supplied: Collection[str]) -> None:
        super().check_complete([name for name in missing if not self._is_new(name)], supplied)

    def _is_new(self, name: str) -> bool:
        return is_inside(peft_adapter.base_name(name), self._new)

    def _stored(self) -> dict[str, Tensor]:
        stored = super()._stored().items()
        return {key: tensor for key, tensor in stored if is_inside(peft_adapter.base_name(key), self._encoder)}
