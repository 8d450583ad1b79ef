"""Translates a command that was written for Hugging Face's Trainer into a job's own flags."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from engines.errors import UsageError
from engines.settings import TRAINER_OPTIMIZERS

BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)

NOT_NEEDED = frozenset(
    {
        *("accelerator_config", "auto_find_batch_size", "average_tokens_across_devices", "batch_eval_metrics"),
        *("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs", "use_cache", "torch_empty_cache_steps"),
        *("bf16_full_eval", "fp16_full_eval", "fp16_backend", "fp16_opt_level", "half_precision_backend"),
        *("dataloader_in_order", "dataloader_multiprocessing_context", "dataloader_persistent_workers"),
        *("dataloader_pin_memory", "dataloader_prefetch_factor", "remove_unused_columns", "label_names"),
        *("ddp_backend", "ddp_broadcast_buffers", "ddp_bucket_cap_mb", "ddp_find_unused_parameters"),
        *("ddp_static_graph", "enable_jit_checkpoint", "restore_callback_states_from_checkpoint", "save_safetensors"),
        *("debug", "disable_tqdm", "log_level", "log_level_replica", "log_on_each_node", "skip_memory_metrics"),
        *("logging_dir", "logging_first_step", "logging_nan_inf_filter", "logging_strategy"),
        *("include_num_input_tokens_seen", "include_tokens_per_second", "include_for_metrics"),
        *("eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object", "prediction_loss_only"),
        *("include_inputs_for_metrics", "group_by_length", "length_column_name", "pad_to_max_length"),
        *("torch_compile_backend", "torch_compile_mode", "liger_kernel_config"),
        *("overwrite_cache", "low_cpu_mem_usage", "use_fast_tokenizer", "ignore_mismatched_sizes", "model_type"),
        *("dtype", "torch_dtype", "jit_mode_eval", "use_ipex", "torchdynamo", "dispatch_batches", "ray_scope"),
        *("tpu_metrics_debug", "use_legacy_prediction_loop"),
        # 4-bit layers compute in the run's precision, and their storage type matters only to FSDP.
        *("bnb_4bit_compute_dtype", "bnb_4bit_quant_storage"),
    }
)
"""These tune the Trainer's internals, which work differently here. They are accepted, and listed in a note."""

RENAMED = {
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "use_auth_token": "token",
    "no_cuda": "use_cpu",
}

TRANSLATED = frozenset({"adafactor", "do_eval", "hub_strategy", "hub_token", "token", "use_cpu", "use_liger_kernel"})

_UPLOAD = "--push_to_hub uploads the final model, and `finetune export --hub_model_id` a checkpoint's"
_OTHER_TRACKER = "the trackers are those of --report_to, and their own variables, such as WANDB_PROJECT, set them up"
_FSDP = "shard the model with --deepspeed zero3"
_OWN_CONFIG = "a model is trained with its own config; change it in a copy of the model's folder"
_OPTIMIZER = "set the optimizer by --optim and --adam_*, or in a DeepSpeed JSON"

NO_EQUIVALENT = {
    "do_predict": ("false", "a labelled --test_file is always evaluated, and `finetune predict` writes predictions"),
    "max_predict_samples": ("", "--max_eval_samples also limits the test set"),
    "config_name": ("", _OWN_CONFIG),
    "config_overrides": ("", _OWN_CONFIG),
    "streaming": (
        "false",
        "only `finetune clm` and `finetune mlm` stream; this job needs to go through all of its data first",
    ),
    "keep_linebreaks": ("true", "text is trained as it is written"),
    "label_smoothing_factor": ("0", "only classifiers smooth their labels"),
    "optim_args": ("", _OPTIMIZER),
    "optim_target_modules": ("", _OPTIMIZER),
    "data_seed": ("the same as seed", "--seed decides the order of the examples"),
    "train_sampling_strategy": ("random", "--shuffle false keeps the files' order, and no grouping is needed"),
    "ignore_data_skip": ("false", "a resume goes straight to its position in the data"),
    "full_determinism": ("false", "no library is told to use only its deterministic kernels"),
    "eval_delay": ("0", "--eval_steps and --eval_strategy say when to evaluate"),
    "save_on_each_node": ("false", "--output_dir must be on a file system that the machines share"),
    "split_batches": ("false", "--global_batch_size is the batch of all the devices together"),
    "past_index": ("-1", "no state is carried from one batch to the next"),
    **dict.fromkeys(("use_mps_device", "tpu_num_cores"), ("", "the devices are CUDA's and the CPU")),
    "fsdp": ("", _FSDP),
    "fsdp_config": ("", _FSDP),
    "sharded_ddp": ("", _FSDP),
    "parallelism_config": ("", "see --sequence_parallel_size, --tensor_parallel_size and --pipeline_parallel_size"),
    "hub_always_push": ("false", _UPLOAD),
    "project": ("huggingface", _OTHER_TRACKER),
    **dict.fromkeys(("trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"), ("", _OTHER_TRACKER)),
}
"""For each flag: the value at which it has no effect, and what to do instead."""

