"""Turns a command that was written for Hugging Face's Trainer into a job's own flags."""

import os
from collections.abc import Collection
from typing import Any, NamedTuple

from engines.errors import UsageError
from engines.settings import TRAINER_OPTIMIZERS
from finetune.flags import trainer_flags

BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)

_HELD_OUT_BY_RUN_CLM = "5"
_RIVALS = {
    "warmup_ratio": {"warmup_steps"},
    "per_device_train_batch_size": {"global_batch_size", "gradient_accumulation_steps"},
}


class Typed(NamedTuple):
    """A flag's value as the user wrote it, and where."""

    value: Any
    origin: str


def translate(typed: dict[str, Typed], own: Collection[str]) -> list[str]:
    """Change `typed` until it has only the job's `own` flags. Gives what the user should be told of that."""
    for old in typed.keys() & trainer_flags.RENAMED.keys():
        typed.setdefault(trainer_flags.RENAMED[old], typed.pop(old))
    foreign = {name: typed.pop(name) for name in list(typed) if name not in own}
    if "data_seed" in foreign and foreign["data_seed"].value == typed.get("seed", Typed("42", "")).value:
        del foreign["data_seed"]
    for switch in (foreign[name] for name in ("do_eval", "use_cpu") if name in foreign):
        if str(switch.value).lower() not in BOOLEANS:
            raise UsageError(f"{switch.origin} must be true or false, not {switch.value!r:.200}.")
    _refuse_what_has_no_counterpart(foreign)
    _respell_values(typed)
    _set_variables(foreign)
    notes = _other_defaults(typed) if _is_on(typed.get("do_train")) else []
    if _is_on(foreign.get("do_eval")):
        notes += _evaluate(typed, foreign["do_eval"].origin, is_clm="train_on_prompt" in own)
    elif "do_eval" in foreign:
        notes.append(f"{foreign['do_eval'].origin} is false, but any validation data is always scored at the end.")
    if "use_liger_kernel" in foreign:
        notes.append(
            f"{foreign['use_liger_kernel'].origin} changes nothing: on a GPU, Liger's kernels are used unless "
            "--fused_layers and --fused_loss are false."
        )
    if idle := [origin for name, (_, origin) in foreign.items() if name in trainer_flags.NOT_NEEDED]:
        notes.append(f"Not needed here, and without effect: {', '.join(idle)}.")
    return notes


def _refuse_what_has_no_counterpart(foreign: dict[str, Typed]) -> None:
    faults = []
    for name, (value, origin) in foreign.items():
        if name in trainer_flags.NO_COUNTERPART:
            neutral, instead = trainer_flags.NO_COUNTERPART[name]
            if _meaning(value) != _meaning(neutral):
                faults.append(f"{origin} has no counterpart here: {instead}.")
    if faults:
        raise UsageError("\n".join([*faults, f"Leave {'them' if faults[1:] else 'it'} out."]))


def _respell_values(typed: dict[str, Typed]) -> None:
    if "optim" in typed and (name := TRAINER_OPTIMIZERS.get(str(typed["optim"].value))):
        typed["optim"] = typed["optim"]._replace(value=name)
    # Since transformers 5, a fraction there is a share of the steps.
    steps = _meaning(typed["warmup_steps"].value) if "warmup_steps" in typed else None
    if isinstance(steps, float) and 0 < steps < 1:
        typed["warmup_ratio"] = typed.pop("warmup_steps")
    if "save_strategy" in typed and typed["save_strategy"].value == "best":
        typed["save_strategy"] = typed["save_strategy"]._replace(value="no")
        typed.setdefault("metric_for_best_model", typed["save_strategy"]._replace(value="loss"))
    if "resume_from_checkpoint" in typed and typed["resume_from_checkpoint"].value in ("True", "true"):
        typed["resume_from_checkpoint"] = typed["resume_from_checkpoint"]._replace(value="auto")


def _set_variables(foreign: dict[str, Typed]) -> None:
    """The libraries read these later. Kept out of the flags, a token is never written to a run's records."""
    if "token" in foreign and not isinstance(_meaning(foreign["token"].value), bool):
        os.environ["HF_TOKEN"] = str(foreign["token"].value)
    if _is_on(foreign.get("use_cpu")):
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")


def _evaluate(typed: dict[str, Typed], origin: str, *, is_clm: bool) -> list[str]:
    notes = []
    if "do_train" not in typed:
        typed["do_train"] = Typed("false", origin)
        notes.append(f"{origin} without --do_train only scores the model, as in Hugging Face's scripts.")
    if is_clm and "train_file" in typed and not typed.keys() & {"validation_file", "validation_split_percentage"}:
        typed["validation_split_percentage"] = Typed(_HELD_OUT_BY_RUN_CLM, origin)
    return notes


def _other_defaults(typed: dict[str, Typed]) -> list[str]:
    defaults = trainer_flags.OTHER_DEFAULTS
    unset = [flag for name, flag in defaults.items() if not typed.keys() & {name, *_RIVALS.get(name, ())}]
    return [f"Some defaults here are not the Trainer's. To have those, add: {' '.join(unset)}"] if unset else []


def _is_on(typed: Typed | None) -> bool:
    return typed is not None and _meaning(typed.value) is True


def _meaning(value: Any) -> Any:
    """The same for `False`, `no` and `0.0`, and for the ways to write nothing."""
    text = str(value).lower()
    if text in BOOLEANS or text in ("", "none", "{}", "[]"):
        return BOOLEANS.get(text, False)
    try:
        return float(text)
    except ValueError:
        return text
