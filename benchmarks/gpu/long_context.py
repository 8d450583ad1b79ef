"""The part `long`: one step on one very long document, against the memory that `finetune plan` expects.

On eight 80 GB GPUs these are Llama-3-8B at 128K tokens with LoRA on one of them, and at 500K tokens in full on all.
With fewer or smaller cards, or a smaller host, the plan picks a smaller model or a shorter document.
"""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu.runner import CaseFailed, CaseSkipped, KitCase, Note
from benchmarks.gpu.workload import Rows, Workload

_TOKENS_WITH_LORA, _TOKENS_PER_CARD = 131_072, 62_500
_MAX_CARDS, _TIMEOUT = 8, 400
_SIZES = ("8B", "3B", "1.5B", "0.5B")


@dataclass(frozen=True)
class _Run:
    size: str
    length: int
    ranks: int
    flags: Mapping[str, Any]

    def all_flags(self, model: Path) -> dict[str, Any]:
        step = {"max_length": self.length, "global_batch_size": 1, "bf16": True, "offload_activations": True}
        return {"model_name_or_path": model, **step, **self.flags}


def cases(work: Workload) -> list[KitCase]:
    return [
        KitCase("long/lora", partial(_with_lora, work), 170, _TIMEOUT),
        KitCase("long/full", partial(_in_full, work), 200, _TIMEOUT),
    ]


def _with_lora(work: Workload, note: Note) -> None:
    longest = 64 if work.tiny else _TOKENS_WITH_LORA
    runs = [_Run(size, longest >> halvings, 1, {"use_peft": True}) for size in _SIZES for halvings in range(3)]
    _measure(work, runs, "with LoRA on one card", note)


def _in_full(work: Workload, note: Note) -> None:
    """A single card is shared by two ranks, so that the exchange between them runs there too."""
    import torch

    cards = 1 if work.tiny else min(torch.cuda.device_count(), _MAX_CARDS)
    ranks, length = max(cards, 2), 64 if work.tiny else cards * _TOKENS_PER_CARD
    flags = {"deepspeed": "zero3", "sequence_parallel_size": ranks}
    where = "two ranks of one card" if cards == 1 else f"{cards} cards"
    runs = [_Run(size, length, ranks, flags) for size in _SIZES]
    _measure(work, runs, f"in full on {where}", note, shares_a_card=cards == 1)


def _measure(work: Workload, runs: Sequence[_Run], how: str, note: Note, *, shares_a_card: bool = False) -> None:
    from benchmarks.gpu.meter import release_memory
    from finetune.commands.plan.estimate import CUDA_RUNTIME
    from tests.support import ranks

    run, plan = _first_that_fits(work, runs, shares_a_card)
    what = f"the {run.size} at {run.length:,} tokens, {how}"
    note(finding=f"{what}, did not finish")
    # A short first step allocates the optimizer state.
    flags, rows = run.all_flags(work.model_folder(run.size)), [*work.documents(1), *work.documents(1, run.length)]
    release_memory()
    ranks.hide_gpus()
    launch = {"gpu": True, "timeout": _TIMEOUT, "env": {"LOCAL_RANK": 0} if shares_a_card else None}
    found = ranks.on_ranks(run.ranks, _train, work, flags, rows, shares_a_card, **launch)
    peak, planned = max(rank["peak_bytes"] for rank in found), plan["peak"] - (0 if work.tiny else CUDA_RUNTIME)
    host = sum(rank["host_bytes"] for rank in found)
    note(
        finding=f"{what}, takes {found[0]['median_step_seconds']:.0f} s a step, {peak / 1e9:.1f} GB on a rank (plan: "
        f"{planned / 1e9:.1f}) and {host / 1e9:.1f} GB on the host (plan: {plan['host'] / 1e9:.1f})",
        ranks=found,
    )
    if peak > 1.1 * planned and not work.tiny:
        raise CaseFailed("the peak is more than 10% over the plan's")


def _first_that_fits(work: Workload, runs: Sequence[_Run], shares_a_card: bool) -> tuple[_Run, dict[str, Any]]:
    import torch

    from benchmarks.planning import planned
    from engines.system.memory import memory_info

    hardware = {"device_type": work.device, "host_memory": f"{memory_info(torch.device('cpu')).total // 10**6}MB"}
    if not work.tiny:
        card = torch.cuda.get_device_properties(0).total_memory
        hardware["device_memory"] = f"{card // (2 if shares_a_card else 1) // 10**6}MB"
    for run in runs:
        folder = Path(tempfile.mkdtemp())
        work.config(run.size).save_pretrained(folder)
        if (plan := planned(run.ranks, run.all_flags(folder) | hardware))["fits"]:
            return run, plan
    raise CaseSkipped("no model fits at such a length")


def _train(work: Workload, flags: Mapping[str, Any], rows: Rows, shares_a_card: bool) -> dict[str, Any]:
    """On each rank."""
    import torch

    from benchmarks.gpu import ours
    from benchmarks.gpu.meter import Meter
    from engines.system.memory import peak_memory_bytes

    if shares_a_card:
        # NCCL takes one rank a GPU.
        torch.distributed.init_process_group("gloo")
    measured: dict[str, Any] = {}
    meter = Meter(work.device, [rows[:1], rows[1:]], 1, measured.update, profiles=False)
    ours.train(work, flags, rows, lambda record, _: meter.after_step(record["loss"]), measured.update)
    return measured | {"host_bytes": peak_memory_bytes(torch.device("cpu"))}
