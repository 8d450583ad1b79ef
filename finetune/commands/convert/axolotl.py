"""Converts a config of Axolotl. The defaults and meanings are those of version 0.21."""

from engines.errors import UsageError
from engines.system.urls import without_credentials
from finetune.commands.convert import adapters, data, trainer
from finetune.commands.convert.axolotl_data import convert_data
from finetune.commands.convert.conversion import Conversion, JobName
from finetune.commands.convert.keys import Keys, as_number, is_off

_RENAMED = {
    "base_model": "model_name_or_path",
    "revision_of_model": "model_revision",
    "tokenizer_config": "tokenizer_name",
    "tokens": "added_tokens",
    "sequence_len": "max_length",
    "micro_batch_size": "per_device_train_batch_size",
    "eval_batch_size": "per_device_eval_batch_size",
    "num_epochs": "num_train_epochs",
    "optimizer": "optim",
    "lr_scheduler": "lr_scheduler_type",
    "dataset_processes": "preprocessing_num_workers",
    "sequence_parallel_degree": "sequence_parallel_size",
    "context_parallel_size": "sequence_parallel_size",
    "peft_use_dora": "use_dora",
    "peft_use_rslora": "use_rslora",
}
_PREFERENCE_RENAMED = {
    "orpo_alpha": "beta",
    "dpo_beta": "beta",
    "rl_beta": "beta",
    "dpo_label_smoothing": "label_smoothing",
    "dpo_loss_weights": "loss_weights",
    "kto_desirable_weight": "desirable_weight",
    "kto_undesirable_weight": "undesirable_weight",
}
_LOSSES = {"dpo": "sigmoid", "ipo": "ipo", "kto": "kto", "orpo": "orpo", "simpo": "simpo"}
_TRACKER_VARIABLES = (
    *("wandb_project", "wandb_entity", "wandb_mode", "wandb_run_id"),
    *("mlflow_experiment_name", "mlflow_tracking_uri"),
)
_HARMLESS_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin", "KernelsPlugin", "SwanLabPlugin")
_NO_EFFECT = (
    # Kernels, and where tensors lie.
    *("liger_*", "lora_*_kernel", "*_attention", "flash_attn_*", "flex_attn_*", "flash_optimum", "sdpa_varlen"),
    *("*cross_entropy*", "use_*kernels", "use_scattermoe", "use_sonicmoe", "fused_attn_kernel", "tiled_mlp*"),
    *("gemma4_hybrid_attn_impl", "experts_implementation", "llama4_linearized_experts", "autotune_*", "moe_bnb_fast"),
    *("moe_dequant_chunk_size", "quantize_moe_experts", "nf4_backend", "qlora_sharded_model_loading", "lora_on_cpu"),
    *("device", "device_map", "max_memory", "gpu_memory_limit", "experimental_skip_move_to_device", "ple_cpu_offload"),
    *("ddp", "world_size", "dp_shard_size", "dp_replicate_size", "expert_parallel_*", "heads_k_stride", "gc_*steps"),
    *(
        "ring_attn_func",
        "use_ray",
        "ray_*",
        "resources_per_worker",
        "torch_compile_*",
        "deepcompile",
        "layer_offloading",
    ),
    *("selective_checkpointing", "resize_token_embeddings_to_32x", "lora_fan_in_fan_out", "model_quantization_config*"),
    # Packing, padding and the cache of prepared data.
    *("sample_packing_*", "eval_sample_packing", "pad_to_*", "batch_flattening", "*multipack_*", "total_*_tokens"),
    *("max_packed_sequence_len", "dataset_prepared_path", "dataset_keep_in_memory", "skip_prepare_dataset"),
    # What is found from the model, its template or the login.
    *("model_type", "type_of_model", "tokenizer_type", "tokenizer_use_fast", "tokenizer_legacy", "is_*_derived_model"),
    *("tokenizer_save_jinja_files", "eot_tokens", "num_labels", "hf_use_auth_token", "bfloat16", "float16", "strict"),
    # Logs.
    *(
        "wandb_*",
        "swanlab_*",
        "comet_*",
        "trackio_*",
        "*otel_*",
        "gradio_*",
        "profiler_*",
        "include_tkps",
        "eval_table_*",
    ),
    *("hf_mlflow_log_artifacts", "eval_max_new_tokens", "eval_causal_lm_metrics", "loss_watchdog_patience"),
    *("dpo_padding_free", "dpo_use_liger_kernel", "dpo_use_logits_to_keep", "max_prompt_len", "loraplus_lr_embedding"),
)
_NEUTRAL = {"shuffle_merged_datasets": "true"}


