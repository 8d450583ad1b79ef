"""Merges an adapter into its base model's weights, one layer at a time."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from engines.distributed.world import World
from engines.errors import UsageError
from engines.models import transformers_adapter
from engines.models.adapters import peft_adapter
from engines.models.adapters.source import AdaptedHandle
from engines.models.formats import FolderFormat, named_tensors


def merged_format(adapted: AdaptedHandle) -> FolderFormat:
    """Return the base model's format, with the embeddings untied if the adapter has made them differ."""
    model: Any = adapted.base.model
    if transformers_adapter.inner_model(model) is None or not _has_tied_weights(model):
        return adapted.base.format
    if _parameters(adapted.model.get_input_embeddings()) == _parameters(adapted.model.get_output_embeddings()):
        return adapted.base.format
    model = copy.deepcopy(model)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    head = model.get_output_embeddings()
    # The same setting ties the bias of BERT's output layer to a parameter of its head.
    for name, parameter in list(head.named_parameters()):
        setattr(head, name, copy.deepcopy(parameter))
    return adapted.base.format.for_model(model)


def merged_tensors(adapted: AdaptedHandle, dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
    """Yield the merged tensors, a tied one under each of its names. Sums are computed in fp32 and rounded once."""
    _refuse_tied_layers(adapted.model)
    try:
        peft_adapter.check_merge(adapted.model)
        yield from _layer_by_layer(adapted, dtype)
    except UsageError:
        raise
    except (NotImplementedError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".") or "its method has no way to"
        raise UsageError(f"peft cannot merge this adapter: {cause}. Export it without --merge.") from error


def _refuse_tied_layers(model: Any) -> None:
    """Zamba's layers share weights, and each has its own adapter. Only the embeddings can be untied."""
    first_with: dict[int, str] = {}
    for name, wrapper in peft_adapter.wrappers(model).items():
        if peft_adapter.is_lora(wrapper) and isinstance(layer := wrapper.get_base_layer(), nn.Linear):
            first = first_with.setdefault(id(layer.weight), name)
            if first != name:
                raise UsageError(
                    f"{peft_adapter.base_name(first)} and {peft_adapter.base_name(name)} share one weight, and each "
                    "has its own adapter, so they cannot be merged. Export the adapter without --merge."
                )


def _layer_by_layer(adapted: AdaptedHandle, dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
    def dtype_of(name: str) -> torch.dtype:
        return adapted.base.dtype_of(name) if dtype is None else dtype

    tensors, wrappers = named_tensors(adapted.model), peft_adapter.wrappers(adapted.model)
    names_of = defaultdict(list)
    for name, tensor in tensors.items():
        names_of[id(tensor)].append(name)
    place_of = {f"{owner}.{key}": (owner, key) for owner, wrapper in wrappers.items() for key in wrapper.state_dict()}
    waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for first_name, value in adapted.tensors(World(torch.device("cpu"))):
        for name in names_of[id(tensors[first_name])]:
            if name not in place_of:
                own = peft_adapter.base_name(name)
                yield own, value.to(dtype_of(own)) if isinstance(tensors[name], nn.Parameter) else value
                continue
            owner, key = place_of[name]
            waiting[owner][key] = value
            if len(waiting[owner]) == len(wrappers[owner].state_dict()):
                own = peft_adapter.base_name(owner)
                for key, merged in _merged(wrappers[owner], waiting.pop(owner), dtype_of(f"{own}.weight")).items():
                    yield f"{own}.{key}", merged


@torch.no_grad()
def _merged(skeleton: nn.Module, values: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    wrapper, is_summed = copy.deepcopy(skeleton), peft_adapter.is_summed(skeleton)
    for key, _ in wrapper.named_parameters(remove_duplicate=False):
        # peft adds in place, and a tied layer has the same values.
        values[key] = values[key].to(torch.float32, copy=True) if is_summed else values[key].to(dtype)
    wrapper.load_state_dict(values, assign=True)
    module = peft_adapter.merged(wrapper)
    return module.state_dict() | {key: parameter.detach().to(dtype) for key, parameter in module.named_parameters()}


def _has_tied_weights(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def _parameters(module: nn.Module) -> set[int]:
    return {id(parameter) for name, parameter in module.named_parameters() if not name.endswith("bias")}
