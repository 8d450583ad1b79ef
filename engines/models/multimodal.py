"""Tells a multimodal model's language model from its towers, which text does not train."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedModel,
)

from engines.models import transformers_adapter
from engines.models.heads import CLASS_SUFFIXES

FROZEN_TOWERS = "whether the towers are frozen"
"""A key of a run's identity. Runs of the first release lack it: they trained whatever `AutoModelForCausalLM` built."""

_SUB_CONFIGS = {"text_config", "vision_config", "audio_config", "vq_config"}
_MODALITY_WORDS = {"vision", "visual", "image", "video", "audio", "vqmodel"}
_TOKEN_KEYS = "input_ids", "prompt_ids", "chosen_ids"
_MEDIA_INPUT = re.compile(r"pixel|image|video|audio|input_features|input_values|patches")
_ADAPTED_BACKBONE_PART = re.compile(r"base_model\.model\.(model\.\w+)\.")


def is_multimodal(config: Any) -> bool:
    return not _SUB_CONFIGS.isdisjoint(config.sub_configs)


def published_auto_class(config: Any) -> Any:
    """Return the auto class that builds the complete model.

    For many multimodal models, `AutoModelForCausalLM` builds only a part, or fails.
    """
    config_class = type(config)
    if config_class not in MODEL_FOR_MULTIMODAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return AutoModelForCausalLM
    if config_class in MODEL_FOR_CAUSAL_LM_MAPPING:
        causal = MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
        if causal is MODEL_FOR_MULTIMODAL_LM_MAPPING[config_class] or causal.__name__ in (config.architectures or ()):
            return AutoModelForCausalLM
    return AutoModelForMultimodalLM


def is_text_only_adapter(keys: Iterable[str], model: nn.Module) -> bool:
    """Whether an adapter was saved for the text-only class, whose layers have other names than the complete model's."""
    modules = dict(model.named_modules())
    return any(part[1] not in modules for key in keys if (part := _ADAPTED_BACKBONE_PART.match(key)))


def is_text(example: Any) -> bool:
    """Whether an example, or a collated batch, has tokens and neither images nor audio."""
    if isinstance(example, tuple | list) and example:
        example = example[0]
    has_tokens = isinstance(example, Mapping) and any(key in example for key in _TOKEN_KEYS)
    return has_tokens and not any(map(_MEDIA_INPUT.search, example))


def language_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return `named_modules` without the towers, which only a multimodal model has."""
    towers = tuple(f"{name}." for name in tower_names(model))
    return {name: module for name, module in model.named_modules() if not f"{name}.".startswith(towers)}


def tower_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters of the image and audio encoders, their projectors, and the layers that attend to them."""
    towers = tuple(f"{name}." for name in tower_names(model))
    named = dict(model.named_parameters(remove_duplicate=False))
    text = {id(parameter) for name, parameter in named.items() if not f"{name}.".startswith(towers)}
    return {name: parameter for name, parameter in named.items() if id(parameter) not in text}


def tower_names(model: nn.Module) -> list[str]:
    """Return the names of the modules and parameters for inputs other than text. One may contain another."""
    inner = transformers_adapter.inner_model(model)
    # Remote code may use any of its modules on text, and so may a class for another task.
    if inner is None or not type(inner).__module__.startswith("transformers.models."):
        return []
    text_heads = tuple(f"For{suffix}" for suffix in CLASS_SUFFIXES.values())
    if not inner.can_generate() and not type(inner).__name__.endswith(text_heads):
        return []
    names = []
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and is_multimodal(module.config):
            names += [f"{name}.{part}".removeprefix(".") for part in _other_parts(module)]
    return list(dict.fromkeys(names))


def _text_child(parent: PreTrainedModel) -> nn.Module | None:
    text_config = type(getattr(parent.config, "text_config", None))
    children = (child for child in parent.children() if isinstance(child, PreTrainedModel))
    return next((child for child in children if type(child.config) is text_config), None)


def _other_parts(parent: PreTrainedModel) -> Iterator[str]:
    if (text_child := _text_child(parent)) is not None:
        kept = (text_child, parent.get_output_embeddings())
        yield from (name for name, child in parent.named_children() if child not in kept)
        yield from (name for name, _ in parent.named_parameters(recurse=False))
    # Some towers are inside the language model, or there is no text submodel: Mllama's cross-attention, Phi-4's
    # encoders.
    for name, module in parent.named_modules():
        words = name.rpartition(".")[2].split("_")
        attends_to_tower = "CrossAttention" in type(module).__name__ and not parent.config.is_encoder_decoder
        if attends_to_tower or not _MODALITY_WORDS.isdisjoint(words):
            yield name
