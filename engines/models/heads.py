"""A model's task head, which a pretrained checkpoint may lack."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from engines.models import transformers_adapter
from engines.models.adapters.folder import AdapterRecords
from engines.system.seeds import derive

MASKED_LM_SUFFIX = "ForMaskedLM"
CLASS_SUFFIXES = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}
"""For each of peft's task types whose adapters hold a head: what follows "For" in the name of the model's class."""


def may_be_new(model: Any, name: str) -> bool:
    """Whether a transformers model's tensor belongs to a head or a pooler, which pretraining may not have used."""
    if model.base_model is model and model.can_generate():
        # Its `base_model_prefix` names none of its modules, as in Llama 4.
        return model.get_submodule(name.rpartition(".")[0]) is model.get_output_embeddings()
    return not name.startswith(f"{model.base_model_prefix}.") or ".pooler." in name


def peft_task(model: Any) -> str | None:
    """Return peft's `task_type` for a model. It has none for a masked language model, or for another library's."""
    if transformers_adapter.inner_model(model) is None or is_masked_lm(model):
        return None
    if model.can_generate():
        return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    return next((task for task, suffix in CLASS_SUFFIXES.items() if f"For{suffix}" in type(model).__name__), "SEQ_CLS")


def is_masked_lm(model: Any) -> bool:
    inner = transformers_adapter.inner_model(model)
    return inner is not None and type(inner).__name__.endswith(MASKED_LM_SUFFIX)


def gets_new_head(adapter: AdapterRecords, model: Any) -> bool:
    """Whether an adapter is a masked language model's, and `model` is for another task."""
    return adapter.base_class.endswith(MASKED_LM_SUFFIX) and bool(head_modules(model))


def head_modules(model: Any) -> list[str]:
    """Return the names of a transformers or timm classifier's head modules. A language model has none."""
    if transformers_adapter.inner_model(model) is not None:
        is_language_model = model.can_generate() or is_masked_lm(model)
        heads = [] if is_language_model else [child for child in model.children() if child is not model.base_model]
    else:
        found = model.get_classifier() if hasattr(model, "get_classifier") else ()
        heads = list(found) if isinstance(found, tuple) else [found]
    return [name for name, module in model.named_modules() if module in heads and list(module.parameters())]


@torch.no_grad()
def draw_new_tensor(skeleton: Any, name: str, seed: int) -> Tensor:
    """Initialise a missing tensor as `from_pretrained` does, but from only the seed and its module's name.

    Its module is initialised first, then each enclosing one, which may initialise it again, as for T5's head.
    `skeleton` is on the meta device, so that nothing else is initialised, and is left there.
    """
    owner, _, attribute = name.rpartition(".")
    module = skeleton.get_submodule(owner).to_empty(device="cpu", recurse=False)
    getattr(module, attribute).zero_()
    with torch.random.fork_rng(devices=[]):
        for model, part in reversed(list(_path_to(skeleton, owner))):
            torch.default_generator.manual_seed(derive(seed, "weights", owner))
            transformers_adapter.initialise(model, part)
    tensor = getattr(module, attribute).detach()
    module.to_empty(device="meta", recurse=False)
    return tensor


def _path_to(model: Any, name: str) -> Iterator[tuple[Any, nn.Module]]:
    """Yield the modules from `model` down to the named one, each with the model whose class initialises it."""
    module = model
    yield model, module
    for child in filter(None, name.split(".")):
        module = module.get_submodule(child)
        if isinstance(module, PreTrainedModel):
            model = module
        yield model, module
