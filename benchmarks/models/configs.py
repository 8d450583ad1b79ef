"""A tiny config for any model, made from its default config. It shares no code with the probe model."""

import copy
import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

from benchmarks.models import sizes
from benchmarks.models.special_cases import FULL_SIZE, TINY

PAD, BOS, EOS = 1, 2, 3
WORDS = range(10, 100)
"""The ids that examples are made of. Those of images and the like come after them."""

_LEAST_LAYERS, _MOST_LAYERS = 2, 4
_NAMED_TOKENS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "pad_index": PAD}
_OTHER_TOKEN = re.compile(r"_token_(id|index)$|_(start|end|patch|newline|res|loc|mask)_id$")
_RANDOMNESS = re.compile(r"dropout|pdrop|layerdrop|layer_drop|drop_path|jitter")


def default_config(config_class: Any) -> Any:
    """Return the class's default config, at full size, with any fixes that it needs in order to run."""
    keywords = copy.deepcopy(FULL_SIZE.get(config_class.model_type, {}))
    for name, part in config_class.sub_configs.items():
        if name not in keywords and (own := FULL_SIZE.get(getattr(part, "model_type", ""))):
            keywords[name] = copy.deepcopy(own)
    return config_class(**keywords)


def tiny_config(config_class: Any, **changes: Any) -> Any:
    """Return a config with a layer of each kind, no dropout, and windows that a few tokens exceed."""
    return _shrunk(default_config(config_class), itertools.count(WORDS.stop), changes)


def _shrunk(full: Any, token_ids: Iterator[int], changes: dict[str, Any]) -> Any:
    changes = copy.deepcopy(TINY.get(full.model_type, {}) | changes)
    names = [field.name for field in dataclasses.fields(full)]
    values = {name: vars(full).get(full.attribute_map.get(name, name), vars(full).get(name)) for name in names}
    published = FULL_SIZE.get(full.model_type, {})
    derived = {field.name for field in dataclasses.fields(full) if field.default in (None, "auto")} - published.keys()
    depth = next((values[name] for name in sizes.DEPTHS if isinstance(values.get(name), int)), None)
    per_layer = {name: value for name, value in values.items() if _has_item_for_each_layer(value, depth)}
    layers = _layers_of_each_kind(list(per_layer.values()), changes.get("num_hidden_layers", _LEAST_LAYERS))

    # A published config may have keys that are not fields of its class.
    keywords = {name: value for name, value in published.items() if name not in values}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            keywords[name] = _shrunk(value, token_ids, changes.pop(name, {}))
        elif value is None:
            continue
        elif name in per_layer:
            keywords[name] = [_shrunk_value(name, value[layer], token_ids) for layer in layers]
        elif name in sizes.DEPTHS and isinstance(value, int):
            keywords[name] = min(value, len(layers))
        elif name not in derived or name in sizes.SIZES or name in (*_NAMED_TOKENS, "rope_parameters"):
            keywords[name] = _shrunk_value(name, value, token_ids)
    if values.get("num_key_value_heads", 0) == values.get("num_attention_heads"):
        keywords["num_key_value_heads"] = sizes.HEADS
    keywords |= changes
    _fit_mrope_sections(keywords, full)
    return type(full)(**keywords)


def _has_item_for_each_layer(value: Any, depth: int | None) -> bool:
    return isinstance(value, list | tuple) and len(value) == depth and len(value) >= _LEAST_LAYERS


def _layers_of_each_kind(lists: list[Any], least: int) -> list[int]:
    """Return the index of the first layer of each kind, filled up with the first layers to at least `least`."""
    first_of_kind: dict[str, int] = {}
    for layer, kind in enumerate(zip(*lists, strict=True)):
        first_of_kind.setdefault(repr(kind), layer)
    chosen = list(first_of_kind.values())[:_MOST_LAYERS]
    others = [layer for layer in range(least) if layer not in chosen]
    return sorted(chosen + others[: max(least - len(chosen), 0)])


def _shrunk_value(name: str, value: Any, token_ids: Iterator[int]) -> Any:
    if isinstance(value, dict):
        return {key: _shrunk_value(str(key), item, token_ids) for key, item in value.items()}
    if name in _NAMED_TOKENS:
        return _NAMED_TOKENS[name]
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    if _RANDOMNESS.search(name):
        return type(value)(0)
    if _OTHER_TOKEN.search(name):
        return next(token_ids)
    if name in sizes.SIZES and value > 0:
        return min(value, sizes.SIZES[name]) if sizes.SIZES[name] <= sizes.HEADS else sizes.SIZES[name]
    return value


def _fit_mrope_sections(keywords: dict[str, Any], full: Any) -> None:
    """Multimodal RoPE shares a head's frequencies among three axes, by default in numbers that suit a real head."""
    rope = keywords.get("rope_parameters") or {}
    takes_sections = "mrope_section" in (getattr(full, "ignore_keys_at_rope_validation", None) or ())
    if "mrope_section" in rope or (takes_sections and "rope_theta" in rope):
        rotated = keywords.get("qk_rope_head_dim") or sizes.HEAD_SIZE * rope.get("partial_rotary_factor", 1.0)
        frequencies = int(rotated) // 2
        share = frequencies // 3
        rope["mrope_section"] = [share, share, frequencies - 2 * share]
