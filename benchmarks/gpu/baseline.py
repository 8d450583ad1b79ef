"""TRL's SFTTrainer at its best: padding-free, with Liger and torch's variable-length attention."""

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

from benchmarks.gpu.meter import Measured, Meter
from benchmarks.gpu.workload import Rows, Workload

_ATTENTION = "torch_varlen"


def train(work: Workload, flags: Mapping[str, Any], rows: Rows, micro_batch_size: int, meter: Meter) -> None:
    """Train as ds-finetune's `flags` describe, until the meter ends the run."""

    class Listener(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: Mapping[str, Any], **__: Any) -> None:
            meter.after_step(float(logs["loss"]))

    config = trl.SFTConfig(
        tempfile.mkdtemp(),
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=flags["global_batch_size"] // micro_batch_size,
        learning_rate=flags["learning_rate"],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=True,
        gradient_checkpointing=False,
        padding_free=True,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        train_sampling_strategy="sequential",
        # Liger has no kernels for a CPU.
        use_liger_kernel=not work.tiny,
        use_cpu=work.tiny,
        logging_steps=1,
        # It would wait for the device after each micro-batch.
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.SFTTrainer(
        _model(work, flags),
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=work.tokenizer(),
        callbacks=[Listener()],
    )
    with suppress(Measured):
        trainer.train()


def _model(work: Workload, flags: Mapping[str, Any]) -> Any:
    """As in ds-finetune, what trains has fp32 master weights, and what is frozen is in bf16 or 4 bits."""
    transformers.AttentionInterface.register(_ATTENTION, _attend)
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
        attn_implementation=_ATTENTION,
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


def _by_document(query: Tensor, key: Tensor, value: Tensor, offsets: list[int], scale: float) -> Tensor:
    """For a rehearsal. TRL pads the offsets with empty documents."""
    outputs = []
    for start, end in pairwise(sorted(set(offsets))):
        q, k, v = (states[None, start:end].transpose(1, 2) for states in (query, key, value))
        output = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)
