"""Writes config.json so that it means the same to every tool that reads the base model's.

transformers 5 renames keys as it saves. Older versions, llama.cpp's converter and servers that read the file
themselves do not know the new names, and silently use defaults in their place.
"""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FILE_NAME = "config.json"
JOB_RECORD = "ds_finetune"
"""The key under which a job records how the model's inputs were prepared."""

_ROPE = "rope_parameters"
_THETA_KEYS = {
    **dict.fromkeys(("gpt_neox", "gpt_neox_japanese"), ("rotary_emb_base",)),
    **dict.fromkeys(("modernbert", "modernbert-decoder"), ("global_rope_theta", "local_rope_theta")),
    **dict.fromkeys(("gemma3_text", "gemma3n_text", "t5gemma2_text"), ("rope_theta", "rope_local_base_freq")),
}
"""The older names of RoPE's base, for layers of full and of sliding attention, where it is not just rope_theta."""


def write(config: Any, base: Mapping[str, Any] | None, folder: Path) -> None:
    """`base` is the content of the base model's file. It is kept, except for what `config` has changed."""
    config.save_pretrained(folder)
    saved = json.loads((folder / FILE_NAME).read_bytes())
    wanted, candidates = _as_read(config, saved), [with_older_keys(saved)]
    # A model that is trained as the language model of a multimodal one has another kind of config.
    is_same_kind = base is not None and base.get("model_type") == saved.get("model_type")
    if base and is_same_kind and (as_read := _as_read(config, base)) is not None:
        candidates.insert(0, _with_changes(base, as_read, wanted or saved))
    # Only transformers knows how a class reads its keys, so it has the last word.
    content = next((each for each in candidates if _as_read(config, each) == wanted), saved)
    (folder / FILE_NAME).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def with_older_keys(content: Mapping[str, Any]) -> dict[str, Any]:
    """Add the names under which transformers 4 looks for RoPE's parameters, also in the configs of a model's parts."""
    parts = {key: with_older_keys(part) for key, part in content.items() if key.endswith("_config") and _is_dict(part)}
    return {**content, **parts, **_older_rope_keys(content.get(_ROPE), content.get("model_type"))}


def with_dtype(content: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A model of several parts has a config for each."""
    keys = ("dtype", "torch_dtype")
    parts = {key: with_dtype(part, name) for key, part in content.items() if _is_dict(part) and part.keys() & keys}
    return {**content, **parts, **dict.fromkeys(content.keys() & keys or keys[:1], name)}


def _with_changes(base: Mapping[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """`before` and `after` are what transformers makes of the base's config, and of the trained model's."""
    content = {key: value for key, value in base.items() if key in after or key not in before}
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        if key.endswith("_config") and all(map(_is_dict, (base.get(key), before.get(key), value))):
            content[key] = _with_changes(base[key], before[key], value)
        elif key == "dtype":
            content |= dict.fromkeys(base.keys() & {key, "torch_dtype"} or [key], value)
        elif key == _ROPE and key not in base and (older := _older_rope_keys(value, after.get("model_type"))):
            content |= older | {"rope_scaling": older.get("rope_scaling")}
        else:
            content[key] = value
    if _ROPE in base:
        content.pop("rope_scaling", None)
    return content | _older_rope_keys(content.get(_ROPE), after.get("model_type"))


def _older_rope_keys(parameters: Any, model_type: Any) -> dict[str, Any]:
    if not _is_dict(parameters):
        return {}
    full = dict(parameters.get("full_attention") or parameters)
    if "rope_theta" not in full:
        return {}
    thetas = full.pop("rope_theta"), (parameters.get("sliding_attention") or {}).get("rope_theta")
    names = _THETA_KEYS.get(model_type, ("rope_theta",))
    keys = {name: theta for name, theta in zip(names, thetas, strict=False) if theta is not None}
    if (fraction := full.pop("partial_rotary_factor", None)) is not None:
        keys["rotary_pct" if "rotary_emb_base" in keys else "partial_rotary_factor"] = fraction
    return keys | ({} if full in ({}, {"rope_type": "default"}) else {"rope_scaling": full})


def _as_read(config: Any, content: Mapping[str, Any]) -> dict[str, Any] | None:
    """Every value of a config of the same class that is read from `content`. None if the class refuses it."""
    try:
        values = json.loads(type(config).from_dict(copy.deepcopy(dict(content))).to_json_string(use_diff=False))
    except Exception:  # noqa: BLE001 - each config class, and each of its validators, raises its own kind
        return None
    return _without_aliases(values)


def _without_aliases(values: Mapping[str, Any]) -> dict[str, Any]:
    """A class keeps an older key that it has no use for as an attribute."""
    aliases = _older_rope_keys(values.get(_ROPE), values.get("model_type")).keys() | {"_name_or_path"}
    kept = {key: value for key, value in values.items() if key not in aliases}
    return kept | {
        key: _without_aliases(part) for key, part in kept.items() if key.endswith("_config") and _is_dict(part)
    }


def _is_dict(value: Any) -> bool:
    return isinstance(value, dict)
