"""What all four tools leave to Hugging Face's Trainer, and the keys that remain when a tool's own are converted."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from engines.settings import TRAINER_OPTIMIZERS
from finetune.commands.convert import data
from finetune.commands.convert.adapters import LORA_FLAGS
from finetune.commands.convert.conversion import Conversion
from finetune.commands.convert.keys import Keys, as_number, is_off, is_same
from finetune.commands.convert.layout import set_sharding
from finetune.flags.trl import TRL

_NO_EFFECT = (
    *("do_train", "do_eval", "use_liger_kernel", "attn_implementation", "use_flash_attention_2", "local_rank"),
    *("hub_strategy", "hub_always_push", "dataloader_num_workers", "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage"),
)
_SECRETS = ("token", "use_auth_token", "hub_token", "hf_hub_token", "hf_token")
_NEAREST_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch_8bit", "adamw_torch_4bit", "ao_adamw_8bit", "ao_adamw_4bit"), "adamw_8bit"),
    **dict.fromkeys(("adamw_anyprecision", "optimi_adamw"), "adamw"),
}
_QUANTISED_MODEL = re.compile(r"(?<![a-z0-9])(awq|gptq|aqlm|bnb|nf4|nvfp4)(?![a-z0-9])", re.IGNORECASE)
_FLAGS_OF_LOSSES = {"simpo_gamma": "simpo", "desirable_weight": "kto", "undesirable_weight": "kto"}


def report_rest(
    conversion: Conversion, keys: Keys, no_effect: Collection[str] = (), neutral: Mapping[str, str] | None = None
) -> None:
    """Account for every key that is left.

    `no_effect` has globs. A key is also harmless if it has its `neutral` value, which by default is off.
    """
    conversion.unused += map(keys.name, keys.idle)
    for key in keys:
        value = keys.take(key)
        if any(fnmatchcase(key, glob) for glob in no_effect) or is_same(value, (neutral or {}).get(key, "")):
            conversion.unused.append(keys.name(key))
        else:
            conversion.todo[keys.name(key)] = "There is no such setting here."


def convert_rest(
    conversion: Conversion, keys: Keys, no_effect: Collection[str] = (), neutral: Mapping[str, str] | None = None
) -> None:
    """Convert the top-level keys that have the Trainer's or TRL's names, and `report_rest` the others."""
    set_sharding(conversion, keys)
    if keys.peek("attn_implementation") == "eager":
        conversion.copy(keys, {"attn_implementation": "attn_implementation"})
    conversion.ignore(keys, *_NO_EFFECT)
    for key in keys:
        flag = TRL.renamed.get(key, key)
        if key in _SECRETS:
            keys.take(key)
            conversion.differences[key] = "A token is not copied. Run `hf auth login`, or set HF_TOKEN."
        elif key in (neutral or {}) or any(fnmatchcase(key, glob) for glob in no_effect):
            continue
        elif flag in conversion.fields and key != "datasets":
            conversion.copy(keys, {key: flag})
        elif key in TRL.not_needed or (key == "data_seed" and keys.peek(key) == conversion.flags.get("seed", "42")):
            conversion.ignore(keys, key)
        elif key in TRL.no_equivalent and not is_same(keys.peek(key), TRL.no_equivalent[key][0]):
            keys.take(key)
            conversion.todo[key] = f"It has no counterpart here: {TRL.no_equivalent[key][1]}."
        elif key in TRL.no_equivalent:
            conversion.ignore(keys, key)
    report_rest(conversion, keys, no_effect, neutral)


def imply_trainer_defaults(conversion: Conversion, *, logging_steps: int = 500) -> None:
    flags = conversion.flags
    conversion.imply(learning_rate=5e-5, lr_scheduler_type="linear", per_device_train_batch_size=8)
    if "warmup_steps" not in flags:
        conversion.imply(warmup_ratio=0)
    if not flags.get("fp16"):
        conversion.imply(bf16=False)
    if flags.get("eval_strategy", "no") == "no":
        conversion.drop("eval_steps")
    elif flags["eval_strategy"] == "steps":
        conversion.imply(eval_steps=flags.get("logging_steps", logging_steps))


def resume_by_default(conversion: Conversion) -> None:
    if "output_dir" in conversion.flags and not conversion.flags.get("overwrite_output_dir"):
        conversion.imply(resume_from_checkpoint="auto")


def add_likelihood(conversion: Conversion, key: str, weight: float) -> None:
    """Add the cross-entropy of the chosen answers to the preference loss."""
    if not weight:
        return
    losses, weights = conversion.flags["loss_type"], conversion.flags.get("loss_weights") or []
    weights = weights if isinstance(weights, list) else [weights]
    conversion.set("loss_type", [*losses, "sft"])
    conversion.set("loss_weights", [*(weights or [1] * len(losses)), weight], f"the last is {key}")


def settle(conversion: Conversion) -> None:
    """Translate the Trainer's values, and unset the flags that a job would refuse and the other tool ignores."""
    _settle_optimizer(conversion)
    _settle_schedule(conversion)
    _settle_model(conversion)
    _settle_loss(conversion)
    _settle_outputs(conversion)


