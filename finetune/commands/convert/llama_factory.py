"""Converts a config of LLaMA-Factory. The defaults and meanings are those of version 0.9.5."""

from engines.errors import UsageError
from finetune.commands.convert import adapters, templates, trainer
from finetune.commands.convert.conversion import Conversion, JobName
from finetune.commands.convert.keys import Keys
from finetune.commands.convert.llama_factory_data import convert_data
from finetune.inputs.chat.template import INPUT_SEPARATOR

_JOBS: dict[str, JobName] = {"pt": "clm", "sft": "clm", "dpo": "dpo", "kto": "dpo", "rm": "reward"}
_RENAMED = {
    "model_name_or_path": "model_name_or_path",
    "cutoff_len": "max_length",
    "early_stopping_steps": "early_stopping_patience",
}
_TEMPLATES = {
    "chatml": "chatml",
    "empty": "none",
    "default": templates.LLAMA_FACTORY_DEFAULT,
    "alpaca": templates.LLAMA_FACTORY_ALPACA,
}
_NO_EFFECT = (
    # Kernels, and where tensors lie.
    *("flash_attn", "enable_liger_kernel", "use_unsloth*", "use_reentrant_gc", "use_v1_kernels", "use_kt", "kt_*"),
    *("upcast_*", "quantization_device_map", "offload_folder", "use_kv_cache", "ray_*", "master_*", "resize_vocab"),
    *("resources_per_worker", "placement_strategy"),
    # Preparing data, and logs.
    *("preprocessing_batch_size", "buffer_size", "tokenized_path", "data_shared_file_system", "eval_on_each_dataset"),
    *("plot_loss", "print_param_status", "include_effective_tokens_per_second", "swanlab_*", "profiler_*"),
    *("ms_hub_token", "om_hub_token", "media_dir", "image_*", "video_*", "audio_*"),
    # These act only together with a key that is reported, or in another stage.
    *("galore_*", "apollo_*", "badam_*", "oft_*", "pissa_iter", "pissa_convert", "asft_alpha", "eaft_alpha", "fp8_*"),
    *("freeze_trainable_*", "freeze_extra_modules", "loraplus_lr_embedding", "lora_*", "additional_target"),
    *("pref_beta", "pref_loss", "pref_ftx", "simpo_gamma", "kto_*", "ppo_*", "infer_*", "vllm_*", "export_*"),
)
_NEUTRAL = dict.fromkeys(("freeze_vision_tower", "freeze_multi_modal_projector", "ignore_pad_token_for_loss"), "true")


def convert(keys: Keys) -> Conversion:
    stage = keys.text("stage", "sft")
    if stage not in _JOBS:
        raise UsageError(f"{keys.file}: stage: {stage:.50} has no job here. The stages are {', '.join(_JOBS)}.")
    if "model_name_or_path" not in keys:
        keys.refuse("model_name_or_path", "given")
    if not keys.switch("do_train"):
        raise UsageError(f"{keys.file} has no `do_train: true`, and only a config that trains can be converted.")
    conversion = Conversion("llama-factory", _JOBS[stage])
    conversion.copy(keys, _RENAMED)
    only_chats = convert_data(conversion, keys, stage)
    _convert_text(conversion, keys, stage, only_chats=only_chats)
    _convert_model(conversion, keys)
    if conversion.job == "dpo":
        _convert_loss(conversion, keys, stage)
    if conversion.job == "reward":
        conversion.imply(disable_dropout=False)
    if keys.switch("disable_shuffling"):
        conversion.set("shuffle", False)
    if keys.switch("use_swanlab"):
        conversion.differences["use_swanlab"] = "Nothing is logged to SwanLab."
    saved, is_new = keys.comma_separated("adapter_name_or_path"), keys.switch("create_new_adapter")
    trainer.convert_rest(conversion, keys, _NO_EFFECT, _NEUTRAL)
    conversion.imply(max_length=2048)
    trainer.imply_trainer_defaults(conversion)
    trainer.resume_by_default(conversion)
    if len(saved) == 1 and not is_new and conversion.flags.get("use_peft"):
        _continue_adapter(conversion, saved[0])
    elif saved:
        conversion.todo["adapter_name_or_path"] = (
            "Merge these adapters with `finetune export --merge`, and make the result the model_name_or_path."
        )
    return conversion


