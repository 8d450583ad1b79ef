"""The estimate of `finetune plan` for a case."""

import io
import json
import tempfile
from contextlib import redirect_stdout
from typing import Any

from benchmarks.pairs import as_words
from benchmarks.trace.cases import TraceCase
from benchmarks.trace.cuda_adapter import H100
from benchmarks.trace.step import config_of
from finetune.commands.plan import command
from finetune.commands.plan.estimate import CUDA_RUNTIME


def planned_layouts(case: TraceCase) -> list[dict[str, Any]]:
    """The plan's rows. Each gains `tensors`: its peak without the CUDA runtime, which a trace cannot see."""
    # A pair's limit applies to each of its two texts, and the plan assumes that they share next to nothing.
    flags = case.settings() | {"max_length": case.length // 2 if case.has_pairs else case.length}
    flags |= {"devices": case.ranks, "device_memory": f"{H100.total_memory / 1e9}GB"}
    with tempfile.TemporaryDirectory(prefix="trace-") as folder, redirect_stdout(io.StringIO()) as printed:
        config_of(case).save_pretrained(folder)
        command.main([*as_words(case.job, flags | {"model_name_or_path": folder}), "--json"])
    return [row | {"tensors": row["peak"] - CUDA_RUNTIME} for row in json.loads(printed.getvalue())["layouts"]]
