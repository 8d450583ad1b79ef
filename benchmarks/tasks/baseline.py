"""transformers' Trainer, in bf16 with fused AdamW and batches of similar length."""

import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.tasks.cases import BATCH, Case, Run
from benchmarks.tasks.plain import TASKS
from engines.system.memory import peak_memory_bytes


def train(case: Case, data: Path, folder: Path, *, scores: bool, micro_batch: int = BATCH) -> Run:
    rows, test_rows = case.rows(data)
    transformers.set_seed(42)
    task = TASKS[case.job](case, rows)
    features = [feature for row in rows[: None if scores else case.timed_rows] for feature in task.features(row)]
    if not scores:
        # The best that the Trainer's own grouping achieves on a large set. On so few rows it would hardly sort at all.
        features.sort(key=lambda feature: -len(feature["input_ids"]))
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH // micro_batch,
        num_train_epochs=case.epochs if scores else 1,
        learning_rate=case.learning_rate,
        train_sampling_strategy="group_by_length" if scores else "sequential",
        optim="adamw_torch_fused",
        bf16=True,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    transformers.Trainer(task.model, arguments, task.collator, features, callbacks=[Clock()]).train()
    peak = peak_memory_bytes(torch.device("cpu"))
    task.model.eval()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        return Run(times[-1] - times[0], peak, task.scores(test_rows) if scores else {})
