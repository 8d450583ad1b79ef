"""What a new adapter trains in a given model: its layers, the model's head, and some rows of its embeddings."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from peft import LoraConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from engines.distributed.world import World
from engines.models import transformers_adapter
from engines.models.adapters import targets
from engines.models.adapters.folder import AdapterRecords
from engines.models.adapters.names import check_names, is_inside, matching
from engines.models.adapters.targets import embedding_names
from engines.models.heads import head_modules
from engines.models.source import ModelHandle

logger = logging.getLogger(__name__)

_TARGET_KEYS = ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern")
_BLANK_SHARE = 0.01
_ROWS_SAMPLED = 1000


@dataclass(frozen=True, kw_only=True)
class Lora:
    """The first five mean what they do to peft's `LoraConfig`."""

    r: int
    lora_alpha: int
    lora_dropout: float = 0.0
    use_dora: bool = False
    use_rslora: bool = False
    target_modules: tuple[str, ...] = ()
    modules_to_save: tuple[str, ...] = ()
    token_ids: Collection[int] = ()
    """Tokens whose embedding rows train. So do the rows that the base model lacks."""
    token_ids_if_blank: Collection[int] = ()
    """Tokens whose rows train if pretraining left them at zero."""

    def config_for(self, base: ModelHandle, resumed: AdapterRecords | None = None) -> LoraConfig:
        """A run that is `resumed` with the same flags keeps its targets, whatever would be chosen today."""
        model: Any = base.model
        modules = dict(model.named_modules())
        check_names("--lora_modules_to_save", self.modules_to_save, _with_parameters(modules))
        new = [name.rpartition(".")[0] for name, kept in base.new_parameters().items() if not kept]
        whole = _outermost([*head_modules(model), *new, *matching(self.modules_to_save, modules)])
        embeddings = embedding_names(model)
        is_tied = len({id(modules[name].weight) for name in embeddings}) < len(embeddings)
        if stays_tied := is_tied and any(name in whole for name in embeddings):
            whole = _outermost([*whole, *embeddings])
        ids = self.rows_for(base)
        tables = dict.fromkeys(embeddings, ids) | _other_added_rows(base, embeddings)
        rows = {name: own for name, own in tables.items() if own and not is_inside(name, whole)}
        chosen = self._targets(model, [*whole, *rows], resumed)
        if rows and ids:
            shown = ", ".join(map(str, ids[:8])) + ", ..." * (len(ids) > 8)
            logger.info("The base model has not learned the tokens %s, so their embedding rows train too.", shown)
        if is_tied:
            # peft gives a tied output layer the input layer's rows by itself.
            rows.pop(embeddings[1], None)
        return LoraConfig(
            task_type=_task_type(model),
            r=self.r,
            lora_alpha=self.lora_alpha,
            lora_dropout=self.lora_dropout,
            use_dora=self.use_dora,
            use_rslora=self.use_rslora,
            fan_in_fan_out=any(
                isinstance(modules[name], Conv1D) for name in matching(chosen["target_modules"], modules)
            ),
            modules_to_save=whole or None,
            trainable_token_indices=rows or None,
            ensure_weight_tying=stays_tied,
            **chosen,
        )

    def rows_for(self, base: ModelHandle) -> list[int]:
        """The tokens that the frozen embeddings would leave without a meaning."""
        if not (embeddings := embedding_names(base.model)):
            return []
        size = min(len(base.model.get_parameter(f"{name}.weight")) for name in embeddings)
        kept = base.new_parameters().get(f"{embeddings[0]}.weight", size)
        ids = {*self.token_ids, *range(kept, size)}
        if doubtful := set(self.token_ids_if_blank) - ids:
            ids |= _blank_rows(base, embeddings, doubtful)
        return sorted(ids)

    def _targets(self, model: Any, taken: list[str], resumed: AdapterRecords | None) -> dict[str, Any]:
        """As LoraConfig's keywords. `taken` names the modules that train in another way."""
        if resumed is not None and resumed.asked_targets == sorted(self.target_modules):
            return {key: resumed.config[key] for key in _TARGET_KEYS}
        if resumed is not None and resumed.asked_targets is None:
            modules, parameters = targets.legacy_targets(model, self.target_modules, taken)
        else:
            only_for_layers = "--use_dora" if self.use_dora else "--lora_dropout" if self.lora_dropout else None
            modules, parameters = targets.choose_targets(model, self.target_modules, taken, only_for_layers)
        # As in peft, projections that are fused share one adapter, of their ranks together and at the same scale.
        fused = {name: count for name, count in parameters.items() if count > 1}
        return {
            "target_modules": modules,
            "target_parameters": sorted(parameters) or None,
            "rank_pattern": {name: count * self.r for name, count in fused.items()},
            "alpha_pattern": {name: count * self.lora_alpha for name, count in fused.items()},
        }


def _other_added_rows(base: ModelHandle, embeddings: list[str]) -> dict[str, list[int]]:
    """Of each further table that has grown with the vocabulary, such as Gemma 4's embeddings for each layer."""
    rows, known = {}, [base.model.get_parameter(f"{name}.weight") for name in embeddings]
    for name, kept in base.new_parameters().items():
        owner = name.rpartition(".")[0]
        table = base.model.get_submodule(owner)
        if kept and isinstance(table, nn.Embedding) and not any(table.weight is weight for weight in known):
            rows[owner] = list(range(kept, table.num_embeddings))
    return rows


def _blank_rows(base: ModelHandle, embeddings: list[str], tokens: set[int]) -> set[int]:
    """Only these rows and a sample of the others are read."""
    modules = {f"{name}.weight": base.model.get_submodule(name) for name in embeddings}
    wanted = modules.keys() & base.names
    tables = ((name, tensor) for name, tensor in base.tensors(World(torch.device("cpu"))) if name in wanted)
    blank = set()
    for name, table in islice(tables, len(wanted)):
        usual = table[:: max(len(table) // _ROWS_SAMPLED, 1)].float().norm(dim=1).median()
        # The padding token's row is meant to be zero, unless the output layer uses it too.
        padding = getattr(modules[name], "padding_idx", None) if len(wanted) == len(modules) else None
        blank |= {token for token in tokens - {padding} if table[token].float().norm() < _BLANK_SHARE * usual}
    return blank


def _task_type(model: Any) -> str | None:
    if transformers_adapter.inner_model(model) is None:
        return None
    return "CAUSAL_LM" if model.can_generate() else "SEQ_CLS"


def _with_parameters(modules: dict[str, nn.Module]) -> list[str]:
    return [name for name, module in modules.items() if name and next(module.parameters(), None) is not None]


def _outermost(names: list[str]) -> list[str]:
    return sorted(name for name in set(names) if not is_inside(name, set(names) - {name}))
