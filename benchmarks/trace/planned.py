"""What `finetune plan` says of a case."""

import io
import json
import tempfile
from contextlib import redirect_stdout
from typing import Any

from benchmarks.pairs import as_words
from benchmarks.trace.cases import Case
from benchmarks.trace.step import config_of
from finetune.commands import plan
from finetune.planning.estimate import CUDA_RUNTIME


def planned(case: Case) -> dict[str, Any]:
    """The case's row of the plan. Its `tensors` is the peak without the CUDA runtime, which a trace cannot see."""
    flags = case.settings() | {"devices": case.ranks, "device_memory": "1TB", "max_length": case.length}
    with tempfile.TemporaryDirectory(prefix="trace-") as folder, redirect_stdout(io.StringIO()) as printed:
        config_of(case).save_pretrained(folder)
        plan.main([*as_words("classify" if case.classify else "clm", flags | {"model_name_or_path": folder}), "--json"])
    method = "LoRA" if case.lora else "Full"
    rows = json.loads(printed.getvalue())["layouts"]
    row = next(row for row in rows if row["method"].startswith(method) and row["deepspeed"] == case.deepspeed)
    return row | {"tensors": row["peak"] - CUDA_RUNTIME}