def _convert_text(conversion: Conversion, keys: Keys, stage: str, *, only_chats: bool) -> None:
    if stage not in ("pt", "sft"):
        conversion.ignore(keys, "packing", "neat_packing")
    is_neat = keys.switch("neat_packing")
    packs = keys.switch("packing", stage == "pt") or is_neat
    if stage == "pt":
        conversion.ignore(keys, "template", "enable_thinking")
        if packs:
            conversion.set("group_texts", True, "LLaMA-Factory's packing of plain text")
            conversion.set("attend_across_documents", True)
        return
    if packs:
        conversion.packs = True
        if not is_neat:
            conversion.differences["packing"] = "Examples never attend to each other, as with neat_packing."
    name = keys.text("template", None)
    if name in _TEMPLATES:
        conversion.set("chat_template", _TEMPLATES[name], f"for {name}")
    elif name:
        templates.use_own_template(conversion, "template", name)
    else:
        conversion.set("chat_template", "model", "for a model that has none, LLaMA-Factory uses none")
    variables: dict[str, str | bool] = {} if keys.switch("enable_thinking", True) else {"enable_thinking": False}
    if name == "empty":
        conversion.differences["template"] = "A blank line precedes a row's input, and an EOS token ends its answer."
    elif only_chats:
        conversion.set("chat_template_kwargs", variables or None)
    else:
        remark = "LLaMA-Factory puts a line break between an instruction and its input"
        conversion.set("chat_template_kwargs", variables | {INPUT_SEPARATOR: "\n"}, remark)
    fate = "left out" if stage == "rm" else "truncated at its end"
    conversion.differences["cutoff_len"] = f"LLaMA-Factory shortens both parts of a longer example. Here it is {fate}."


def _convert_model(conversion: Conversion, keys: Keys) -> None:
    conversion.set("added_tokens", keys.comma_separated("add_tokens") or None)
    special = [*keys.comma_separated("add_special_tokens"), *keys.comma_separated("new_special_tokens")]
    conversion.set("added_special_tokens", special or None)
    if not keys.switch("disable_gradient_checkpointing"):
        conversion.imply(gradient_checkpointing=True)
        # LLaMA-Factory turns it on whatever the Trainer's flag says.
        conversion.ignore(keys, "gradient_checkpointing")
    if keys.switch("pure_bf16"):
        conversion.ignore(keys, "bf16")
        conversion.set("bf16", True)
        conversion.differences["pure_bf16"] = "Trained weights have an fp32 master copy, which takes more memory."
    bits, method = keys.count("quantization_bit", None), keys.text("quantization_method", "bnb")
    if bits in (4, 8) and method in ("bnb", "bitsandbytes"):
        conversion.set(f"load_in_{bits}bit", True)
    elif bits:
        conversion.todo["quantization_bit"] = "Only bitsandbytes' 4 and 8 bits are implemented: set load_in_4bit."
    conversion.copy(
        keys, {"quantization_type": "bnb_4bit_quant_type", "double_quantization": "bnb_4bit_use_double_quant"}
    )
    kind = keys.text("finetuning_type", "lora")
    if kind == "lora":
        _convert_lora(conversion, keys)
    elif kind != "full":
        conversion.todo["finetuning_type"] = (
            f"{kind:.50} is not implemented. All weights train, unless you set use_peft."
        )


def _convert_lora(conversion: Conversion, keys: Keys) -> None:
    conversion.set("use_peft", True)
    conversion.set("lora_r", keys.count("lora_rank", None), key="lora_rank")
    conversion.imply(lora_r=8)
    conversion.set("lora_alpha", 2 * conversion.flags["lora_r"], "the default of LLaMA-Factory: twice the rank")
    conversion.copy(keys, {"lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout"})
    targets = keys.comma_separated("lora_target")
    conversion.set("lora_target_modules", ["all-linear"] if targets in ([], ["all"]) else targets, key="lora_target")
    conversion.set("lora_modules_to_save", keys.comma_separated("additional_target") or None, key="additional_target")


def _convert_loss(conversion: Conversion, keys: Keys, stage: str) -> None:
    loss = "kto" if stage == "kto" else keys.text("pref_loss", "sigmoid")
    conversion.set("loss_type", [loss], key="pref_loss")
    conversion.copy(keys, {"pref_beta": "beta", "dpo_label_smoothing": "label_smoothing", "simpo_gamma": "simpo_gamma"})
    conversion.copy(keys, {"kto_chosen_weight": "desirable_weight", "kto_rejected_weight": "undesirable_weight"})
    if loss == "simpo":
        conversion.imply(beta=0.1, simpo_gamma=0.5)
    if loss == "orpo":
        conversion.differences["pref_loss"] = "ORPO's cross-entropy term includes the prompt's tokens, as in TRL."
    if (weight := keys.number("pref_ftx", 0)) and stage == "kto":
        conversion.todo["pref_ftx"] = "No other loss can be added to KTO's."
    elif weight:
        trainer.add_likelihood(conversion, "pref_ftx", weight)
        conversion.differences["pref_ftx"] = "The added loss is a mean over tokens, not over answers."
    if loss not in ("simpo", "orpo"):
        conversion.copy(keys, {"ref_model": "ref_model_name_or_path", "ref_model_adapters": "ref_model_name_or_path"})


def _continue_adapter(conversion: Conversion, folder: str) -> None:
    flags = conversion.flags
    uses_reference = conversion.job == "dpo" and flags["loss_type"][0] not in ("simpo", "orpo")
    if uses_reference and "ref_model_name_or_path" not in flags:
        remark = "LLaMA-Factory's reference is the model without its adapter"
        conversion.set("ref_model_name_or_path", flags["model_name_or_path"], remark)
        conversion.set("ref_model_revision", flags.get("model_revision"))
    adapters.continue_adapter(conversion, "adapter_name_or_path", folder)