OTHER_DEFAULTS = {
    "learning_rate": "--learning_rate 5e-5",
    "lr_scheduler_type": "--lr_scheduler_type linear",
    "warmup_ratio": "--warmup_ratio 0",
    "per_device_train_batch_size": "--per_device_train_batch_size 8",
}
"""The Trainer's defaults, where they are not this toolkit's."""

LISTS = frozenset({"debug", "fsdp", "include_for_metrics", "label_names", "sharded_ddp"})
"""The flags that take several values."""

_RUN_CLM_VALIDATION_PERCENTAGE = "5"
_ALTERNATIVES = {
    "warmup_ratio": {"warmup_steps"},
    "per_device_train_batch_size": {"global_batch_size", "gradient_accumulation_steps"},
}


class RawValue(NamedTuple):
    """A flag's value as the user wrote it, and where it came from."""

    value: Any
    origin: str


@dataclass(frozen=True)
class ForeignFlags:
    """The flags of another library that a job accepts. Each table is like the constant of the same name."""

    library: str
    not_needed: frozenset[str]
    renamed: Mapping[str, str]
    no_equivalent: Mapping[str, tuple[str, str]]
    other_defaults: Mapping[str, str]
    lists: frozenset[str]

    @property
    def names(self) -> frozenset[str]:
        return self.not_needed | self.renamed.keys() | TRANSLATED | self.no_equivalent.keys()

    def differences(self, given: Mapping[str, RawValue]) -> list[str]:
        """Return notes on what the library would do differently with the `given` flags."""
        return self.note_on_defaults(given) if _is_on(given.get("do_train")) else []

    def note_on_defaults(self, given: Collection[str]) -> list[str]:
        unset = [
            flag for name, flag in self.other_defaults.items() if {name, *_ALTERNATIVES.get(name, ())}.isdisjoint(given)
        ]
        return [f"Some defaults here are not {self.library}'s. To have those, add: {' '.join(unset)}"] if unset else []


TRAINER = ForeignFlags("the Trainer", NOT_NEEDED, RENAMED, NO_EQUIVALENT, OTHER_DEFAULTS, LISTS)


def translate(flags: dict[str, RawValue], own: Collection[str], accepted: ForeignFlags) -> list[str]:
    """Rewrite `flags` in place so that only the job's `own` flags remain. Return notes for the user."""
    renamed = {old: flags.pop(old) for old in list(flags) if old in accepted.renamed}
    for old, value in renamed.items():
        flags.setdefault(accepted.renamed[old], value)
    notes = accepted.differences(flags | renamed)
    foreign = {name: flags.pop(name) for name in list(flags) if name not in own}
    ignored = [foreign.pop(name).origin for name in list(foreign) if name in accepted.not_needed]
    if "data_seed" in foreign and foreign["data_seed"].value == flags.get("seed", RawValue("42", "")).value:
        del foreign["data_seed"]
    _translate_values(flags)
    _refuse_what_has_no_equivalent(foreign, accepted)
    for switch in (foreign[name] for name in ("adafactor", "do_eval", "use_cpu") if name in foreign):
        if str(switch.value).lower() not in BOOLEANS:
            raise UsageError(f"{switch.origin} must be true or false, not {switch.value!r:.200}.")
    if _is_on(foreign.get("adafactor")):
        # As in the Trainer, it takes precedence over --optim.
        flags["optim"] = foreign["adafactor"]._replace(value="adafactor")
    _set_environment(foreign)
    if _is_on(foreign.get("do_eval")):
        # run_mlm.py holds out validation data as run_clm.py does.
        like_run_clm = "train_on_prompt" in own or "line_by_line" in own
        notes += _translate_do_eval(flags, foreign["do_eval"].origin, like_run_clm=like_run_clm)
    elif "do_eval" in foreign:
        notes.append(f"{foreign['do_eval'].origin} is false, but any validation data is always evaluated at the end.")
    if _is_on(flags.get("do_predict")):
        notes += _translate_do_eval(flags, flags["do_predict"].origin, like_run_clm=False)
    if "hub_strategy" in foreign and foreign["hub_strategy"].value != "end" and _is_on(flags.get("push_to_hub")):
        notes.append(f"{foreign['hub_strategy'].origin} changes nothing: {_UPLOAD}.")
    if "use_liger_kernel" in foreign:
        notes.append(
            f"{foreign['use_liger_kernel'].origin} changes nothing: on a GPU, Liger's kernels are used unless "
            "--fused_layers and --fused_loss are false."
        )
    if ignored:
        notes.append(f"Not needed here, and without effect: {', '.join(ignored)}.")
    return notes


