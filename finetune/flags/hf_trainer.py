"""Turns a command that was written for Hugging Face's Trainer into a job's own flags."""

import os
from collections.abc import Collection
from typing import Any, NamedTuple

from engines.errors import UsageError
from engines.settings import TRAINER_OPTIMIZERS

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
    }
)
"""They tune how the Trainer goes about its work, which is done another way here. They are accepted, and named."""

RENAMED = {
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "use_auth_token": "token",
    "no_cuda": "use_cpu",
}

TRANSLATED = frozenset({"do_eval", "token", "use_cpu", "use_liger_kernel"})

_UPLOAD = "nothing is uploaded; `finetune export` makes a folder that `hf upload` takes"
_OTHER_TRACKER = "the trackers are those of --report_to, and their own variables, such as WANDB_PROJECT, set them up"
_FSDP = "shard the model with --deepspeed zero3"
_OWN_CONFIG = "a model is trained with its own config; change it in a copy of the model's folder"
_OPTIMIZER = "set the optimizer by --optim and --adam_*, or in a DeepSpeed JSON"

NO_EQUIVALENT = {
    "do_predict": ("false", "a labelled --test_file is scored without it, and `finetune predict` writes predictions"),
    "max_predict_samples": ("", "--max_eval_samples also limits the test set"),
    "config_name": ("", _OWN_CONFIG),
    "config_overrides": ("", _OWN_CONFIG),
    "streaming": ("false", "data is tokenised once, into a cache on disk, and need not fit in memory"),
    "keep_linebreaks": ("true", "text is trained as it is written"),
    "label_smoothing_factor": ("0", "only classifiers smooth their labels"),
    "neftune_noise_alpha": ("", "no noise is added to the embeddings"),
    "lr_scheduler_kwargs": ("", "--min_lr and --warmup_lr_init shape the schedule"),
    "optim_args": ("", _OPTIMIZER),
    "optim_target_modules": ("", _OPTIMIZER),
    "adafactor": ("false", "--optim adamw_8bit also needs little memory"),
    "data_seed": ("the same as seed", "--seed decides the order of the examples"),
    "train_sampling_strategy": ("random", "--shuffle false keeps the files' order, and no grouping is needed"),
    "ignore_data_skip": ("false", "a resume goes straight to its place in the data"),
    "full_determinism": ("false", "no library is told to use only its deterministic kernels"),
    "eval_delay": ("0", "--eval_steps and --eval_strategy say when to evaluate"),
    "eval_on_start": ("false", "--do_train false scores a model as it is"),
    "save_on_each_node": ("false", "--output_dir must be on a file system that the machines share"),
    "split_batches": ("false", "--global_batch_size is the batch of all the devices together"),
    "past_index": ("-1", "no state is carried from one batch to the next"),
    **dict.fromkeys(("use_mps_device", "tpu_num_cores"), ("", "the devices are CUDA's and the CPU")),
    "fsdp": ("", _FSDP),
    "fsdp_config": ("", _FSDP),
    "sharded_ddp": ("", _FSDP),
    "parallelism_config": ("", "see --tensor_parallel_size and --pipeline_parallel_size"),
    "push_to_hub": ("false", _UPLOAD),
    "hub_always_push": ("false", _UPLOAD),
    "hub_strategy": ("every_save", _UPLOAD),
    **dict.fromkeys(("hub_model_id", "hub_private_repo", "hub_revision", "hub_token"), ("", _UPLOAD)),
    "project": ("huggingface", _OTHER_TRACKER),
    **dict.fromkeys(("trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"), ("", _OTHER_TRACKER)),
}
"""For each: the value at which it asks for nothing, and what to do in its place."""

OTHER_DEFAULTS = {
    "learning_rate": "--learning_rate 5e-5",
    "lr_scheduler_type": "--lr_scheduler_type linear",
    "warmup_ratio": "--warmup_ratio 0",
    "per_device_train_batch_size": "--per_device_train_batch_size 8",
}
"""The Trainer's defaults, where they are not this toolkit's."""

LISTS = frozenset({"debug", "fsdp", "include_for_metrics", "label_names", "sharded_ddp"})
"""Those that take several words."""

NAMES = NOT_NEEDED | RENAMED.keys() | TRANSLATED | NO_EQUIVALENT.keys()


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
    for old in typed.keys() & RENAMED.keys():
        typed.setdefault(RENAMED[old], typed.pop(old))
    foreign = {name: typed.pop(name) for name in list(typed) if name not in own}
    if "data_seed" in foreign and foreign["data_seed"].value == typed.get("seed", Typed("42", "")).value:
        del foreign["data_seed"]
    for switch in (foreign[name] for name in ("do_eval", "use_cpu") if name in foreign):
        if str(switch.value).lower() not in BOOLEANS:
            raise UsageError(f"{switch.origin} must be true or false, not {switch.value!r:.200}.")
    _refuse_what_has_no_equivalent(foreign)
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
    if idle := [origin for name, (_, origin) in foreign.items() if name in NOT_NEEDED]:
        notes.append(f"Not needed here, and without effect: {', '.join(idle)}.")
    return notes


def _refuse_what_has_no_equivalent(foreign: dict[str, Typed]) -> None:
    faults = []
    for name, (value, origin) in foreign.items():
        if name in NO_EQUIVALENT:
            neutral, instead = NO_EQUIVALENT[name]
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
    defaults = OTHER_DEFAULTS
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
