"""ds-finetune, run by its own command line with the Trainer's hyperparameters."""

import json
from pathlib import Path
from typing import Any

from benchmarks.pairs import as_words
from benchmarks.tasks.cases import BATCH, DOC_STRIDE, MAX_TARGET_LENGTH, Case, Rows, Run
from finetune import cli

_OF_JOB: dict[str, dict[str, Any]] = {
    "qa": {"doc_stride": DOC_STRIDE},
    "mlm": {"line_by_line": True},
    "seq2seq": {"max_target_length": MAX_TARGET_LENGTH},
}


def train(case: Case, data: Path, folder: Path, *, scores: bool) -> Run:
    rows, test_rows = case.rows(data)
    flags = {"model_name_or_path": case.model, "max_length": case.max_length, **_OF_JOB.get(case.job, {}), **case.flags}
    flags |= {"global_batch_size": BATCH, "learning_rate": case.learning_rate, "lr_scheduler_type": "linear"}
    flags |= {"warmup_ratio": 0, "num_train_epochs": case.epochs if scores else 1, "bf16": True, "save_strategy": "no"}
    flags |= {"train_file": _written(rows[: None if scores else case.timed_rows], folder / "train.jsonl")}
    if scores:
        flags["test_file"] = _written(test_rows, folder / "test.jsonl")
    if scores and case.job == "seq2seq":
        flags |= {"predict_with_generate": True, "generation_max_length": MAX_TARGET_LENGTH, "num_beams": 1}
    assert cli.main(as_words(case.job, flags | {"output_dir": folder / "run"})) == 0
    results = json.loads((folder / "run/all_results.json").read_text())
    tested = {name.removeprefix("test_"): value for name, value in results.items() if name.startswith("test_")}
    return Run(results["train_runtime"], results["peak_memory_bytes"], tested)


def _written(rows: Rows, path: Path) -> Path:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
