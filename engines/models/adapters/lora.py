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
from engines.errors import UsageError
from engines.models.adapters import targets
from engines.models.adapters.folder import AdapterRecords
from engines.models.adapters.names import check_names, is_inside, matching
from engines.models.adapters.targets import embedding_names
from engines.models.heads import head_modules, peft_task
from engines.models.source import ModelHandle

logger = logging.getLogger(__name__)

_TARGET_KEYS = ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern")
_BLANK_NORM_RATIO = 0.01
_ROWS_SAMPLED = 1000


@dataclass(frozen=True, kw_only=True)
class Lora:
    """The options of a new adapter. The first five mean what they do in peft's `LoraConfig`."""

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
        """Build peft's config. A run `resumed` with the same flags keeps its targets, even if the defaults changed."""
        model: Any = base.model
        modules = dict(model.named_modules())
        check_names("--lora_modules_to_save", self.modules_to_save, _with_parameters(modules))
        new = [name.rpartition(".")[0] for name, stored_rows in base.new_parameters().items() if not stored_rows]
        fully_trained = _outermost([*head_modules(model), *new, *matching(self.modules_to_save, modules)])
        embeddings = embedding_names(model)
        is_tied = len({id(modules[name].weight) for name in embeddings}) < len(embeddings)
        stays_tied = is_tied and any(name in fully_trained for name in embeddings)
        if stays_tied:
            fully_trained = _outermost([*fully_trained, *embeddings])
        ids = self.rows_for(base)
        tables = dict.fromkeys(embeddings, ids) | _other_added_rows(base, embeddings)
        rows = {name: own for name, own in tables.items() if own and not is_inside(name, fully_trained)}
        chosen = self._targets(model, [*fully_trained, *rows], resumed)
        if rows and ids:
            _check_rows_can_train(model, embeddings)
            shown = ", ".join(map(str, ids[:8]))
            if len(ids) > 8:
                shown += ", ..."
            logger.info("The base model has not learned the tokens %s, so their embedding rows train too.", shown)
        if is_tied:
            # peft gives a tied output layer the input layer's rows by itself.
            rows.pop(embeddings[1], None)
        return LoraConfig(
            task_type=peft_task(model),
            r=self.r,
            lora_alpha=self.lora_alpha,
            lora_dropout=self.lora_dropout,
            use_dora=self.use_dora,
            use_rslora=self.use_rslora,
            fan_in_fan_out=any(
                isinstance(modules[name], Conv1D) for name in matching(chosen["target_modules"], modules)
            ),
            modules_to_save=fully_trained or None,
            trainable_token_indices=rows or None,
            ensure_weight_tying=stays_tied,
            **chosen,
        )

    def rows_for(self, base: ModelHandle) -> list[int]:
        """Return the tokens whose embedding rows must train, because the base model has not learned them."""
        if not (embeddings := embedding_names(base.model)):
            return []
        size = min(len(base.model.get_parameter(f"{name}.weight")) for name in embeddings)
        stored_rows = base.new_parameters().get(f"{embeddings[0]}.weight", size)
        ids = {*self.token_ids, *range(stored_rows, size)}
        if candidates := set(self.token_ids_if_blank) - ids:
            ids |= _blank_rows(base, embeddings, candidates)
        return sorted(ids)

    def _targets(self, model: Any, taken: list[str], resumed: AdapterRecords | None) -> dict[str, Any]:
        """Return the targets as keywords of `LoraConfig`. `taken` names the modules that train in another way."""
        if resumed is not None and resumed.asked_targets == sorted(self.target_modules):
            return {key: resumed.config[key] for key in _TARGET_KEYS}
        if resumed is not None and resumed.asked_targets is None:
            modules, parameters = targets.legacy_targets(model, self.target_modules, taken)
        else:
            layers_only_flag = None
            if self.use_dora:
                layers_only_flag = "--use_dora"
            elif self.lora_dropout:
                layers_only_flag = "--lora_dropout"
            modules, parameters = targets.choose_targets(model, self.target_modules, taken, layers_only_flag)
        # As in peft, fused projections share one adapter, with the sum of their ranks and the same scale.
        fused = {name: count for name, count in parameters.items() if count > 1}
        return {
            "target_modules": modules,
            "target_parameters": sorted(parameters) or None,
            "rank_pattern": {name: count * self.r for name, count in fused.items()},
            "alpha_pattern": {name: count * self.lora_alpha for name, count in fused.items()},
        }


def _other_added_rows(base: ModelHandle, embeddings: list[str]) -> dict[str, list[int]]:
    """Return the added rows of other tables that grew with the vocabulary, such as Gemma 4's per-layer embeddings."""
    rows, known = {}, [base.model.get_parameter(f"{name}.weight") for name in embeddings]
    for name, stored_rows in base.new_parameters().items():
        owner = name.rpartition(".")[0]
        table = base.model.get_submodule(owner)
        if stored_rows and isinstance(table, nn.Embedding) and not any(table.weight is weight for weight in known):
            rows[owner] = list(range(stored_rows, table.num_embeddings))
    return rows


def _blank_rows(base: ModelHandle, embeddings: list[str], tokens: set[int]) -> set[int]:
    """Return the tokens whose embeddings are near zero. Only their rows and a sample of the others are read."""
    modules = {f"{name}.weight": base.model.get_submodule(name) for name in embeddings}
    wanted = modules.keys() & base.names
    tables = ((name, tensor) for name, tensor in base.tensors(World(torch.device("cpu"))) if name in wanted)
    blank = set()
    for name, table in islice(tables, len(wanted)):
        median_norm = table[:: max(len(table) // _ROWS_SAMPLED, 1)].float().norm(dim=1).median()
        # The padding token's row is meant to be zero, unless the output layer uses it too.
        padding = getattr(modules[name], "padding_idx", None) if len(wanted) == len(modules) else None
        blank |= {
            token for token in tokens - {padding} if table[token].float().norm() < _BLANK_NORM_RATIO * median_norm
        }
    return blank


def _with_parameters(modules: dict[str, nn.Module]) -> list[str]:
    return [name for name, module in modules.items() if name and next(module.parameters(), None) is not None]


def _check_rows_can_train(model: Any, embeddings: list[str]) -> None:
    """peft gives all of an encoder-decoder's token tables the rows of the input embeddings, whether tied or not."""
    if not (model.can_generate() and model.config.is_encoder_decoder):
        return
    weight = model.get_output_embeddings().weight
    first_name = next(name for name, parameter in model.named_parameters() if parameter is weight)
    if first_name != f"{embeddings[0]}.weight":
        raise UsageError(
            f"an adapter cannot learn added tokens for this {type(model).__name__}, whose encoder, decoder and output "
            "layer do not all use its input embeddings. Leave out the added tokens, or --use_peft."
        )


def _outermost(names: list[str]) -> list[str]:
    return sorted(name for name in set(names) if not is_inside(name, set(names) - {name}))
