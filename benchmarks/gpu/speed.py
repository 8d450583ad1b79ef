"""The part `speed`: ds-finetune in three set-ups against TRL, on the same weights, documents and global batch."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu.runner import CaseFailed, KitCase, Note
from benchmarks.gpu.workload import Rows, Workload
from benchmarks.throughput.limit import matrix_flops
from benchmarks.throughput.work import Work

BASELINE = "trl"
PLAN_SUFFIX = "-plan"
PROFILED = "speed/1.5B-full/zero2"

_LORA = {"use_peft": True, "lora_r": 16, "lora_alpha": 16, "lora_dropout": 0.0}
_METHODS: dict[str, dict[str, Any]] = {"full": {}, "lora": _LORA, "qlora": {**_LORA, "load_in_4bit": True}}
_DPO = "dpo-"
_SETUPS: dict[str, dict[str, Any]] = {"ours": {}, "zero2": {"deepspeed": "zero2"}, "compile": {"torch_compile": True}}
_WARMUP_STEPS, _TIMED_STEPS = 3, 10


def cases(work: Workload, out: Path) -> Iterator[KitCase]:
    """What matters most comes first, in case the time runs out."""
    small = (("1.5B", "full"), ("1.5B", "lora"), ("0.5B", "full"), ("0.5B", "lora"))
    runs = [(size, method, setup) for size, method in small for setup in ("ours", BASELINE, "zero2", "compile")]
    runs += [("1.5B", _DPO + method, setup) for method in ("full", "lora") for setup in ("ours", BASELINE)]
    runs += [("8B", method, setup) for method in ("lora", "qlora") for setup in ("ours", BASELINE)]
    # A plan keeps one core busy for as long as a run keeps the GPU, so they are all made at once.
    for size, method, setup in runs:
        if setup in ("ours", "zero2") and not method.startswith(_DPO):
            name = f"speed/{size}-{method}/{setup}{PLAN_SUFFIX}"
            yield KitCase(name, partial(_plan, work, size, method, setup), expected_seconds=25, shares_the_gpu=True)
    for size, method, setup in runs:
        yield _case(work, out, size, method, setup)


def flags_for(work: Workload, size: str, batch_size: int) -> dict[str, Any]:
    """Call this first in a case. It makes the model, on the one GPU that the case is to see."""
    if not work.tiny:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return _flags(work, work.model_folder(size), batch_size)


def _flags(work: Workload, model: Path, batch_size: int) -> dict[str, Any]:
    flags = {"model_name_or_path": model, "max_length": work.max_length, "bf16": True}
    return flags | {"global_batch_size": batch_size, "learning_rate": 2e-5, "lr_scheduler_type": "constant"}


def _batch_size(work: Workload, size: str) -> int:
    if work.tiny:
        return 2
    return 8 if size == "8B" else 32


def _plan(work: Workload, size: str, method: str, setup: str, note: Note) -> None:
    from benchmarks.gpu import ours

    folder = Path(tempfile.mkdtemp())
    work.config(size).save_pretrained(folder)
    work.tokenizer().save_pretrained(folder)
    flags = _flags(work, folder, _batch_size(work, size)) | _METHODS[method] | _SETUPS[setup]
    note(planned_bytes=ours.planned_peak(work, flags))


def _case(work: Workload, out: Path, size: str, method: str, setup: str) -> KitCase:
    name = f"speed/{size}-{method}/{setup}"
    run = partial(_measure, work, size, method, setup, out / "trace.json.gz" if name == PROFILED else None)
    is_slow = size == "8B" or method.startswith(_DPO) or setup in (BASELINE, "compile")
    return KitCase(name, run, expected_seconds=50 if is_slow else 25, timeout=240 if is_slow else 120)


def _measure(work: Workload, size: str, method: str, setup: str, trace: Path | None, note: Note) -> None:
    from benchmarks.gpu import baseline, ours
    from benchmarks.gpu.meter import Meter

    batch_size = _batch_size(work, size)
    warmup, timed = (1, 2) if work.tiny else (_WARMUP_STEPS, _TIMED_STEPS)
    is_dpo = method.startswith(_DPO)
    flags = flags_for(work, size, batch_size) | _METHODS[method.removeprefix(_DPO)] | _SETUPS.get(setup, {})
    rows = (work.pairs if is_dpo else work.documents)(batch_size * (warmup + timed + 1))
    steps = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    if not is_dpo:
        model = str(flags["model_name_or_path"])
        counted = Work("clm", model, {}, batch=batch_size, steps=len(steps), lora_r=flags.get("lora_r"), rows=rows)
        note(flops_per_token=matrix_flops(counted) / counted.tokens)
    if setup == BASELINE:
        micro_batch_size = _best_micro_batch_size(work, flags, steps, note)
        baseline.train(work, flags, rows, micro_batch_size, Meter(work.device, steps, warmup, note, profiles=True))
        return
    meter = Meter(work.device, steps, warmup, note, profiles=True, trace=trace)
    log = ours.train(
        work, flags, rows, lambda record, _: meter.after_step(record["loss"], record.get("logps/chosen")), note
    )
    if setup == "compile":
        # A run continues uncompiled if compiling fails, which would look here like a gain of zero.
        reasons = [line for line in log if "--torch_compile" in line]
        if reasons or "Using torch.compile." not in log:
            raise CaseFailed(reasons[0] if reasons else "the model was not compiled")


def _best_micro_batch_size(work: Workload, flags: Mapping[str, Any], steps: list[Rows], note: Note) -> int:
    """Double it, from an eighth of the global batch, until memory runs out. Each size gets three timed steps."""
    import torch

    from benchmarks.gpu import baseline
    from benchmarks.gpu.meter import Meter

    batch_size, steps = flags["global_batch_size"], steps[:4]
    rows = [row for step in steps for row in step]
    speeds: dict[int, float] = {}
    for size in (batch_size // part for part in (8, 4, 2, 1) if part <= batch_size):
        measured: dict[str, Any] = {}
        try:
            baseline.train(work, flags, rows, size, Meter(work.device, steps, 1, measured.update, profiles=False))
        except torch.OutOfMemoryError:
            break
        # A size that barely fits would fail on a later step with longer documents.
        if speeds and not work.tiny and measured["peak_bytes"] > 0.9 * torch.cuda.mem_get_info()[1]:
            break
        speeds[size] = measured["tokens_per_second"]
    if not speeds:
        raise CaseFailed("TRL runs out of memory at the smallest micro-batch size")
    best = max(speeds, key=speeds.__getitem__)
    note(micro_batch_size=best, tokens_per_second_by_size=speeds)
    return best
