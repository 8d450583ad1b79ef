"""What to suggest for a flag or a key that is not known. A poor match is worse than none."""

import difflib
import re
from collections.abc import Collection

_OTHER_NAMES = {
    "model_name_or_path": "model model_name model_id model_path base_model pretrained_model_name_or_path pretrained",
    "model_revision": "revision",
    "tokenizer_name": "tokenizer tokenizer_config tokenizer_path tokenizer_name_or_path",
    "ref_model_name_or_path": "ref_model reference_model",
    "added_tokens": "tokens add_tokens",
    "added_special_tokens": "special_tokens add_special_tokens new_special_tokens additional_special_tokens",
    "attn_implementation": "flash_attention flash_attn use_flash_attention_2 sdp_attention attention",
    "train_file": "data data_path data_file data_files dataset dataset_path train train_data train_dataset file files",
    "dataset_name": "data dataset dataset_path train_dataset dataset_id",
    "datasets": "dataset_mixer dataset_mixture",
    "train_weights": "interleave_probs",
    "dataset_config_name": "dataset_config subset",
    "dataset_train_split": "split train_split",
    "validation_file": "eval_file eval_data eval_dataset val_file val_data valid_file dev_file test_datasets",
    "validation_split_percentage": "val_set_size val_size validation_split test_size eval_size",
    "max_train_samples": "max_samples num_samples",
    "max_length": "sequence_len cutoff_len seq_len seq_length sequence_length max_seq_len max_len model_max_length "
    "context_length",
    "preprocessing_num_workers": "dataset_num_proc dataset_processes num_proc",
    "cache_dir": "dataset_prepared_path tokenized_path",
    "chat_template": "template chat_template_path chat_template_jinja",
    "messages_column": "field_messages",
    "train_on_prompt": "train_on_inputs",
    "packing": "sample_packing padding_free neat_packing",
    "learning_rate": "lr",
    "lr_scheduler_type": "lr_scheduler scheduler lr_schedule schedule sched",
    "num_train_epochs": "epochs epoch num_epochs n_epochs max_epochs",
    "max_steps": "steps num_steps train_steps total_steps iters max_iters",
    "global_batch_size": "batch_size batch bs train_batch_size total_batch_size effective_batch_size",
    "per_device_train_batch_size": "batch_size batch bs micro_batch_size per_device_batch_size "
    "train_micro_batch_size_per_gpu",
    "per_device_eval_batch_size": "eval_batch_size",
    "gradient_accumulation_steps": "grad_accum grad_accum_steps accumulation_steps accumulate_grad_batches",
    "gradient_checkpointing": "grad_checkpointing use_gradient_checkpointing",
    "dataloader_num_workers": "num_workers workers",
    "optim": "optimizer optimiser opt",
    "weight_decay": "wd",
    "max_grad_norm": "gradient_clipping grad_clip clip_grad clip_grad_norm gradient_clip_val",
    "bf16": "bfloat16 mixed_precision precision amp pure_bf16",
    "fp16": "float16 mixed_precision precision amp",
    "torch_compile": "compile",
    "seed": "random_seed",
    "use_peft": "lora use_lora peft adapter finetuning_type",
    "lora_r": "lora_rank rank r",
    "lora_target_modules": "lora_target lora_target_linear target_modules",
    "lora_modules_to_save": "modules_to_save additional_target",
    "use_dora": "dora peft_use_dora",
    "use_rslora": "rslora peft_use_rslora",
    "load_in_4bit": "qlora 4bit quantization_bit",
    "beta": "dpo_beta pref_beta rl_beta",
    "loss_type": "loss pref_loss dpo_loss_type",
    "eval_steps": "eval_every eval_interval evals_per_epoch",
    "save_steps": "save_every save_interval saves_per_epoch checkpointing_steps",
    "logging_steps": "log_every log_interval log_steps",
    "output_dir": "out out_dir output_path save_dir",
    "resume_from_checkpoint": "resume auto_resume_from_checkpoints",
    "report_to": "wandb use_wandb wandb_project tensorboard use_tensorboard use_mlflow log_with",
    "run_name": "wandb_name",
    "deepspeed": "deepspeed_config ds_config zero zero_stage",
    "tensor_parallel_size": "tp tp_size",
    "pipeline_parallel_size": "pp pp_size",
    "sequence_parallel_size": "sp sp_size context_parallel_size sequence_parallel_degree",
    "max_new_tokens": "max_tokens max_length",
    "system_prompt": "system",
    "temperature": "temp",
    "devices": "gpus num_gpus nproc_per_node num_processes",
    "device_memory": "gpu_memory vram",
    "machines": "nodes nnodes num_nodes num_machines",
}
"""For each of our flags, what Axolotl, LLaMA-Factory, TRL, timm and training scripts call it, or the nearest to it."""

_MOST_SUGGESTIONS = 3
_LONGEST_NAME = 100
# In shorter words one letter is the meaning, as in bos and eos.
_SHORTEST_MISTYPED_WORD = 4


def suggestion(name: str, known: Collection[str], prefix: str = "") -> str:
    """Return a sentence, after a space, that asks whether some of `known` were meant. Empty if none is likely."""
    meant = likely_meant(name, known)
    return f" Did you mean {' or '.join(prefix + each for each in meant)}?" if meant else ""


def likely_meant(name: str, known: Collection[str]) -> list[str]:
    """Try another tool's name for it, then a typing mistake, then whole words left off."""
    name = normalised(name)
    if not name or len(name) > _LONGEST_NAME:
        return []
    others = {ours: _OTHER_NAMES[ours].split() for ours in _OTHER_NAMES if ours in known}
    rules = (
        lambda ours: name == ours,
        lambda ours: name in others.get(ours, ()),
        lambda ours: _is_mistyped(name, ours),
        lambda ours: any(_is_mistyped(name, other) for other in others.get(ours, ())),
        lambda ours: ours.startswith(f"{name}_") or ("_" in name and ours.endswith(f"_{name}")),
    )
    for rule in rules:
        if meant := list(filter(rule, known)):
            return meant if len(meant) <= _MOST_SUGGESTIONS else []
    return []


def normalised(name: str) -> str:
    """`--learningRate`, `learning-rate` and `Learning rate` all give `learning_rate`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name.strip("-\N{EN DASH}\N{EM DASH} ")).lower()


def _is_mistyped(name: str, meant: str) -> bool:
    words, meant_words = name.split("_"), meant.split("_")
    if "".join(words) == "".join(meant_words) or sorted(words) == sorted(meant_words):
        return True
    return len(words) == len(meant_words) and all(map(_is_close, words, meant_words))


def _is_close(word: str, meant: str) -> bool:
    if word == meant or max(len(word), len(meant)) < _SHORTEST_MISTYPED_WORD:
        return word == meant
    return sorted(word) == sorted(meant) or difflib.SequenceMatcher(None, word, meant).ratio() >= 0.75
