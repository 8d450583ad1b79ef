"""A plan as a table with a command, or as JSON."""

import shlex
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch

from engines.config.precision import NAMES
from finetune.commands.plan.planner import USABLE_SHARE, Candidate, Plan
from finetune.flags.command_line import as_flags

_COLUMNS = ("Weights", "Gradients", "Optimizer", "= State", "Activations", "Other", "= Peak", "Host")
_TITLES = {
    **{f"zero{stage}": f"ZeRO-{stage}" for stage in (1, 2, 3)},
    **{f"zero{stage}_offload": f"ZeRO-{stage}, offload" for stage in (2, 3)},
}


def as_text(plan: Plan) -> str:
    return "\n".join([*_heading(plan), *_table(plan), *_notes(plan), *_recommendation(plan)])


def as_record(plan: Plan) -> dict[str, Any]:
    def record(row: Candidate) -> dict[str, Any]:
        names = (title.removeprefix("= ").lower() for title in _COLUMNS)
        return {
            "method": row.method.name,
            "deepspeed": row.layout.deepspeed,
            "gradient_checkpointing": row.layout.gradient_checkpointing,
            **dict(zip(names, map(round, _sizes(plan, row)), strict=True)),
            "checkpoint": round(plan.checkpoints[row.method.name]),
            "fits": row.fits,
        }

    recommended = None
    if plan.choice is not None:
        recommended = record(plan.choice) | {"command": command(plan, plan.choice)}
    return {
        "job": plan.job.name,
        "parameters": _parameters(plan),
        "precision": NAMES[plan.run_config.dtype],
        "global_batch_size": plan.run_config.global_batch_size(),
        "max_length": plan.max_length,
        "devices": plan.hardware.devices,
        "device_memory": plan.hardware.device_memory,
        "layouts": list(map(record, plan.rows)),
        "recommended": recommended,
    }


def nothing_fits(plan: Plan) -> str:
    remedies = ["leave out --deepspeed"] if "deepspeed" in plan.flags else []
    remedies.append("more devices or memory")
    remedies.append("a lower --max_length" if plan.max_length else "a lower --image_size")
    remedies.append("a smaller model")
    return f"no layout fits, even with adapters and the smallest micro-batches. Try: {'; '.join(remedies)}."


def command(plan: Plan, row: Candidate) -> str:
    """Return the launch command. It names the global batch size, so it gives the same result on other hardware."""
    hardware, layout, flags = plan.hardware, row.layout, dict(plan.flags)
    data_flags = plan.job.flags.data_flags
    if not flags.keys() & data_flags:
        flags[data_flags[0]] = "YOUR_DATA"
    if plan.max_length:
        flags["max_length"] = plan.max_length
    flags |= {"global_batch_size": plan.run_config.global_batch_size(), **row.method.flags}
    if layout.deepspeed:
        flags["deepspeed"] = layout.deepspeed
    if layout.gradient_checkpointing:
        flags["gradient_checkpointing"] = True
    if layout.lengths != plan.rows[0].layout.lengths or "gradient_accumulation_steps" in flags:
        limit = "max_tokens_per_microbatch" if plan.max_length else "per_device_train_batch_size"
        flags[limit] = sum(layout.lengths)
        flags.pop("gradient_accumulation_steps", None)
    if hardware.devices == 1:
        return shlex.join(["finetune", plan.job.name, *as_flags(flags)])
    machines = ["--hostfile", "YOUR_HOSTS", "--num_nodes", str(hardware.machines)] if hardware.machines > 1 else []
    ranks = ["--num_gpus" if hardware.is_gpu else "--num_accelerators", str(hardware.devices_per_machine)]
    return shlex.join(["deepspeed", *machines, *ranks, "--module", plan.job.script, *as_flags(flags)])