def _check_choices(conversion: Conversion, flag: str) -> None:
    """A value that we lack stays in the config, so that the job stops until the user has chosen another."""
    if flag not in conversion.flags:
        return
    value, choices = conversion.flags[flag], conversion.choices(flag)
    items = value if isinstance(value, list) else [value]
    if others := [str(item) for item in items if item not in choices]:
        conversion.has_refused_value = True
        key = conversion.origins.get(flag, flag)
        conversion.todo[key] = f"{', '.join(others):.100} is not implemented. {flag} may be {', '.join(choices)}."


def _settle_optimizer(conversion: Conversion) -> None:
    if (name := conversion.flags.get("optim")) is None:
        return
    conversion.flags["optim"] = (TRAINER_OPTIMIZERS | _NEAREST_OPTIMIZERS).get(str(name), name)
    if str(name) in _NEAREST_OPTIMIZERS:
        key = conversion.origins.get("optim", "optim")
        conversion.differences[key] = (
            f"{conversion.flags['optim']} stands in for {name}, which stores its state otherwise."
        )
    _check_choices(conversion, "optim")


def _settle_schedule(conversion: Conversion) -> None:
    flags = conversion.flags
    _check_choices(conversion, "lr_scheduler_type")
    if flags.get("lr_scheduler_type") == "constant":
        # The Trainer's constant schedule has no warmup, whatever is asked for.
        conversion.drop("warmup_steps", "warmup_ratio")
    steps = as_number(flags.get("warmup_steps"))
    if steps is not None and 0 < steps < 1:
        conversion.set("warmup_ratio", steps, key=conversion.remove("warmup_steps"))
    elif steps is not None and "warmup_ratio" in flags:
        conversion.drop("warmup_ratio" if steps else "warmup_steps")
    if (as_number(flags.get("max_steps")) or 1) < 0:
        conversion.drop("max_steps")


def _settle_model(conversion: Conversion) -> None:
    flags = conversion.flags
    if not flags.get("use_peft"):
        conversion.drop(*LORA_FLAGS)
    if not flags.get("load_in_4bit"):
        conversion.drop(*(flag for flag in flags if flag.startswith("bnb_4bit")))
    if flags.get("offload_activations"):
        conversion.drop("gradient_checkpointing")
    if _QUANTISED_MODEL.search(str(flags["model_name_or_path"]).rpartition("/")[2]):
        conversion.todo[conversion.origins["model_name_or_path"]] = (
            "By its name, this model is quantised in a format that is not read. Name the unquantised model, and set "
            "load_in_4bit."
        )


def _settle_loss(conversion: Conversion) -> None:
    flags = conversion.flags
    if conversion.job != "dpo":
        return
    _check_choices(conversion, "loss_type")
    losses = flags.get("loss_type", ["sigmoid"])
    conversion.drop(*(flag for flag, loss in _FLAGS_OF_LOSSES.items() if loss not in losses))
    if is_off(flags.get("label_smoothing")):
        conversion.drop("label_smoothing")
    elif "robust" not in losses:
        key = conversion.remove("label_smoothing")
        conversion.todo[key] = "Conservative DPO is not implemented. loss_type robust also takes a label_smoothing."


def _settle_outputs(conversion: Conversion) -> None:
    flags = conversion.flags
    if not data.evaluates(conversion):
        conversion.drop("eval_strategy", "eval_steps", "eval_on_start", "per_device_eval_batch_size")
    if flags.get("save_strategy") == "best":
        flags["save_strategy"] = "no"
        conversion.imply(metric_for_best_model="loss")
    if "report_to" in flags:
        named = flags["report_to"] if isinstance(flags["report_to"], list) else [flags["report_to"]]
        flags["report_to"] = [name for name in named if name in conversion.choices("report_to")] or ["none"]
        if others := [str(name) for name in named if name not in flags["report_to"]]:
            conversion.differences["report_to"] = f"Nothing is logged to {', '.join(others):.100}."
    if not flags.get("push_to_hub"):
        conversion.drop("push_to_hub", "hub_model_id", "hub_private_repo")
    elif "hub_private_repo" not in flags:
        conversion.differences["push_to_hub"] = "A new repository is private, unless you set hub_private_repo: false."
    resumed = flags.get("resume_from_checkpoint")
    if is_same(resumed, "true"):
        flags["resume_from_checkpoint"] = "auto"
    elif is_off(resumed):
        conversion.drop("resume_from_checkpoint")
    elif resumed != "auto":
        conversion.todo[conversion.remove("resume_from_checkpoint")] = (
            "Another tool's checkpoint cannot be resumed. To go on from its weights, make it the model_name_or_path."
        )
