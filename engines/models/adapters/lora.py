"""What a new adapter trains in a given model: its layers, the model's head, and some rows of its embeddings."""

import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from peft import LoraConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from engines.errors import UsageError
from engines.models import transformers_adapter
from engines.models.heads import head_modules
from engines.models.source import Blueprint
from engines.world import World

logger = logging.getLogger(__name__)

_ALL_LINEAR = ("all-linear", "all")
_ADAPTABLE = (nn.Linear, Conv1D, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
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

    def config_for(self, base: Blueprint) -> LoraConfig:
        model: Any = base.model
        modules = dict(model.named_modules())
        _check_names("--lora_modules_to_save", self.modules_to_save, _with_parameters(modules))
        new = [name.rpartition(".")[0] for name, kept in base.new_parameters().items() if not kept]
        whole = _outermost([*head_modules(model), *new, *_matching(self.modules_to_save, modules)])
        embeddings = _embeddings(model)
        is_tied = len({id(modules[name].weight) for name in embeddings}) < len(embeddings)
        if stays_tied := is_tied and any(name in whole for name in embeddings):
            whole = _outermost([*whole, *embeddings])
        ids = self.rows_for(base)
        rows = {name: ids for name in embeddings if ids and not _is_inside(name, whole)}
        targets = self._targets(model, [*whole, *rows])
        if rows:
            shown = ", ".join(map(str, ids[:8])) + ", ..." * (len(ids) > 8)
            logger.info("The base model has not learned the tokens %s, so their embedding rows train too.", shown)
        return LoraConfig(
            task_type=_task_type(model),
            r=self.r,
            lora_alpha=self.lora_alpha,
            lora_dropout=self.lora_dropout,
            use_dora=self.use_dora,
            use_rslora=self.use_rslora,
            target_modules=targets,
            fan_in_fan_out=any(isinstance(modules[name], Conv1D) for name in _matching(targets, modules)),
            modules_to_save=whole or None,
            # peft gives a tied output layer the input layer's rows by itself.
            trainable_token_indices=({embeddings[0]: ids} if is_tied else rows) if rows else None,
            ensure_weight_tying=stays_tied,
        )

    def rows_for(self, base: Blueprint) -> list[int]:
        """The tokens that the frozen embeddings would leave without a meaning."""
        if not (embeddings := _embeddings(base.model)):
            return []
        size = min(len(base.model.get_parameter(f"{name}.weight")) for name in embeddings)
        kept = base.new_parameters().get(f"{embeddings[0]}.weight", size)
        ids = {*self.token_ids, *range(kept, size)}
        if doubtful := set(self.token_ids_if_blank) - ids:
            ids |= _blank_rows(base, embeddings, doubtful)
        return sorted(ids)

    def _targets(self, model: Any, taken: list[str]) -> list[str]:
        """`taken` names the modules that train in another way."""
        modules = dict(model.named_modules())
        taken = [*taken, *_never_called(modules)]
        free = [name for name, m in modules.items() if isinstance(m, _ADAPTABLE) and not _is_inside(name, taken)]
        named = [name for name in self.target_modules if name not in _ALL_LINEAR]
        _check_names("--lora_target_modules", named, free)
        chosen = _matching(named, free)
        if len(named) < len(self.target_modules) or not named:
            is_text, embeddings = transformers_adapter.inner_model(model) is not None, _embeddings(model)
            chosen += [name for name in free if name not in embeddings and _is_usual_target(modules[name], is_text)]
        if not chosen:
            raise UsageError(f"{type(model).__name__} has no linear layers to adapt. Pass --lora_target_modules.")
        # Servers such as vLLM know the short names. One that would match other modules too is spelled out.
        short = {next(iter(_matching_ends(name, named)), name.rpartition(".")[2]) for name in chosen}
        exact = [end for end in short if set(_matching([end], modules)) <= set(chosen)]
        return sorted({*exact, *set(chosen).difference(_matching(exact, chosen))})


def _blank_rows(base: Blueprint, embeddings: list[str], tokens: set[int]) -> set[int]:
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


def _embeddings(model: Any) -> list[str]:
    """The modules with a row for each token: the input layer, then the output layer if there is one."""
    if transformers_adapter.inner_model(model) is None:
        return []
    name_of = {module: name for name, module in model.named_modules()}
    return [
        name_of[module]
        for module in (model.get_input_embeddings(), model.get_output_embeddings())
        if module is not None
    ]


def _is_usual_target(module: nn.Module, is_text: bool) -> bool:
    # peft cannot copy timm's own kinds of convolution, which pad or standardise differently.
    return isinstance(module, nn.Linear | Conv1D) or (not is_text and type(module) is nn.Conv2d and module.groups == 1)


def _never_called(modules: dict[str, nn.Module]) -> Iterator[str]:
    """Layers whose weight their parent reads itself, so that an adapter on them would have no effect."""
    for name, module in modules.items():
        if isinstance(module, nn.MultiheadAttention):
            yield f"{name}.out_proj"
        # timm's BEiT, EVA and Swin V2.
        elif getattr(module, "q_bias", None) is not None and not getattr(module, "qkv_bias_separate", True):
            yield f"{name}.qkv"


def _with_parameters(modules: dict[str, nn.Module]) -> list[str]:
    return [name for name, module in modules.items() if name and next(module.parameters(), None) is not None]


def _check_names(flag: str, ends: Iterable[str], names: list[str]) -> None:
    """peft passes over a name that matches nothing, so long as another one does."""
    if unknown := [end for end in ends if not _matching([end], names)]:
        known = sorted({last for name in names if not (last := name.rpartition(".")[2]).isdigit()})
        raise UsageError(
            f"{flag}: {unknown[0]!r} names no module that can train this way. Choose from {', '.join(known)}."
        )


def _matching(ends: Collection[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if _matching_ends(name, ends)]


def _matching_ends(name: str, ends: Collection[str]) -> list[str]:
    return [end for end in ends if f".{name}".endswith(f".{end}")]


def _is_inside(name: str, modules: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def _outermost(names: list[str]) -> list[str]:
    return sorted(name for name in set(names) if not _is_inside(name, set(names) - {name}))
