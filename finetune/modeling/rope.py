"""Extends a model's context, by changing the RoPE parameters and the positions in its config.

Applying the same flags to the result changes nothing, so they can stay in a command whose model was trained with them.
"""

import copy
import logging
from typing import Any

from engines.errors import UsageError
from engines.models.rope_config import global_rope, is_dynamic, position_limit
from finetune.modeling.loading import load_config, load_tokenizer
from finetune.modeling.options import ModelOptions
from finetune.modeling.rope_options import ORIGINAL_POSITIONS, SCALING_KEYS, RopeOptions

logger = logging.getLogger(__name__)

_LLAMA3_DEFAULTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ALL_SCALING_KEYS = {key for keys in SCALING_KEYS.values() for key in keys}


def load_extended(model: ModelOptions, rope: RopeOptions, max_length: int | None) -> tuple[Any, Any]:
    """Return the model's config and tokenizer, both for the context that the flags ask for."""
    config, tokenizer = load_extended_config(model, rope, max_length), load_tokenizer(model)
    if rope.parameters():
        tokenizer.model_max_length = max(tokenizer.model_max_length, position_limit(config) or 0)
    return config, tokenizer


def load_extended_config(model: ModelOptions, rope: RopeOptions, max_length: int | None) -> Any:
    config, asked = load_config(model), rope.parameters()
    if not asked:
        return config
    try:
        _extend(config, asked, max_length, str(model.model_name_or_path))
    except UsageError as error:
        raise UsageError(f"{rope.flag} cannot extend {model.model_name_or_path}: {error}") from error
    return config


def is_extensible(config: Any) -> bool:
    try:
        _changeable_rope(config)
    except UsageError:
        return False
    return True


def length_limit(config: Any, max_length: int | None) -> int | None:
    """The limit for a job's examples. The default length stays within the positions where dynamic scaling starts."""
    if max_length is None and is_dynamic(config):
        return config.get_text_config().max_position_embeddings
    return position_limit(config)


def _extend(config: Any, asked: dict[str, Any], max_length: int | None, name: str) -> None:
    text_config, own, limit = config.get_text_config(), _changeable_rope(config), position_limit(config)
    assert limit is not None
    scaling = {key: value for key, value in asked.items() if key != "rope_theta"}
    new, positions = dict(own), max(limit, max_length or 0)
    if "factor" in scaling:
        new, positions = _with_given_factor(own, scaling, limit)
        # Llama 3.1 itself has twice the positions that its factor gives.
        may_exceed = new["rope_type"] == "llama3" or ("rope_theta" in asked and new["rope_type"] != "dynamic")
        if (max_length or 0) > positions and not may_exceed:
            raise UsageError(
                f"a factor of {new['factor']:g} gives it {positions:,} positions, and --max_length is {max_length:,}. "
                "Raise the factor, or leave it out."
            )
        positions = max(positions, max_length or 0)
    elif scaling and max_length is None:
        raise UsageError(
            "with no --max_length, the factor is not known. Give it, as in "
            f"""--rope_scaling '{{"rope_type": "{scaling["rope_type"]}", "factor": 4}}'."""
        )
    elif scaling and (positions > limit or _is_same_type(own, scaling)):
        new = _with_needed_factor(own, scaling, limit, positions)
    elif scaling:
        logger.warning("%s has %s positions, which is enough, so its RoPE is not scaled.", name, f"{limit:,}")
    if own["rope_type"] not in ("default", new["rope_type"]):
        logger.warning("%s was trained with %s scaling, which %s replaces.", name, own["rope_type"], new["rope_type"])
    new["rope_theta"] = asked.get("rope_theta", own["rope_theta"])
    own.clear()
    own.update(new)
    if not is_dynamic(config):
        text_config.max_position_embeddings = positions
    # transformers' yarn and dynamic scaling fail on a head_dim of None, which Mixtral's config has.
    if new["rope_type"] in ("yarn", "dynamic") and vars(text_config).get("head_dim", 0) is None:
        text_config.head_dim = text_config.hidden_size // text_config.num_attention_heads
    _check_loads(text_config, new["rope_type"])
    described = ", ".join(f"{key} {value}" for key, value in new.items() if not isinstance(value, list))
    logger.info("%s takes %s tokens, with RoPE's %s.", name, f"{position_limit(config):,}", described)


