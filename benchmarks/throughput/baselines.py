"""transformers' Trainer and TRL's SFTTrainer, on rows that are tokenised already."""

import json
import math
import time
from pathlib import Path
from typing import Any, Literal

from benchmarks.throughput.work import LEARNING_RATE, Rows, Run, Work

Batching = Literal["padded", "grouped", "padding-free"]

_ZERO2 = Path(__file__).parents[2] / "ds_configs" / "zero2.json"
_LEFT_TO_THE_TRAINER = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")


def trainer(work: Work, folder: Path, batching: Batching, size: int) -> Run:
    """`size` examples go in one micro-batch."""
    import transformers

    tokenizer, size = transformers.AutoTokenizer.from_pretrained(work.model), min(size, work.batch)
    if work.job == "classify":
        collator = transformers.DataCollatorWithPadding(tokenizer)
    elif batching == "padding-free":
        collator = transformers.DataCollatorWithFlattening()
    else:
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    # The best that the Trainer's own grouping achieves on a large set. On so few rows it would hardly sort at all.
    rows: Rows = sorted(work.rows, key=lambda row: -len(row["input_ids"])) if batching == "grouped" else work.rows
    arguments = transformers.TrainingArguments(folder, **_arguments(work, size, work.batch // size))
    return _timed(transformers.Trainer(_model(work), arguments, collator, rows), work)


def packed(work: Work, folder: Path, size: int) -> Run:
    """A micro-batch is one pack of `size` tokens, or of the longest example's, so that none is truncated."""
    import datasets
    import transformers
    import trl

    rows, size = datasets.Dataset.from_list(work.rows), max(size, *(len(row["input_ids"]) for row in work.rows))
    accumulation_steps = math.ceil(len(trl.pack_dataset(rows, size)) / work.steps)
    config = trl.SFTConfig(folder, packing=True, max_length=size, **_arguments(work, 1, accumulation_steps))
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    baseline = trl.SFTTrainer(_model(work), config, train_dataset=rows, processing_class=tokenizer)
    assert work.epochs * sum(map(len, baseline.train_dataset["input_ids"])) == work.tokens
    return _timed(baseline, work)


def _model(work: Work) -> Any:
    import torch
    import transformers

    kind = transformers.AutoModelForCausalLM if work.job == "clm" else transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(work.model, dtype=torch.float32, use_cache=False)
    if work.lora_r is None:
        return model
    import peft

    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=work.lora_r, lora_alpha=work.lora_r, target_modules="all-linear")
    return peft.get_peft_model(model, lora)


def _arguments(work: Work, size: int, accumulation_steps: int) -> dict[str, Any]:
    zero2 = json.loads(_ZERO2.read_text()) | dict.fromkeys(_LEFT_TO_THE_TRAINER, "auto") | {"bf16": {"enabled": "auto"}}
    return {
        "deepspeed": zero2 if work.zero2 else None,
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": accumulation_steps,
        "num_train_epochs": work.epochs,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "bf16": work.bf16,
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
    }


def _timed(baseline: Any, work: Work) -> Run:
    import transformers

    from engines.system.memory import peak_memory_bytes

    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.time())

        on_step_end = on_step_begin

    baseline.add_callback(Clock())
    baseline.train()
    assert not work.zero2 or baseline.deepspeed.zero_optimization_stage() == 2
    losses = [line["loss"] for line in baseline.state.log_history if "loss" in line]
    return Run(times[-1] - times[0], times[-1], peak_memory_bytes(baseline.model.device), losses)
