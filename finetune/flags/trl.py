"""The flags that TRL's preference and reward trainers add to the Trainer's, in current and in earlier versions."""

from collections.abc import Mapping

from finetune.flags.hf_trainer import TRAINER, ForeignFlags, RawValue

NOT_NEEDED = frozenset(
    {
        *("precompute_ref_log_probs", "precompute_ref_batch_size", "force_use_ref_model", "ignore_bias_buffers"),
        *("padding_free", "pad_to_multiple_of", "padding_value", "label_pad_token_id"),
        *("use_logits_to_keep", "use_num_logits_to_keep", "use_liger_loss", "base_model_attribute_name"),
        "lora_task_type",
        # These act only together with a flag that is refused.
        *("f_alpha_divergence_coef", "discopop_tau", "ref_model_mixup_alpha", "ref_model_sync_steps"),
        # Unlike the Trainer's example scripts, TRL's train whatever this says.
        "do_eval",
    }
)

RENAMED = {"dataset_config": "dataset_config_name", "dataset_num_proc": "preprocessing_num_workers"}

_ONE_LIMIT = "--max_length is the only limit on length"
_NAME_THE_REFERENCE = "--ref_model_name_or_path names the reference, which may be an adapter's folder"
_LOADING = "a model is loaded by --model_revision, --attn_implementation and --trust_remote_code"
_LAUNCHER = "start the job with `deepspeed`, `torchrun` or `accelerate launch`"

NO_EQUIVALENT = {
    "do_train": ("true", "this job always trains"),
    "sync_ref_model": ("false", "the reference is scored once, before the first step, and never changes"),
    "reference_free": ("false", "--loss_type simpo and orpo use no reference"),
    **dict.fromkeys(("model_adapter_name", "ref_adapter_name"), ("", _NAME_THE_REFERENCE)),
    "f_divergence_type": ("reverse_kl", "the losses use the reverse KL divergence"),
    "cpo_alpha": ("0", "to add the chosen answer's likelihood, pass --loss_type simpo sft --loss_weights 1 ALPHA"),
    "rpo_alpha": ("", "to add the chosen answer's likelihood, pass --loss_type sigmoid sft --loss_weights 1 ALPHA"),
    "alpha": ("0", "AlphaPO's reward is not implemented; --loss_type simpo is its limit at 0"),
    "ld_alpha": ("", "--loss_type sigmoid_norm and simpo are the losses that correct for length"),
    "use_weighting": ("false", "all pairs have the same weight"),
    "router_aux_loss_coef": ("", "a router's auxiliary loss is not added"),
    "truncation_mode": ("keep_start", "the start of a prompt is never removed; raise --max_length"),
    **dict.fromkeys(("max_prompt_length", "max_completion_length", "max_target_length"), ("", _ONE_LIMIT)),
    "generate_during_eval": ("false", "`finetune generate` runs any checkpoint"),
    "is_encoder_decoder": ("false", "encoder-decoder models are not supported"),
    **dict.fromkeys(("model_init_kwargs", "ref_model_init_kwargs"), ("", _LOADING)),
    "chat_template_path": ("", "--chat_template takes a Jinja file"),
    "tools": ("", "a row's own `tools` reach the chat template"),
    "lora_target_parameters": ("", "--lora_target_modules gate_proj up_proj down_proj also adapts the experts"),
    "dataset_streaming": TRAINER.no_equivalent["streaming"],
    "test_split_size": ("", "--validation_split_percentage holds out a part of the training rows"),
    "env": ("", "set environment variables in the shell"),
    **dict.fromkeys(("accelerate_config", "num_processes"), ("", _LAUNCHER)),
}

_ONLY_IN_TRL = NOT_NEEDED | RENAMED.keys() | NO_EQUIVALENT.keys()
_VALIDATION_FLAGS = {"validation_file", "dataset_validation_split", "validation_split_percentage"}


class _TrlFlags(ForeignFlags):
    def differences(self, given: Mapping[str, RawValue]) -> list[str]:
        # A command for TRL seldom has --do_train, so any flag that is not ours shows where it comes from.
        is_for_trl = not (_ONLY_IN_TRL | TRAINER.names).isdisjoint(given)
        notes = self.note_on_defaults(given) if is_for_trl else []
        strategy = given["eval_strategy"].value if "eval_strategy" in given else "no"
        if strategy != "no" and "dataset_name" in given and _VALIDATION_FLAGS.isdisjoint(given):
            split = given["dataset_test_split"].value if "dataset_test_split" in given else "test"
            notes.append(
                f"TRL would evaluate on the split {split} during training. For that, pass --dataset_validation_split "
                f"{split}. Here, --dataset_test_split is evaluated once, at the end."
            )
        return notes


TRL = _TrlFlags(
    "TRL",
    not_needed=TRAINER.not_needed | NOT_NEEDED,
    renamed={**TRAINER.renamed, **RENAMED},
    no_equivalent={**TRAINER.no_equivalent, **NO_EQUIVALENT},
    other_defaults={name: flag for name, flag in TRAINER.other_defaults.items() if name != "learning_rate"},
    lists=TRAINER.lists | {"lora_target_parameters"},
)
