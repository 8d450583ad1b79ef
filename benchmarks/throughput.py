"""Tokens a second of causal-LM training, beside transformers' Trainer.

    python -m benchmarks.throughput --train_file rows.jsonl

Every contender gets the same tokens in the same order, with the same threads, ZeRO-2, fp32, AdamW and rate. Each run
has a new process, and the contenders take turns. The clock runs from the first step's start to the last one's end.
"""

import argparse
import functools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import on_fresh_ranks, print_table, with_spread

_RATE = 2e-5
_ZERO = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 50_000_000, "allgather_bucket_size": 200_000_000}}
_LEFT_TO_THE_TRAINER = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")

Rows = list[dict[str, list[int]]]


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    losses: list[float]


def tokenised(options: argparse.Namespace) -> Rows:
    from finetune.inputs.clm.examples import load_clm_examples
    from finetune.inputs.clm.options import ClmDataOptions
    from finetune.modeling.loading import load_tokenizer
    from finetune.modeling.options import ModelOptions

    tokenizer = load_tokenizer(ModelOptions(model_name_or_path=options.model))
    data = ClmDataOptions(train_file=(options.train_file,), max_train_samples=options.rows)
    examples = load_clm_examples(data, tokenizer, model_limit=None, cache_dir=None, seed=0)
    return [{name: values.tolist() for name, values in row.items()} for row in examples.train]


def with_our_job(options: argparse.Namespace, rows: Rows) -> Run:
    """`finetune clm`, which reads the same rows from the file itself."""
    from finetune import cli

    with tempfile.TemporaryDirectory() as folder:
        config, run = Path(folder, "zero2.json"), Path(folder, "run")
        config.write_text(json.dumps(_ZERO))
        flags = {"model_name_or_path": options.model, "train_file": options.train_file, "max_train_samples": len(rows)}
        flags |= {"deepspeed": config, "global_batch_size": options.batch, "num_train_epochs": 1, "shuffle": False}
        flags |= {"learning_rate": _RATE, "lr_scheduler_type": "constant", "bf16": False, "save_steps": 0}
        assert cli.main(["clm", f"--output_dir={run}", *(f"--{name}={value}" for name, value in flags.items())]) == 0
        figures = json.loads((run / "all_results.json").read_text())
        losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    return Run(figures["train_runtime"], figures["peak_memory_bytes"], losses)


def with_trainer(options: argparse.Namespace, rows: Rows, *, is_padded: bool) -> Run:
    import torch
    import transformers

    from engines.result import peak_memory_bytes

    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False)
    padding = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(options.model))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            deepspeed=_ZERO | dict.fromkeys(_LEFT_TO_THE_TRAINER, "auto"),
            per_device_train_batch_size=options.trainer_batch,
            gradient_accumulation_steps=options.batch // options.trainer_batch,
            num_train_epochs=1,
            learning_rate=_RATE,
            lr_scheduler_type="constant",
            optim="adamw_torch_fused",
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            use_cpu=not torch.cuda.is_available(),
        )
        collator = padding if is_padded else transformers.DataCollatorWithFlattening()
        trainer = transformers.Trainer(model, arguments, collator, rows, callbacks=[Clock()])
        trainer.train()
    assert trainer.deepspeed.zero_optimization_stage() == 2
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return Run(times[-1] - times[0], peak_memory_bytes(model.device), losses)


CONTENDERS: dict[str, Callable[[argparse.Namespace, Rows], Run]] = {
    "ds-finetune": with_our_job,
    "Trainer, padding-free": functools.partial(with_trainer, is_padded=False),
    "Trainer, padded": functools.partial(with_trainer, is_padded=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train_file", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--batch", type=int, default=16, help="Examples a step.")
    parser.add_argument("--trainer_batch", type=int, default=4, help="Examples in one of the Trainer's passes.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    (rows,) = on_fresh_ranks(1, tokenised, options)
    tokens = sum(len(row["input_ids"]) for row in rows)
    runs: dict[str, list[Run]] = {name: [] for name in CONTENDERS}
    for _ in range(options.rounds):
        for name, contender in CONTENDERS.items():
            runs[name] += on_fresh_ranks(1, contender, options, rows)
            print(f"{name}: {runs[name][-1]}", file=sys.stderr)

    def cells(name: str) -> list[str]:
        pairs = zip(runs[name], runs["ds-finetune"], strict=True)
        return [
            name,
            with_spread([tokens / run.seconds for run in runs[name]], ".0f"),
            with_spread([theirs.seconds / ours.seconds for theirs, ours in pairs], ".2f"),
            f"{statistics.median(run.peak_bytes for run in runs[name]) / 1e9:.1f} GB",
            ", ".join(f"{loss:.4f}" for loss in runs[name][0].losses),
        ]

    print(f"{len(rows)} rows, {tokens:,} tokens; the median and the range of {options.rounds} rounds.\n")
    print_table(("", "Tokens/s", "Time, against ds-finetune", "Peak memory", "Loss of each step"), map(cells, runs))


if __name__ == "__main__":
    main()
