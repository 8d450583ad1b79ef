"""The jobs that are killed: tiny models, model-written rows, and the layouts that each supports."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from tests.support import classifiers, tiny

STEPS = 20


@dataclass(frozen=True)
class Layout:
    name: str
    ranks: int
    flags: str = ""


_DATA_PARALLEL = (
    Layout("one device", 1),
    Layout("DDP", 2),
    Layout("ZeRO-1", 2, "--deepspeed zero1"),
    Layout("ZeRO-2", 1, "--deepspeed zero2"),
    Layout("ZeRO-2", 2, "--deepspeed zero2"),
    Layout("ZeRO-3", 1, "--deepspeed {folder}/sharded.json"),
    Layout("ZeRO-3", 2, "--deepspeed {folder}/sharded.json"),
)
_TENSOR = Layout("tensor parallel", 2, "--tensor_parallel_size 2")
_PIPELINE = Layout("pipeline", 2, "--pipeline_parallel_size 2")
_ALL = (*_DATA_PARALLEL, _TENSOR, _TENSOR, _PIPELINE, _PIPELINE)
_SEQUENCE = Layout("sequence parallel", 2, "--sequence_parallel_size 2")
_FOR_CLM = (*_ALL, _SEQUENCE)

# With Adam's usual epsilon, the rounding of a gradient that should be zero would move its weight by a whole step.
_COMMON = (
    f"--max_steps {STEPS} --global_batch_size 6 --learning_rate 2e-3 --adam_epsilon 1e-4 --weight_decay 0.01 "
    "--bf16 false --max_length 64 --save_steps 2 --save_total_limit 2 --eval_steps 5 --max_shard_megabytes 0.05 "
    "--ddp_timeout 120 --resume_from_checkpoint auto --cache_dir {folder}/cache"
)
_PAIRS = "--train_file {folder}/pairs.jsonl --validation_file {folder}/pairs-held-out.jsonl --sample_answers 0"
_STREAMS = (
    "--streaming --train_file {folder}/shards {folder}/pairs.jsonl --train_weights 3 1 "
    "--validation_file {folder}/pairs-held-out.jsonl --sample_answers 0"
)
_LABELLED = (
    "--train_file {folder}/labelled.jsonl --validation_file {folder}/labelled-held-out.jsonl "
    "--test_file {folder}/labelled-held-out.jsonl"
)


@dataclass(frozen=True)
class Job:
    """With dropout, a run keeps the layout that it began on, and must match the reference bit for bit."""

    flags: str
    layouts: tuple[Layout, ...]
    has_dropout: bool = False

    def command(self, folder: Path, output: Path, layout: Layout) -> list[str]:
        words = f"{self.flags} {_COMMON} {layout.flags}".split()
        return [*(word.format(folder=folder) for word in words), "--output_dir", str(output)]


JOBS = {
    "clm": Job(f"clm --model_name_or_path {{folder}}/llama {_PAIRS}", _FOR_CLM),
    "lora": Job(f"clm --model_name_or_path {{folder}}/llama {_PAIRS} --use_peft --lora_dropout 0", _FOR_CLM),
    "classify": Job(f"classify --model_name_or_path {{folder}}/bert {_LABELLED} --load_best_model_at_end", _ALL),
    "dropout": Job(f"clm --model_name_or_path {{folder}}/dropout {_PAIRS}", _ALL, has_dropout=True),
    "streams": Job(f"clm --model_name_or_path {{folder}}/llama {_STREAMS} --save_in_background", _FOR_CLM),
    "background": Job(f"clm --model_name_or_path {{folder}}/llama {_PAIRS} --save_in_background", _ALL),
    "background-best": Job(
        f"classify --model_name_or_path {{folder}}/bert {_LABELLED} --load_best_model_at_end --save_in_background", _ALL
    ),
}


def write_inputs(folder: Path) -> None:
    tiny.save_causal_lm(folder / "llama")
    tiny.save_causal_lm(folder / "dropout", attention_dropout=0.1)
    classifiers.save_base(folder / "bert")
    # By default ZeRO-3 keeps tensors as small as these on every rank.
    sharded = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    (folder / "sharded.json").write_text(json.dumps(sharded))
    generator, words = random.Random(0), ["spoke", "chain", "saddle", "rim", "brake", "tyre", "gear", "bell"]

    def text() -> str:
        return " ".join(generator.choices(words, k=generator.randint(1, 4)))

    for suffix, count in (("", 41), ("-held-out", 9)):
        tables = {
            "pairs": [{"prompt": text(), "completion": f" {text()}"} for _ in range(count)],
            "labelled": [{"text": f"{text()} {number}", "label": words[number % 3]} for number in range(count)],
        }
        for name, rows in tables.items():
            (folder / f"{name}{suffix}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "shards").mkdir(exist_ok=True)
    for number in range(7):
        lines = [json.dumps({"text": text()}) for _ in range(5 + 2 * number)]
        (folder / f"shards/{number}.jsonl").write_text("\n".join(lines))
