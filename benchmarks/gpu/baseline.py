"""TRL's trainers at their best: with Liger, and with flash attention and no mask. Only SFTTrainer can avoid padding."""

import inspect
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu.meter import Measured, Meter
from benchmarks.gpu.trl_adapter import PretokenisedDPOTrainer
from benchmarks.gpu.workload import Rows, Workload, is_pair

_ATTENTION, _PADDED_ATTENTION = "torch_varlen", "torch_causal"


def train(work: Workload, flags: Mapping[str, Any], rows: Rows, micro_batch_size: int, meter: Meter) -> None:
    """Train as ds-finetune's `flags` describe, until the meter ends the run."""

    class Listener(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: Mapping[str, Any], **__: Any) -> None:
            meter.after_step(float(logs["loss"]), logs.get("logps/chosen"))

    arguments: dict[str, Any] = {
        "output_dir": tempfile.mkdtemp(),
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": flags["global_batch_size"] // micro_batch_size,
        "learning_rate": flags["learning_rate"],
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "bf16": True,
        "gradient_checkpointing": False,
        "max_length": None,
        "train_sampling_strategy": "sequential",
        # Liger has no kernels for a CPU.
        "use_liger_kernel": not work.tiny,
        "use_cpu": work.tiny,
        "logging_steps": 1,
        # It would wait for the device after each micro-batch.
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "save_strategy": "no",
        "report_to": "none",
    }
    others: dict[str, Any] = {
        "train_dataset": datasets.Dataset.from_list(rows),
        "processing_class": work.tokenizer(),
        "callbacks": [Listener()],
    }
    trainer: Any
    if is_pair(rows[0]):
        # As in ds-finetune, the timed steps then run no reference model.
        dpo = trl.DPOConfig(**arguments, precompute_ref_log_probs=True)
        trainer = PretokenisedDPOTrainer(_model(work, flags, _PADDED_ATTENTION), args=dpo, **others)
    else:
        sft = trl.SFTConfig(**arguments, padding_free=True, dataset_kwargs={"skip_prepare_dataset": True})
        trainer = trl.SFTTrainer(_model(work, flags, _ATTENTION), sft, **others)
    with suppress(Measured):
        trainer.train()


def _model(work: Workload, flags: Mapping[str, Any], attention: str) -> Any:
    """As in ds-finetune, what trains has fp32 master weights, and what is frozen is in bf16 or 4 bits."""
    transformers.AttentionInterface.register(_ATTENTION, _attend)
    transformers.AttentionInterface.register(_PADDED_ATTENTION, _attend_padded)
    options: dict[str, Any] = {"dtype": torch.bfloat16 if flags.get("use_peft") else torch.float32}
    if flags.get("load_in_4bit"):
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        flags["model_name_or_path"],
        attn_implementation=attention,
        device_map={"": "cpu" if work.tiny else 0},
        **options,
    )
    if not flags.get("use_peft"):
        return model
    sizes = {"r": flags["lora_r"], "lora_alpha": flags["lora_alpha"], "lora_dropout": flags["lora_dropout"]}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **sizes))


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    **_: Any,
) -> tuple[Tensor, None]:
    """What FlashAttention's package would do, which an offline machine seldom has."""
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"scale": scaling, "window_size": (-1, 0)}
    groups = query.shape[1] // key.shape[1]
    query, key, value = (states[0].transpose(0, 1).bfloat16() for states in (query, key, value))
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True
    else:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    if query.is_cpu:
        return _by_document(query, key, value, cu_seq_lens_q.tolist(), scaling)[None], None
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    output = varlen_attn(query, key, value, cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q, **options)
    assert isinstance(output, Tensor)
    return output[None], None


def _attend_padded(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """TRL pads on the right, where no real token looks. A mask would only rule out the flash kernel."""
    query, key, value = (states.bfloat16() for states in (query, key, value))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
    return output.transpose(1, 2), None


def _by_document(query: Tensor, key: Tensor, value: Tensor, offsets: list[int], scale: float) -> Tensor:
    """For a rehearsal. TRL pads the offsets with empty documents."""
    outputs = []
    for start, end in pairwise(sorted(set(offsets))):
        q, k, v = (states[None, start:end].transpose(1, 2) for states in (query, key, value))
        output = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)