def _heading(plan: Plan) -> Iterator[str]:
    hardware, image_shape = plan.hardware, plan.meta_model.workload.image_shape
    machines = f", in {hardware.machines} machines" if hardware.machines > 1 else ""
    size = f"up to {plan.max_length:,} tokens" if plan.max_length else " x ".join(map(str, image_shape[1:]))
    examples = "pairs, each text" if plan.meta_model.workload.pair_length else "examples"
    yield f"Model:     {plan.flags['model_name_or_path']}, {_parameters(plan):,} parameters"
    yield f"Hardware:  {hardware.devices} x {hardware.name} with {_gigabytes(hardware.device_memory)} GB{machines}"
    yield (
        f"Step:      {plan.run_config.global_batch_size()} {examples} of {size}, in {NAMES[plan.run_config.dtype]}; "
        f"{_micro_batch(plan, plan.rows[0])}"
    )


def _table(plan: Plan) -> Iterator[str]:
    width = max(len(_title(plan, row)) for row in plan.rows) + 2
    yield f"\n{'GB on each device':{width}}{''.join(f'{title:>{len(title) + 3}}' for title in _COLUMNS)}   Fits"
    for name, group in groupby(plan.rows, lambda row: row.method.name):
        rows = list(group)
        checkpoint = _gigabytes(plan.checkpoints[name])
        yield f"{name}: {rows[0].method.counts.trainable:,} parameters train, and a checkpoint is {checkpoint} GB"
        for row in rows:
            sizes = zip(_sizes(plan, row), _COLUMNS, strict=True)
            cells = "".join(f"{_gigabytes(size):>{len(title) + 3}}" for size, title in sizes)
            yield f"  {_title(plan, row):{width - 2}}{cells}   {'yes' if row.fits else 'no'}"


def _notes(plan: Plan) -> Iterator[str]:
    hardware = plan.hardware
    unknown = "; --host_memory would check it" if hardware.host_memory is None else ""
    yield f"\nHost is a whole machine's memory{unknown}. A layout fits if it needs at most {USABLE_SHARE:.0%}."
    if not hardware.is_gpu:
        yield "Offload saves nothing on a CPU."
    elif plan.run_config.dtype == torch.bfloat16:
        yield "In bf16, ZeRO sums gradients in fp32 here. The ZeRO paper's numbers are those of --fp16."
    if hardware.is_gpu and plan.run_config.dtype == torch.bfloat16 and plan.run_config.settings.bf16 is None:
        yield "A GPU with no bf16, such as a T4 or a V100, would train in fp32. Plan for one with --bf16 false."
    if any(row.method.activations.is_rough for row in plan.rows):
        yield "Some trials cannot run without weights, so their activations are a rule of thumb and may be far off."


def _recommendation(plan: Plan) -> Iterator[str]:
    if (row := plan.choice) is None:
        return
    if row.method is not plan.requested:
        yield f"\n{plan.requested.name} does not fit in any layout. This does, but it gives a different result."
    parts = [row.method.name, _title(plan, row), _micro_batch(plan, row)]
    yield f"\nRecommended: {'; '.join(parts)}."
    peak, host = map(_gigabytes, _sizes(plan, row)[-2:])
    yield f"It needs {peak} GB on each device" + (f", and {host} GB on the host." if plan.hardware.is_gpu else ".")
    yield f"\n  {command(plan, row)}"


def _micro_batch(plan: Plan, row: Candidate) -> str:
    size = f"{sum(row.layout.lengths):,} {'tokens' if plan.max_length else 'examples'} per micro-batch"
    return f"{size}, with gradient checkpointing" if row.layout.gradient_checkpointing else size


def _title(plan: Plan, row: Candidate) -> str:
    if row.layout.deepspeed is None:
        return "DDP (ZeRO-0)" if plan.hardware.devices > 1 else "No ZeRO"
    return _TITLES.get(row.layout.deepspeed, row.layout.deepspeed)


def _sizes(plan: Plan, row: Candidate) -> tuple[float, ...]:
    memory, ranks = row.memory, plan.hardware.devices_per_machine
    return *memory.state, sum(memory.state), memory.activations, memory.other, memory.peak, memory.host * ranks


def _parameters(plan: Plan) -> int:
    return sum(parameter.numel() for parameter in plan.meta_model.model.parameters())


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{1 if size >= 9.995e9 else 2}f}"
