"""The part of a model that belongs to its task, and that pretraining may not have made."""

from typing import Any

from engines.models import transformers_adapter


def may_be_new(model: Any, name: str) -> bool:
    """Whether a transformers model's tensor is a head's, or that of a pooler, which pretraining may not have used."""
    return name != "." and (not name.startswith(f"{model.base_model_prefix}.") or ".pooler." in name)


def head_modules(model: Any) -> list[str]:
    """A classifier's last layers, in a model of transformers' or timm's. A language model has none."""
    if transformers_adapter.inner_model(model) is not None:
        heads = [] if model.can_generate() else [child for child in model.children() if child is not model.base_model]
    else:
        found = model.get_classifier() if hasattr(model, "get_classifier") else ()
        heads = list(found) if isinstance(found, tuple) else [found]
    return [name for name, module in model.named_modules() if module in heads and list(module.parameters())]
