"""A model whole on one device, to be used and not trained."""

import torch
from torch import nn

from engines.distributed.world import World
from engines.errors import UsageError
from engines.models import quantised
from engines.models.formats import named_tensors
from engines.models.heads import head_modules
from engines.models.source import ModelHandle, ModelSource


def load_model(
    source: ModelSource, device: torch.device, dtype: torch.dtype | None = None, bits: int | None = None
) -> nn.Module:
    """By default in the stored dtype, and under an adapter quantised as in training. It must stay on `device`."""
    if source.adapter_folder is not None:
        from engines.models.adapters.source import load_adapted

        return load_adapted(source, device, dtype, bits)
    handle = source.handle(seed=0)
    if new := [name for name, kept in handle.new_parameters().items() if not kept]:
        name = handle.reference().get("name_or_path", "the model")
        raise UsageError(f"{name} has no trained {new[0]}, so its answers would be random. Fine-tune it first.")
    if bits is None:
        return materialise(handle, device, dtype)
    model = handle.model.requires_grad_(False)
    layers = quantised.replace_layers(model, bits, spared=map(model.get_submodule, head_modules(model)))
    return materialise(handle, device, dtype, layers)


@torch.no_grad()
def materialise(
    handle: ModelHandle,
    device: torch.device,
    dtype: torch.dtype | None = None,
    layers: dict[str, quantised.Quantised] | None = None,
) -> nn.Module:
    """Give a blueprint's model its weights. `layers` have replaced some of its own, by the names of their weights."""
    tensors = named_tensors(handle.model)
    for name, value in handle.tensors(World(device)):
        if layers and name in layers:
            layers[name].take(value, device)
        elif isinstance(tensor := tensors[name], nn.Parameter):
            # In place, so that ties hold; and a copy, so that the model does not depend on its files.
            loaded = value.to(device, dtype or handle.dtype, copy=True)
            torch.utils.swap_tensors(tensor, nn.Parameter(loaded, tensor.requires_grad))
        else:
            tensor.copy_(value)
    for buffer in handle.model.buffers():
        buffer.data = buffer.data.to(device)
    return handle.model.eval()
