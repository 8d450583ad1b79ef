"""A plan as a table with a command, or as JSON."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch

from engines.config.precision import NAMES
from finetune.commands.plan import launch
from finetune.commands.plan.hardware import Hardware
from finetune.commands.plan.layouts import Savings
from finetune.commands.plan.planner import LONGEST_TRIED, USABLE_SHARE, Candidate, Longest, Plan, TableRow
from finetune.flags.command_line import as_flags

_TITLES = {
    **{f"zero{stage}": f"ZeRO-{stage}" for stage in (1, 2, 3)},
    **{f"zero{stage}_offload": f"ZeRO-{stage}, offload" for stage in (2, 3)},
}
_COLUMNS = {
    "weights": "Weights",
    "gradients": "Gradients",
    "optimizer": "Optimizer",
    "activations": "Activations",
    "other": "Other",
    "peak": "= Peak",
    "host": "Host",
}
_ABBREVIATIONS = {"gradient_checkpointing": "GC", "sequence_parallel_size": "SP", "offload_activations": "OA"}
_GAP = "  "


def as_text(plan: Plan) -> str:
    return "\n".join([*_heading(plan), *_table(plan), *_notes(plan), *_recommendation(plan), *_longest_line(plan)])


def as_record(plan: Plan) -> dict[str, Any]:
    """`layouts` has every row as the flags give it, and then the rows that the plan adjusted."""

    def record(row: TableRow, candidate: Candidate) -> dict[str, Any]:
        longest = row.longest and {"max_length": row.longest.max_length, **row.longest.savings._asdict()}
        return candidate_record(candidate, plan.hardware) | {"longest": longest}

    recommended = None
    for row in plan.rows:
        if row.adjusted is plan.choice:
            recommended = record(row, row.adjusted) | {"command": launch.command(plan, row.adjusted)}
    layouts = [record(row, row.as_given) for row in plan.rows]
    layouts += [record(row, row.adjusted) for row in plan.rows if row.adjusted.layout != row.as_given.layout]
    longest = _longest(plan)
    return {
        "job": plan.job.name,
        "parameters": plan.parameters,
        "precision": NAMES[plan.run_config.dtype],
        "global_batch_size": plan.run_config.global_batch_size(),
        "max_length": plan.max_length,
        "longest_max_length": longest and longest[1].max_length,
        "devices": plan.hardware.devices,
        "device_memory": plan.hardware.device_memory,
        "host_memory": plan.hardware.host_memory,
        "host_memory_is_assumed": plan.hardware.is_host_assumed,
        "disk_space": plan.hardware.disk_space,
        "layouts": layouts,
        "recommended": recommended,
    }


def candidate_record(candidate: Candidate, hardware: Hardware) -> dict[str, Any]:
    return {
        "method": candidate.method.name,
        "deepspeed": candidate.layout.deepspeed,
        **candidate.layout.savings._asdict(),
        "micro_batch": sum(candidate.layout.lengths),
        **{name: round(size) for name, size in _sizes(candidate).items()},
        "checkpoint": round(candidate.disk.checkpoint),
        "disk": round(candidate.disk.total),
        "fits": candidate.fits_on_device and (candidate.fits_on_host or hardware.is_host_assumed),
        "fits_on_host": candidate.fits_on_host,
        "fits_on_disk": candidate.disk.fits,
    }


def nothing_fits(plan: Plan) -> str:
    rows = [row.adjusted for row in plan.eligible(plan.rows[-1].adjusted.method)]
    if disk := [row.disk.total for row in rows if row.fits_on_device and not row.disk.fits]:
        return (
            f"no layout fits on the disk: the checkpoints need {_gigabytes(min(disk))} GB. Try: another "
            "--output_dir; --disk_space, if the plan is for another machine; a lower --save_total_limit."
        )
    remedies = ["leave out --deepspeed"] if "deepspeed" in plan.flags else []
    remedies.append("more devices or memory")
    remedies.append("a lower --max_length" if plan.max_length else "a lower --image_size")
    remedies.append("a smaller model")
    return f"no layout fits, even with adapters and the smallest micro-batches. Try: {'; '.join(remedies)}."


def _heading(plan: Plan) -> Iterator[str]:
    hardware, image_shape = plan.hardware, plan.meta_model.workload.image_shape
    machines = f", in {hardware.machines} machines" if hardware.machines > 1 else ""
    assumed = " (assumed; set --host_memory)" if hardware.is_host_assumed else ""
    disk = "the disk is not checked (set --disk_space)"
    if hardware.disk_space is not None:
        disk = f"{_gigabytes(hardware.disk_space)} GB of free disk"
    size = f"up to {plan.max_length:,} tokens" if plan.max_length else " x ".join(map(str, image_shape[1:]))
    examples = "pairs, each text" if plan.meta_model.workload.pair_length else "examples"
    tp_size = plan.run_config.mesh.tp_size
    shards = f"; {tp_size} tensor shards" if tp_size > 1 else ""
    yield f"Model:     {plan.flags['model_name_or_path']}, {plan.parameters:,} parameters"
    yield f"Hardware:  {hardware.devices} x {hardware.name} with {_gigabytes(hardware.device_memory)} GB{machines}"
    yield f"Host:      {_gigabytes(hardware.host_memory)} GB of memory{assumed}; {disk}"
    yield (
        f"Step:      {plan.run_config.global_batch_size()} {examples} of {size}, in {NAMES[plan.run_config.dtype]}; "
        f"{_micro_batch(plan, plan.rows[0].as_given)}{shards}"
    )


def _table(plan: Plan) -> Iterator[str]:
    def cells(row: TableRow) -> list[str]:
        sizes, mark = _sizes(row.adjusted), ">" if row.adjusted is plan.choice else " "
        longest = [_tokens(row.longest)] if plan.max_length else []
        numbers = [*(_gigabytes(sizes[name]) for name in _COLUMNS), *longest]
        return [f"{mark} {_title(plan, row.adjusted)}", *numbers, _verdict(plan, row)]

    header = ["GB on each device", *_COLUMNS.values(), *(["Longest"] if plan.max_length else []), "Fits"]
    widths = [max(map(len, column)) for column in zip(header, *map(cells, plan.rows), strict=True)]
    yield f"\n{_aligned(header, widths)}"
    for method, group in groupby(plan.rows, lambda row: row.adjusted.method):
        rows = list(group)
        checkpoint = _gigabytes(rows[-1].adjusted.disk.checkpoint)
        yield f"{method.name}: {method.counts.trainable:,} parameters train, and a checkpoint is {checkpoint} GB"
        yield from (_aligned(cells(row), widths) for row in rows)


def _aligned(cells: Sequence[str], widths: Sequence[int]) -> str:
    numbers = map(str.rjust, cells[1:-1], widths[1:])
    return _GAP.join([cells[0].ljust(widths[0]), *numbers, cells[-1]])


def _verdict(plan: Plan, row: TableRow) -> str:
    candidate, changes = row.adjusted, _changes(row)
    words = [_ABBREVIATIONS[name] + ("" if value is True else f" {value}") for name, value in changes.items()]
    if candidate.layout.lengths != row.as_given.layout.lengths:
        words.insert(0, f"MB {sum(candidate.layout.lengths)}")
    savings = f" with {', '.join(words)}" if words else ""
    if not candidate.fits_on_device:
        return f"no, even{savings}" if savings else "no"
    if not candidate.fits_on_host:
        return f"{'host?' if plan.hardware.is_host_assumed else 'no: host'}{savings}"
    return f"{'yes' if candidate.disk.fits else 'no: disk'}{savings}"


def _changes(row: TableRow) -> dict[str, Any]:
    return _beyond(row.adjusted.layout.savings, row.as_given.layout.savings)


def _beyond(savings: Savings, others: Savings) -> dict[str, Any]:
    return {name: value for name, value in savings._asdict().items() if value != getattr(others, name)}


def _notes(plan: Plan) -> Iterator[str]:
    hardware, rows = plan.hardware, plan.rows
    yield f"\nA layout fits if it needs at most {USABLE_SHARE:.0%} of the memory. Host is a whole machine's."
    used = {name for row in rows for name in _changes(row)}
    legend = [f"{short} is --{name}" for name, short in _ABBREVIATIONS.items() if name in used]
    if any(row.adjusted.layout.lengths != row.as_given.layout.lengths for row in rows):
        legend.insert(0, f"MB is the {'tokens' if plan.max_length else 'examples'} of a micro-batch")
    if legend:
        yield f"{'; '.join(legend)}."
    if plan.max_length:
        yield "Longest is the greatest --max_length that fits with all the savings that keep the result."
    if hardware.is_host_assumed and any(row.adjusted.fits_on_device and not row.adjusted.fits_on_host for row in rows):
        yield '"host?" needs more host memory than is assumed. If the machine has it, say so with --host_memory.'
    if not hardware.is_gpu:
        yield "Offload saves nothing on a CPU."
    elif plan.run_config.dtype == torch.bfloat16:
        yield "In bf16, ZeRO sums gradients in fp32 here. The ZeRO paper's numbers are those of --fp16."
    if hardware.is_gpu and plan.run_config.dtype == torch.bfloat16 and plan.run_config.settings.bf16 is None:
        yield "A GPU with no bf16, such as a T4 or a V100, would train in fp32. Plan for one with --bf16 false."
    if plan.flags.get("predict_with_generate"):
        yield "The memory of --predict_with_generate is not counted. A lower --per_device_eval_batch_size needs less."
    if any(row.adjusted.method.activations.trials.is_rough for row in rows):
        yield "Some trials cannot run without weights, so their activations are a rule of thumb and may be far off."


def _recommendation(plan: Plan) -> Iterator[str]:
    if (row := plan.choice) is None:
        return
    if row.method is not plan.requested:
        yield f"\n{_why_not_as_requested(plan)}\nThe method below fits, but its result differs."
        if launch.learning_rate(plan, row) is None and not plan.requested.is_adapter:
            yield "Adapters usually need ten times the learning rate of full fine-tuning."
    parts = [row.method.name, _title(plan, row), _micro_batch(plan, row)]
    yield f"\nRecommended: {'; '.join(parts)}."
    host = f", {_gigabytes(row.memory.host)} GB on the host," if plan.hardware.is_gpu else ","
    yield (
        f"It needs {_gigabytes(row.memory.peak)} GB on each device{host} and {_gigabytes(row.disk.total)} GB of disk "
        "for its checkpoints."
    )
    if not row.fits_on_host:
        assumed = _gigabytes(plan.hardware.host_memory)
        yield f"That is over {USABLE_SHARE:.0%} of the {assumed} GB that the host is assumed to have, so check yours."
    yield f"\n  {launch.command(plan, row)}"


def _why_not_as_requested(plan: Plan) -> str:
    name, hardware = plan.requested.name, plan.hardware
    rows = [row.adjusted for row in plan.eligible(plan.requested) if row.adjusted.fits_on_device]
    if host := [row.memory.host / USABLE_SHARE for row in rows if row.disk.fits]:
        # Rounded up, so that the figure is enough as --host_memory.
        enough = math.ceil(min(host) / 1e9)
        advice = f" If yours has that much, add --host_memory {enough}GB." if hardware.is_host_assumed else ""
        return f"{name} would fit only on a host with {enough:,} GB of memory.{advice}"
    if rows:
        return f"{name} needs {_gigabytes(min(row.disk.total for row in rows))} GB of disk for its checkpoints."
    return f"{name} does not fit in any layout."


def _longest(plan: Plan) -> tuple[Candidate, Longest] | None:
    """Return the row of the requested method, or else of the recommended one, that fits the longest example."""
    for method in (plan.requested, *([plan.choice.method] if plan.choice else [])):
        if found := [(row.adjusted, row.longest) for row in plan.eligible(method) if row.longest]:
            return max(found, key=lambda pair: pair[1].max_length)
    return None


def _longest_line(plan: Plan) -> Iterator[str]:
    if (found := _longest(plan)) is None:
        return
    (row, longest), workload = found, plan.meta_model.workload
    if longest.max_length == workload.length_limit:
        yield f"\nLongest: all of the model's {longest.max_length:,} positions."
        return
    flags = " ".join(as_flags(_beyond(longest.savings, Savings())))
    parts = [row.method.name, _title(plan, row), *([flags] if flags else [])]
    yield f"\nLongest: {_tokens(longest)} tokens ({'; '.join(parts)})."
    if longest.is_host_bound:
        assumed = ", which is only assumed (set --host_memory)" if plan.hardware.is_host_assumed else ""
        yield f"The limit is the host's memory{assumed}."
    is_extended = plan.flags.keys() & {"rope_scaling", "rope_theta"}
    if workload.positions and longest.max_length > workload.positions and not is_extended:
        yield f"More than the model's {workload.positions:,} positions also need --rope_scaling or --rope_theta."


def _micro_batch(plan: Plan, row: Candidate) -> str:
    savings = row.layout.savings
    size = f"{sum(row.layout.lengths):,} {'tokens' if plan.max_length else 'examples'} per micro-batch"
    if savings.sequence_parallel_size > 1:
        size += f" over {savings.sequence_parallel_size} ranks"
    if savings.offload_activations:
        return f"{size}, with offloaded activations"
    return f"{size}, with gradient checkpointing" if savings.gradient_checkpointing else size


def _title(plan: Plan, row: Candidate) -> str:
    if row.layout.deepspeed is None:
        return "DDP (ZeRO-0)" if plan.run_config.mesh.dp_sp_size > 1 else "No ZeRO"
    return _TITLES.get(row.layout.deepspeed, row.layout.deepspeed)


def _sizes(row: Candidate) -> dict[str, float]:
    memory = row.memory
    rest = {"activations": memory.activations, "other": memory.other, "peak": memory.peak, "host": memory.host}
    return {**memory.state._asdict(), "state": sum(memory.state), **rest}


def _tokens(longest: Longest | None) -> str:
    if longest is None:
        return "-"
    return f"{longest.max_length:,}{'+' if longest.max_length == LONGEST_TRIED else ''}"


def _gigabytes(size: float) -> str:
    if size >= 999.95e9:
        return f"{size / 1e9:,.0f}"
    return f"{size / 1e9:.{1 if size >= 9.995e9 else 2}f}"
