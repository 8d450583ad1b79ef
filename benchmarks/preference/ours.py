"""ds-finetune, run by its own command line, with no flag that tunes its speed."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.pairs import as_words
from benchmarks.preference.clock import Clock
from benchmarks.preference.work import BETA, DPO_LEARNING_RATE, MAX_LENGTH, SFT_LEARNING_RATE, Run, Work


def sft(work: Work, folder: Path) -> Path:
    """Returns the trained model's folder."""
    output = folder / "sft"
    train_file = _write_rows(work.demonstrations(), folder / "demonstrations.jsonl")
    _run_job("clm", work, {"train_file": train_file, "learning_rate": SFT_LEARNING_RATE, "output_dir": output})
    return output


def dpo(work: Work, folder: Path) -> Run:
    output, clock = folder / "dpo", Clock()
    flags = {"beta": BETA, "learning_rate": DPO_LEARNING_RATE, "output_dir": output}
    flags["train_file"] = _write_rows(work.pairs, folder / "pairs.jsonl")
    if work.held_out:
        flags["test_file"] = _write_rows(work.held_out, folder / "held_out.jsonl")
    with clock.waiting_for_a_forward_pass():
        _run_job("dpo", work, flags)
    results, metrics = json.loads((output / "all_results.json").read_text()), output / "metrics.jsonl"
    assert results["train_samples"] == len(work.pairs), "the job left out some pairs"
    steps = [line for line in map(json.loads, metrics.read_text().splitlines()) if "loss" in line]
    held_out = {name.removeprefix("test_"): value for name, value in results.items() if name.startswith("test_")}
    return Run(clock.started, metrics.stat().st_mtime, results["peak_memory_bytes"], steps, held_out)


def _run_job(job: str, work: Work, own_flags: Mapping[str, Any]) -> None:
    from finetune import cli

    # TRL applies no chat template to plain strings.
    flags = {"model_name_or_path": work.model, "chat_template": "none", "max_length": MAX_LENGTH, "bf16": work.bf16}
    flags |= {"global_batch_size": work.batch_size, "num_train_epochs": 1, "shuffle": False}
    flags |= {"lr_scheduler_type": "constant", "save_steps": 0, "sample_answers": 0, **own_flags}
    assert cli.main(as_words(job, flags)) == 0


def _write_rows(rows: Sequence[Mapping[str, str]], path: Path) -> Path:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
