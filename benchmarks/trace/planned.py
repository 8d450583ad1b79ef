"""The estimate of `finetune plan` for a case."""

import tempfile
from typing import Any

from benchmarks.planning import planned
from benchmarks.trace.cases import TraceCase
from benchmarks.trace.cuda_adapter import H100
from benchmarks.trace.step import config_of
from finetune.commands.plan.estimate import CUDA_RUNTIME


def planned_layout(case: TraceCase) -> dict[str, Any]:
    """The plan's row. It gains `tensors`: its peak without the CUDA runtime, which a trace cannot see."""
    # A pair's limit applies to each of its two texts, and the plan assumes that they share next to nothing.
    flags = case.settings() | {"max_length": case.length // 2 if case.has_pairs else case.length}
    if case.job == "seq2seq":
        flags |= {"max_length": case.length - case.length // 4, "max_target_length": case.length // 4}
    flags |= {"use_peft": case.has_adapters, "load_in_4bit": case.qlora}
    flags |= {"device_memory": f"{H100.total_memory / 1e9}GB"}
    with tempfile.TemporaryDirectory(prefix="trace-") as folder:
        config_of(case).save_pretrained(folder)
        row = planned(case.ranks, flags | {"model_name_or_path": folder}, case.job)
    return row | {"tensors": row["peak"] - CUDA_RUNTIME}