def convert(keys: Keys) -> Conversion:
    method = keys.text("rl", None)
    conversion = Conversion("axolotl", _job(keys, method))
    if "base_model" not in keys:
        keys.refuse("base_model", "given")
    if keys.peek("base_model_config") == keys.peek("base_model"):
        conversion.ignore(keys, "base_model_config")
    if conversion.job != "clm":
        conversion.ignore(keys, "train_on_inputs", "sample_packing")
    conversion.copy(keys, _RENAMED)
    convert_data(conversion, keys)
    _convert_tokens(conversion, keys)
    _convert_precision_and_memory(conversion, keys)
    _convert_adapter(conversion, keys)
    if conversion.job == "dpo":
        _convert_loss(conversion, keys, str(method))
    _convert_trackers(conversion, keys)
    _convert_extras(conversion, keys)
    adapter = keys.text("lora_model_dir", None)
    per_epoch = keys.number("saves_per_epoch", None), keys.number("evals_per_epoch", None)
    batch, min_lr_ratio = keys.count("batch_size", None), keys.number("cosine_min_lr_ratio", None)
    trainer.convert_rest(conversion, keys, _NO_EFFECT, _NEUTRAL)

    conversion.imply(max_length=512, per_device_train_batch_size=1, output_dir="./model-out", save_total_limit=4)
    if "max_steps" not in conversion.flags:
        conversion.imply(num_train_epochs=1)
    _convert_batch_size(conversion, batch)
    _convert_schedule(conversion, min_lr_ratio)
    _convert_intervals(conversion, *per_epoch)
    if adapter:
        adapters.continue_adapter(conversion, "lora_model_dir", adapter)
    return conversion


def _job(keys: Keys, method: str | None) -> JobName:
    if method is not None and method not in _LOSSES:
        raise UsageError(f"{keys.file}: rl: {method:.50} has no job here. The methods are {', '.join(_LOSSES)}.")
    for key in ("process_reward_model", "diffusion", "diffusion_lm"):
        if not is_off(keys.peek(key)):
            raise UsageError(f"{keys.file}: {key} has no job here. SFT, preference tuning and reward models convert.")
    if keys.switch("reward_model"):
        return "reward"
    return "dpo" if method else "clm"


def _convert_tokens(conversion: Conversion, keys: Keys) -> None:
    if keys.switch("train_on_inputs"):
        conversion.set("train_on_prompt", True, key="train_on_inputs")
    special = keys.mapping("special_tokens")
    conversion.set("added_special_tokens", special.texts("additional_special_tokens") or None)
    conversion.set(
        "eos_token", special.text("eos_token", None), "if the tokenizer lacks it, add it to added_special_tokens"
    )
    for key in ("bos_token", "unk_token"):
        if special.take(key):
            conversion.differences[special.name(key)] = "The tokenizer's own is used."
    # Padding is never trained or attended to, and a tokenizer that has no such token pads with EOS.
    trainer.report_rest(conversion, special, ("pad_token",))
    if isinstance(conversion.flags.get("added_tokens"), dict):
        conversion.todo[conversion.remove("added_tokens")] = "This should be a list. Set added_tokens to one."


