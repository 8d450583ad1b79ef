"""What a model's config says of its RoPE, and so of the longest input."""

from collections.abc import Mapping
from typing import Any

IDENTITY_KEY = "the model's RoPE"
EXTENDED = ("rope_parameters", "max_position_embeddings", "head_dim")
"""The attributes of a text config that extending the context may change."""

_GLOBAL_LAYERS = "full_attention"
# transformers fills these in by itself, and its versions differ in that.
_DERIVED_KEYS = ("type", "partial_rotary_factor")


def global_rope(config: Any) -> dict[str, Any] | None:
    """Return the config's own RoPE parameters, or None if it has none.

    Where each type of layer has its own, as in Gemma 3, they are those of the layers that attend to the whole input.
    """
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if any(isinstance(value, dict) for value in parameters.values()):
        return parameters.get(_GLOBAL_LAYERS)
    return parameters or None


def is_dynamic(config: Any) -> bool:
    return (global_rope(config) or {}).get("rope_type") == "dynamic"


def position_limit(config: Any) -> int | None:
    """The most tokens that a model takes at once, if it has such a limit."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    # XLNet's config says -1 for no limit.
    if limit is None or limit == -1:
        return None
    # Dynamic scaling starts at max_position_embeddings, which must therefore stay as it was.
    return round(limit * (global_rope(config) or {}).get("factor", 1)) if is_dynamic(config) else limit


def extension_of(config: Any, stored: Any) -> dict[str, Any]:
    """Return the attributes in which `config` is extended, from the one that is `stored` beside the weights."""
    ours, theirs = (each.get_text_config().to_dict() for each in (config, stored))
    keys = {name: config.get_text_config().attribute_map.get(name, name) for name in EXTENDED}
    return {name: ours.get(key) for name, key in keys.items() if ours.get(key) != theirs.get(key)}


def restore_extension(config: Any, extension: Mapping[str, Any]) -> None:
    config.get_text_config().update({name: extension[name] for name in EXTENDED if name in extension})


def identity(config: Any) -> dict[str, Any]:
    if (rope := global_rope(config)) is None:
        return {}
    return {IDENTITY_KEY: {key: value for key, value in sorted(rope.items()) if key not in _DERIVED_KEYS}}
