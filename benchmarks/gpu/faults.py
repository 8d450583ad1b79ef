"""The part `faults`: bugs that show only at full size on a real GPU. A rehearsal checks neither memory nor time."""

import json
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu.runner import CaseFailed, KitCase, Note
from benchmarks.gpu.speed import flags_for
from benchmarks.gpu.workload import Workload
from benchmarks.pairs import as_words


def cases(work: Workload) -> list[KitCase]:
    return [
        KitCase("faults/offload-memory", partial(_offload_stays_within_the_plan, work), 45),
        KitCase("faults/adamw-8bit", partial(_8bit_adamw_trains_every_matrix, work), 30),
        KitCase("faults/batch-shapes", partial(_new_batch_shapes_cost_no_time, work), 15),
    ]


def _offload_stays_within_the_plan(work: Workload, note: Note) -> None:
    """Micro-batches are small, so that a gradient that the plan forgets on the GPU would be much of the peak."""
    from benchmarks.gpu import ours
    from benchmarks.gpu.meter import Meter

    flags = flags_for(work, "1.5B", 2) | {"deepspeed": "zero2_offload", "max_tokens_per_microbatch": work.max_length}
    rows, measured = work.documents(4), dict[str, Any]()
    meter = Meter(work.device, [rows[:2], rows[2:]], 1, measured.update, profiles=False)
    ours.train(work, flags, rows, lambda record, _: meter.after_step(record["loss"]), note)
    note(finding=f"zero2_offload on the 1.5B peaks at {measured['peak_bytes'] / 1e9:.2f} GB")
    peak, planned = measured["peak_bytes"], ours.planned_peak(work, flags)
    note(finding=f"zero2_offload on the 1.5B peaks at {peak / 1e9:.2f} GB, and the plan says {planned / 1e9:.2f}")
    if peak > 1.1 * planned and not work.tiny:
        raise CaseFailed("the peak is more than 10% over the plan's")


def _8bit_adamw_trains_every_matrix(work: Workload, note: Note) -> None:
    """Under ZeRO a rank's partition of the 3B model is longer than the int32 that bitsandbytes takes as a length."""
    from benchmarks.gpu import ours
    from benchmarks.gpu.meter import Measured

    flags = flags_for(work, "3B", 2) | {"deepspeed": "zero2", "optim": "adamw_8bit", "learning_rate": 1e-3}
    before: dict[str, Any] = {}

    def after_step(record: Mapping[str, Any], model: Any) -> None:
        matrices = {name: weight.detach() for name, weight in model.named_parameters() if weight.ndim == 2}
        if not before:
            before.update({name: weight[-8:].clone() for name, weight in matrices.items()})
            return
        unchanged = [name for name, weight in matrices.items() if weight[-8:].equal(before[name])]
        moved = len(matrices) - len(unchanged)
        note(finding=f"8-bit AdamW under zero2 moves {moved} of the 3B's {len(matrices)} matrices")
        if unchanged:
            raise CaseFailed(f"{unchanged[0]} does not train")
        raise Measured

    ours.train(work, flags, work.documents(4), after_step, note)


def _new_batch_shapes_cost_no_time(work: Workload, note: Note) -> None:
    """cuDNN's attention would plan for each new shape. The second epoch meets only shapes that the first has met."""
    from finetune import cli

    steps, warmup, folder = 3 if work.tiny else 60, 2, Path(tempfile.mkdtemp())
    batch_size = 2 if work.tiny else 32
    flags = {"model_name_or_path": work.kit.bert, "task_name": "mrpc", "data_dir": work.kit.mrpc, "bf16": True}
    flags |= {"global_batch_size": batch_size, "max_train_samples": batch_size * steps, "max_eval_samples": batch_size}
    flags |= {"num_train_epochs": 2, "shuffle": False, "save_steps": 0, "output_dir": folder}
    if status := cli.main(as_words("classify", flags)):
        raise CaseFailed(f"finetune classify ended with status {status}; the log has its message")
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    seconds = [batch_size / event["samples_per_second"] for event in events if event["event"] == "step"]
    new, known = sum(seconds[warmup:steps]), sum(seconds[steps + warmup :])
    note(finding=f"{steps - warmup} steps of MRPC take {new:.2f} s with new shapes, and {known:.2f} s with known ones")
    if new > 2 * known + 1 and not work.tiny:
        raise CaseFailed("new shapes stall the run")