def _changeable_rope(config: Any) -> dict[str, Any]:
    text_config, own = config.get_text_config(), global_rope(config)
    if not type(text_config).__module__.startswith("transformers."):
        raise UsageError("it comes with its own code, which may not read these settings. Edit its config.json instead.")
    # Falcon, Granite 4 and Zamba2 have the parameters whether or not they use them.
    is_unused = (
        getattr(text_config, "alibi", False)
        or getattr(text_config, "position_embedding_type", "rope") in (None, "nope")
        or not getattr(text_config, "use_mem_rope", True)
    )
    if own is None or is_unused or position_limit(config) is None:
        raise UsageError(
            f"a {config.model_type} model has no RoPE that its config can change. Leave the flag out, and keep "
            "--max_length within its positions."
        )
    return own


def _is_same_type(own: dict[str, Any], scaling: dict[str, Any]) -> bool:
    """Gemma 4's "proportional" RoPE takes a factor, which scales it linearly."""
    return scaling["rope_type"] == ("linear" if own["rope_type"] == "proportional" else own["rope_type"])


def _with_needed_factor(own: dict[str, Any], scaling: dict[str, Any], limit: int, positions: int) -> dict[str, Any]:
    """A model that is scaled already keeps its type and parameters, and its factor grows with its positions."""
    if own["rope_type"] != "default" and not _is_same_type(own, scaling):
        same = "linear" if own["rope_type"] == "proportional" else own["rope_type"]
        advice = f"--rope_scaling {same}" if same in SCALING_KEYS else "--rope_theta"
        raise UsageError(
            f"it was trained with {own['rope_type']} RoPE, which another type would replace. Pass {advice}."
        )
    new = _merged(own, scaling, limit)
    factor = own.get("factor") or 1.0
    if positions > limit:
        factor = max(factor, positions / _unscaled_positions(own, new, limit))
    return new | {"factor": factor}


def _with_given_factor(own: dict[str, Any], scaling: dict[str, Any], limit: int) -> tuple[dict[str, Any], int]:
    """Return the new parameters, and the positions that they give."""
    if own["rope_type"] == "proportional" and not _is_same_type(own, scaling):
        raise UsageError("its proportional RoPE can only be scaled linearly. Pass --rope_scaling linear.")
    new = _merged(own, scaling, limit)
    positions = round(new["factor"] * _unscaled_positions(own, new, limit))
    return new, positions if new["rope_type"] == "dynamic" else max(positions, limit)


def _merged(own: dict[str, Any], scaling: dict[str, Any], limit: int) -> dict[str, Any]:
    """Keys that are no part of the scaling stay, such as a partial rotary factor or M-RoPE's sections."""
    if _is_same_type(own, scaling):
        return own | scaling | {"rope_type": own["rope_type"]}
    new = {key: value for key, value in own.items() if key not in (*_ALL_SCALING_KEYS, "type")}
    # Ministral 3's attention scales its queries by the original positions, whatever the type.
    if ORIGINAL_POSITIONS in SCALING_KEYS[scaling["rope_type"]] or "llama_4_scaling_beta" in own:
        new[ORIGINAL_POSITIONS] = own.get(ORIGINAL_POSITIONS) or round(limit / (own.get("factor") or 1))
    return new | (_LLAMA3_DEFAULTS if scaling["rope_type"] == "llama3" else {}) | scaling


def _unscaled_positions(own: dict[str, Any], new: dict[str, Any], limit: int) -> float:
    """The positions that the factor multiplies."""
    if new["rope_type"] == "yarn" or (new["rope_type"] == "llama3" and own["rope_type"] != "llama3"):
        return new[ORIGINAL_POSITIONS]
    if new["rope_type"] == "dynamic" and own["rope_type"] != "dynamic":
        return limit
    return limit / (own.get("factor") or 1)


def _check_loads(text_config: Any, rope_type: str) -> None:
    """Some config classes take only certain types of RoPE, and say so only when a saved model is loaded."""
    try:
        loaded = type(text_config).from_dict(copy.deepcopy(text_config.to_dict()))
    except Exception as error:  # huggingface_hub wraps a validator's error in a class of its own
        cause = " ".join(str(error.__cause__ or error).split())
        raise UsageError(f"transformers would not load it with that RoPE ({cause}). Try --rope_theta.") from error
    # Phi-3's takes "yarn" for an old name of longrope.
    if (read_as := (global_rope(loaded) or {}).get("rope_type")) != rope_type:
        raise UsageError(f"transformers would load its {rope_type} RoPE as {read_as}. Try --rope_theta.")
