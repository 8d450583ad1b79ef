"""LoRA's target layers, and training on from a saved adapter."""

import itertools
import re

from finetune.commands.convert.conversion import Conversion
from finetune.commands.convert.keys import Keys

LORA_FLAGS = (
    *("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save"),
    *("use_dora", "use_rslora"),
)

_GROUP = re.compile(r"\(([^()]*)\)(\??)")
_EVERY_LAYER = re.compile(r"[\w.]*layers\.N\.(?:[\w.]+\.)?(\w+)")
_EXPERTS = re.compile(r"(?:[a-z_]+\.)*(gate_up_proj|gate_proj|up_proj|down_proj)")
_MAX_ALTERNATIVES = 1_000
_MAX_PATTERN_CHARACTERS = 1_000


def set_targets(conversion: Conversion, keys: Keys, *, all_linear: bool = False) -> None:
    """Convert `lora_target_modules` and `lora_target_parameters`, which mean what they mean to peft."""
    key = "lora_target_modules"
    is_pattern = isinstance(keys.peek(key), str) and not re.fullmatch(r"[\w-]+", keys.peek(key))
    names = keys.texts(key)
    if is_pattern:
        names = _names_in_pattern(names[0])
        if not names:
            conversion.todo[key] = "The regular expression does not pick the same names in every layer. List the names."
    if all_linear:
        names = ["all-linear", *(name for name in names if name in ("lm_head", "embed_tokens"))]
    experts = [_EXPERTS.fullmatch(name) for name in keys.texts("lora_target_parameters")]
    if not all(experts):
        conversion.todo["lora_target_parameters"] = "Only the experts' projections, in every layer, can be adapted."
    elif experts:
        names += [found[1] for found in experts if found]
        conversion.differences["lora_target_parameters"] = (
            "Dense layers and shared experts of those names are adapted too."
        )
    if names:
        conversion.set(key, list(dict.fromkeys(names)), key=key)
    elif not is_pattern:
        conversion.set(key, ["q_proj", "v_proj"], "peft's default for Llama, Mistral, Qwen and Gemma")


def continue_adapter(conversion: Conversion, key: str, folder: str) -> None:
    """The folder's own config gives the base model, the rank and the layers, as it does in the other tools."""
    conversion.drop(*LORA_FLAGS, "model_revision")
    base = conversion.flags["model_name_or_path"]
    conversion.set("model_name_or_path", folder, f"an adapter's folder, whose base model should be {base}", key=key)


def _names_in_pattern(pattern: str) -> list[str]:
    """The last names of the modules that a pattern such as `model.layers.\\d+.mlp.(up|down)_proj` matches, or none.

    The pattern is expanded and never run: there is no model to run it on, and it could take exponential time.
    """
    if len(pattern) > _MAX_PATTERN_CHARACTERS:
        return []
    plain = re.sub(r"(\[\\d\]|\\d|\[0-9\])\+", "N", pattern.strip("^$")).replace("\\.", ".").replace("(?:", "(")
    pending, paths = [f"({plain})"], {}
    for step in itertools.count():
        if not pending or step > _MAX_ALTERNATIVES:
            break
        text = pending.pop()
        if (group := _GROUP.search(text)) is None:
            paths[text] = _EVERY_LAYER.fullmatch(text)
            continue
        choices = group[1].split("|") + ([""] if group[2] else [])
        pending += [text[: group.start()] + choice + text[group.end() :] for choice in reversed(choices)]
    if pending or not all(paths.values()) or any(re.search("vis(ion|ual)|audio", path) for path in paths):
        return []
    return [found[1] for found in paths.values() if found]