def _convert_precision_and_memory(conversion: Conversion, keys: Keys) -> None:
    bf16, fp16 = keys.text("bf16", "auto"), keys.switch("fp16")
    if bf16 != "auto" and not is_off(bf16):
        conversion.set("bf16", True)
    elif fp16:
        conversion.set("fp16", True)
    elif is_off(bf16) and is_off(keys.peek("bfloat16")):
        conversion.set("bf16", False)
    if keys.peek("tf32") in (None, "auto"):
        keys.take("tf32")
        conversion.imply(tf32=True)
    checkpointing, offloading = keys.text("gradient_checkpointing", None), keys.text("activation_offloading", None)
    if not is_off(offloading) or str(checkpointing).startswith("offload"):
        conversion.set("offload_activations", True, "with gradient checkpointing")
    elif not is_off(checkpointing):
        conversion.set("gradient_checkpointing", True)
    if keys.peek("torch_compile") == "auto":
        conversion.set("torch_compile", bool(keys.take("torch_compile")))
    if "context_parallel" in keys:
        conversion.copy(parallel := keys.mapping("context_parallel"), {"size": "sequence_parallel_size"})
        trainer.report_rest(conversion, parallel, ("*",))


def _convert_adapter(conversion: Conversion, keys: Keys) -> None:
    adapter = keys.text("adapter", None)
    _convert_freezing(conversion, keys, has_adapter=adapter is not None)
    if adapter is None:
        conversion.ignore(keys, "lora_target_linear", "lora_target_parameters", "lora_model_dir")
        return
    if adapter not in ("lora", "qlora"):
        conversion.todo["adapter"] = f"{adapter:.50} is not implemented. LoRA is trained in its place."
    conversion.set("use_peft", True)
    adapters.set_targets(conversion, keys, all_linear=keys.switch("lora_target_linear"))
    quantisation = keys.mapping("bnb_config_kwargs")
    conversion.copy(quantisation, {key: key for key in ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant")})
    trainer.report_rest(conversion, quantisation, ("bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "llm_int8_*"))


def _convert_freezing(conversion: Conversion, keys: Keys, *, has_adapter: bool) -> None:
    """A multimodal model's towers are always frozen here, which is all that many configs ask for."""
    conversion.ignore(keys, "freeze_mm_modules")
    parts = {pattern.removeprefix("^").removesuffix(".*") for pattern in keys.texts("unfrozen_parameters")}
    if not has_adapter and parts - {"embed_tokens"} == {"model.language_model", "lm_head"}:
        conversion.unused.append("unfrozen_parameters")
    elif parts:
        trained = (
            "Only the adapters and lora_modules_to_save train" if has_adapter else "The whole language model trains"
        )
        conversion.todo["unfrozen_parameters"] = f"Weights cannot be picked by a pattern. {trained}."


def _convert_loss(conversion: Conversion, keys: Keys, method: str) -> None:
    conversion.copy(keys, _PREFERENCE_RENAMED)
    conversion.copy(trl := keys.mapping("trl"), {"beta": "beta"})
    trainer.report_rest(conversion, trl)
    losses = (keys.texts("dpo_loss_type") if method == "dpo" else []) or [_LOSSES[method]]
    conversion.set("loss_type", losses, key="dpo_loss_type")
    if method == "simpo":
        conversion.copy(keys, {"simpo_gamma": "simpo_gamma"})
        conversion.imply(beta=0.1, simpo_gamma=0.5)
        trainer.add_likelihood(conversion, "cpo_alpha", keys.number("cpo_alpha", 1))
    else:
        trainer.add_likelihood(conversion, "rpo_alpha", keys.number("rpo_alpha", 0))


def _convert_trackers(conversion: Conversion, keys: Keys) -> None:
    is_on = {
        name: keys.switch(f"use_{name}") for name in ("wandb", "mlflow", "tensorboard", "comet", "trackio", "swanlab")
    }
    is_on["wandb"] |= "wandb_project" in keys
    is_on["mlflow"] |= "mlflow_experiment_name" in keys
    conversion.set("report_to", [name for name in is_on if is_on[name]] or None)
    for key in _TRACKER_VARIABLES:
        if is_on[key.partition("_")[0]] and (value := keys.text(key, None)):
            conversion.environment[key.upper()] = without_credentials(value)
    conversion.copy(keys, {"mlflow_run_name": "run_name", "wandb_name": "run_name"})
    conversion.ignore(keys, "mlflow_tracking_uri")


def _convert_extras(conversion: Conversion, keys: Keys) -> None:
    plugins = keys.texts("plugins")
    if others := [name for name in plugins if not name.endswith(_HARMLESS_PLUGINS)]:
        conversion.todo["plugins"] = f"These are not implemented: {', '.join(others):.300}."
    elif plugins:
        conversion.unused.append("plugins")
    if keys.take("processor_type"):
        conversion.todo["processor_type"] = "Only text is trained. A row with an image or audio is refused."
    if keys.switch("tokenizer_use_mistral_common"):
        conversion.differences["tokenizer_use_mistral_common"] = (
            "The model's Jinja template and tokenizer.json are used."
        )
    if keys.take("loss_watchdog_threshold"):
        conversion.differences["loss_watchdog_threshold"] = (
            "A run stops for a NaN or infinite loss, not for a high one."
        )
    if keys.switch("curriculum_sampling"):
        conversion.set("shuffle", False, key="curriculum_sampling")
    if keys.switch("auto_resume_from_checkpoints") and "resume_from_checkpoint" not in keys:
        conversion.set("resume_from_checkpoint", "auto")
    if "hub_model_id" in keys:
        conversion.imply(push_to_hub=True, hub_private_repo=True)


def _convert_batch_size(conversion: Conversion, batch: int | None) -> None:
    """Axolotl's `batch_size` is that of one device, and stands in for the accumulation steps."""
    per_device = as_number(conversion.flags["per_device_train_batch_size"])
    if batch and per_device and "gradient_accumulation_steps" not in conversion.flags:
        conversion.set("gradient_accumulation_steps", max(int(batch // per_device), 1), "batch_size / micro_batch_size")
    elif batch:
        conversion.unused.append("batch_size")


def _convert_schedule(conversion: Conversion, min_lr_ratio: float | None) -> None:
    flags = conversion.flags
    if "warmup_steps" in flags:
        conversion.drop("warmup_ratio")
    elif "warmup_ratio" not in flags:
        conversion.set("warmup_ratio", 0.03, "the default of Axolotl, which also limits it to 100 steps")
    learning_rate = as_number(flags.get("learning_rate"))
    if min_lr_ratio and learning_rate and flags.get("lr_scheduler_type", "cosine") == "cosine":
        conversion.set("min_lr", min_lr_ratio * learning_rate, "cosine_min_lr_ratio x learning_rate")
    elif min_lr_ratio is not None:
        conversion.unused.append("cosine_min_lr_ratio")


def _convert_intervals(conversion: Conversion, saves: float | None, evaluations: float | None) -> None:
    flags = conversion.flags
    epochs = as_number(flags.get("num_train_epochs")) or 1
    for kind, key, count in (("save", "saves_per_epoch", saves), ("eval", "evals_per_epoch", evaluations)):
        if count and count * epochs > 1 and (count != 1 or "max_steps" in flags):
            conversion.set(f"{kind}_steps", 1 / (count * epochs), f"a fraction of the run, for {key}", key=key)
        elif count:
            conversion.set(f"{kind}_strategy", "epoch", key=key)
        elif count == 0:
            conversion.unused.append(key)
    if "save_steps" in flags:
        conversion.drop("save_strategy")
    else:
        conversion.imply(save_strategy="epoch")
    if flags.get("eval_strategy") == "no":
        conversion.drop("eval_steps")
    elif data.evaluates(conversion) and flags.keys() & {"eval_steps", "eval_strategy"}:
        conversion.imply(eval_on_start=True)
