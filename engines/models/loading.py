"""Turns what a caller passes as a model into a handle for training, or loads it onto one device for inference."""

from typing import Any

import torch
from torch import nn

from engines.errors import UsageError
from engines.models import quantised
from engines.models.heads import head_modules
from engines.models.source import BorrowedModule, EarlierRun, ModelHandle, ModelSource, materialise
from engines.optim.optimizers import FACTORY_FORM


def handle_of(model: Any, seed: int, earlier: EarlierRun | None = None) -> ModelHandle:
    """Return the handle for a torch module or a `ModelSource`. `earlier` is the run that is being resumed, if any."""
    if isinstance(model, ModelSource) and model.adapter_folder is not None:
        from engines.models.adapters.source import Adapted

        model = Adapted(model)
    if isinstance(model, ModelSource):
        return (model if earlier is None else model.continuing(earlier)).handle(seed)
    if type(model).__module__.startswith("deepspeed.") or isinstance(model, nn.parallel.DistributedDataParallel):
        raise UsageError(
            f"the model is already wrapped in a {type(model).__name__}. Pass the plain module, with your optimizer as "
            f"a factory: train_clm_ds(module, data, Settings(deepspeed=...), {FACTORY_FORM})."
        )
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model must be a torch module or engines.Pretrained(name), not a {type(model).__name__}.")
    return BorrowedModule(model)


def load_model(
    source: ModelSource, device: torch.device, dtype: torch.dtype | None = None, bits: int | None = None
) -> nn.Module:
    """Load a model for inference. It must stay on `device`.

    By default it has its stored dtype, and an adapter's base model is quantised as it was in training.
    """
    if source.adapter_folder is not None:
        from engines.models.adapters.source import load_adapted

        return load_adapted(source, device, dtype, bits)
    handle = source.handle(seed=0)
    if new := [name for name, stored_rows in handle.new_parameters().items() if not stored_rows]:
        name = handle.reference().get("name_or_path", "the model")
        raise UsageError(f"{name} has no trained {new[0]}, so its outputs would be random. Fine-tune it first.")
    if bits is None:
        return materialise(handle, device, dtype)
    model = handle.model.requires_grad_(False)
    layers = quantised.replace_layers(model, bits, excluded=map(model.get_submodule, head_modules(model)))
    return materialise(handle, device, dtype, layers)