def _refuse_what_has_no_equivalent(foreign: dict[str, RawValue], accepted: ForeignFlags) -> None:
    errors = []
    for name, (value, origin) in foreign.items():
        if name in accepted.no_equivalent:
            neutral, instead = accepted.no_equivalent[name]
            if _normalised(value) != _normalised(neutral):
                errors.append(f"{origin} has no counterpart here: {instead}. Leave it out.")
    if errors:
        raise UsageError("\n".join(errors))


def _translate_values(flags: dict[str, RawValue]) -> None:
    if "optim" in flags and (name := TRAINER_OPTIMIZERS.get(str(flags["optim"].value))):
        flags["optim"] = flags["optim"]._replace(value=name)
    # A dump of the Trainer's arguments turns these off with None or {}, and hides tokens behind placeholders.
    for name, off in (("neftune_noise_alpha", "0"), ("lr_scheduler_kwargs", "{}")):
        if name in flags and _normalised(flags[name].value) is False:
            flags[name] = flags[name]._replace(value=off)
    for name in ("eos_token", "pad_token", "hub_model_id", "hub_private_repo", "hub_revision"):
        if name in flags and flags[name].value in ("", "None", f"<{name.upper()}>"):
            del flags[name]
    # Since transformers 5, a fraction there is a share of the steps.
    steps = _normalised(flags["warmup_steps"].value) if "warmup_steps" in flags else None
    if isinstance(steps, float) and 0 < steps < 1:
        flags["warmup_ratio"] = flags.pop("warmup_steps")
    if "save_strategy" in flags and flags["save_strategy"].value == "best":
        flags["save_strategy"] = flags["save_strategy"]._replace(value="no")
        flags.setdefault("metric_for_best_model", flags["save_strategy"]._replace(value="loss"))
    if "resume_from_checkpoint" in flags and flags["resume_from_checkpoint"].value in ("True", "true"):
        flags["resume_from_checkpoint"] = flags["resume_from_checkpoint"]._replace(value="auto")


def _set_environment(foreign: dict[str, RawValue]) -> None:
    """The libraries read these variables later. A token is kept out of the flags, so it is never written to disk."""
    for token in (str(foreign[name].value) for name in ("token", "hub_token") if name in foreign):
        if not isinstance(_normalised(token), bool) and token != "<HUB_TOKEN>":
            os.environ["HF_TOKEN"] = token
    if _is_on(foreign.get("use_cpu")):
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")


def _translate_do_eval(flags: dict[str, RawValue], origin: str, *, like_run_clm: bool) -> list[str]:
    notes = []
    if "do_train" not in flags:
        flags["do_train"] = RawValue("false", origin)
        notes.append(f"{origin} without --do_train only evaluates the model, as in Hugging Face's scripts.")
    if like_run_clm and "train_file" in flags and not flags.keys() & {"validation_file", "validation_split_percentage"}:
        if _is_on(flags.get("streaming")):
            raise UsageError(f"{origin} needs --validation_file here: no rows can be held out of a stream.")
        flags["validation_split_percentage"] = RawValue(_RUN_CLM_VALIDATION_PERCENTAGE, origin)
    return notes


def _is_on(flag: RawValue | None) -> bool:
    return flag is not None and _normalised(flag.value) is True


def _normalised(value: Any) -> Any:
    """Return a value that compares equal for `False`, `no`, `0.0` and the ways to write an empty value."""
    text = str(value).lower()
    if text in BOOLEANS or text in ("", "none", "{}", "[]"):
        return BOOLEANS.get(text, False)
    try:
        return float(text)
    except ValueError:
        return text
