"""A plan as a table with a command, or as JSON."""

import shlex
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch

from engines.config.precision import NAMES
from finetune.commands.plan.planner import USABLE_SHARE, Candidate, Plan
from finetune.flags.command_line import spelled

_COLUMNS = ("Weights", "Gradients", "Optimizer", "= State", "Activations", "Other", "= Peak", "Host")
_TITLES = {
    **{f"zero{stage}": f"ZeRO-{stage}" for stage in (1, 2, 3)},
    **{f"zero{stage}_offload": f"ZeRO-{stage}, offload" for stage in (2, 3)},
}
_DATA_FLAGS = {"train_file", "dataset_name", "task_name", "data_dir"}


def as_text(plan: Plan) -> str:
    return "\n".join([*_heading(plan), *_table(plan), *_notes(plan), *_recommendation(plan)])


def as_record(plan: Plan) -> dict[str, Any]:
    def record(row: Candidate) -> dict[str, Any]:
        names = (title.removeprefix("= ").lower() for title in _COLUMNS)
        return {
            "method": row.method.name,
            "deepspeed": row.layout.deepspeed,
            "gradient_checkpointing": row.layout.recomputes,
            **dict(zip(names, map(round, _sizes(plan, row)), strict=True)),
            "checkpoint": round(plan.checkpoints[row.method.name]),
            "fits": row.fits,
        }

    return {
        "job": plan.job,
        "parameters": _parameters(plan),
        "precision": NAMES[plan.run_config.dtype],
        "global_batch_size": plan.run_config.global_batch_size(),
        "max_length": plan.meta_model.length,
        "devices": plan.hardware.devices,
        "device_memory": plan.hardware.device_memory,
        "layouts": list(map(record, plan.rows)),
        "recommended": plan.choice and record(plan.choice) | {"command": command(plan, plan.choice)},
    }


def way_out(plan: Plan) -> str:
    shorter = "a lower --max_length" if plan.meta_model.length else "a lower --image_size"
    ways = [*(["leave out --deepspeed"] if "deepspeed" in plan.flags else []), "more devices or memory", shorter]
    return f"no layout fits, even with the smallest passes and adapters. Try: {'; '.join(ways)}; a smaller model."


def command(plan: Plan, row: Candidate) -> str:
    """The global batch is spelled out, so that the command gives the same result on any other hardware."""
    hardware, layout, flags = plan.hardware, row.layout, dict(plan.flags)
    if not flags.keys() & _DATA_FLAGS:
        flags["data_dir" if plan.job == "vision" else "train_file"] = "YOUR_DATA"
    flags |= {"max_length": plan.meta_model.length} if plan.meta_model.length else {}
    flags |= {"global_batch_size": plan.run_config.global_batch_size(), **row.method.flags}
    flags |= {"deepspeed": layout.deepspeed} if layout.deepspeed else {}
    flags |= {"gradient_checkpointing": True} if layout.recomputes else {}
    if layout.lengths != plan.rows[0].layout.lengths or "gradient_accumulation_steps" in flags:
        flags["max_tokens_per_microbatch" if plan.meta_model.length else "per_device_train_batch_size"] = sum(
            layout.lengths
        )
        flags.pop("gradient_accumulation_steps", None)
    machines = ["--hostfile", "YOUR_HOSTS", "--num_nodes", str(hardware.machines)] if hardware.machines > 1 else []
    ranks = ["--num_gpus" if hardware.is_gpu else "--num_accelerators", str(hardware.devices_a_machine)]
    launcher = ["deepspeed", *machines, *ranks, "--module", f"finetune.{plan.job}"]
    return shlex.join([*(launcher if hardware.devices > 1 else ["finetune", plan.job]), *spelled(flags)])


def _heading(plan: Plan) -> Iterator[str]:
    hardware, meta_model = plan.hardware, plan.meta_model
    machines = f", in {hardware.machines} machines" if hardware.machines > 1 else ""
    size = f"up to {meta_model.length:,} tokens" if meta_model.length else " x ".join(map(str, meta_model.picture[1:]))
    yield f"Model:     {plan.flags['model_name_or_path']}, {_parameters(plan):,} parameters"
    yield f"Hardware:  {hardware.devices} x {hardware.name} with {_gigabytes(hardware.device_memory)} GB{machines}"
    yield (
        f"Step:      {plan.run_config.global_batch_size()} examples of {size}, in {NAMES[plan.run_config.dtype]}; "
        f"{_pass(plan, plan.rows[0])}"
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
        yield "In bf16, ZeRO sums gradients in fp32 here. The ZeRO paper's figures are those of --fp16."
    if hardware.is_gpu and plan.run_config.dtype == torch.bfloat16 and plan.run_config.settings.bf16 is None:
        yield "A GPU with no bf16, such as a T4 or a V100, would train in fp32. Plan for one with --bf16 false."
    if any(row.method.activations.is_rough for row in plan.rows):
        yield "Not every pass runs without weights, so some activations are a rule of thumb, and may be far off."


def _recommendation(plan: Plan) -> Iterator[str]:
    if (row := plan.choice) is None:
        return
    if row.method is not plan.asked:
        yield f"\n{plan.asked.name} does not fit in any way. What follows does, but it gives another result."
    parts = [row.method.name, _title(plan, row), _pass(plan, row)]
    yield f"\nRecommended: {'; '.join(parts)}."
    peak, host = map(_gigabytes, _sizes(plan, row)[-2:])
    yield f"It needs {peak} GB on each device" + (f", and {host} GB on the host." if plan.hardware.is_gpu else ".")
    yield f"\n  {command(plan, row)}"


def _pass(plan: Plan, row: Candidate) -> str:
    size = f"{sum(row.layout.lengths):,} {'tokens' if plan.meta_model.length else 'examples'} a pass"
    return size + ", with gradient checkpointing" * row.layout.recomputes


def _title(plan: Plan, row: Candidate) -> str:
    if row.layout.deepspeed is None:
        return "DDP (ZeRO-0)" if plan.hardware.devices > 1 else "No ZeRO"
    return _TITLES.get(row.layout.deepspeed, row.layout.deepspeed)


def _sizes(plan: Plan, row: Candidate) -> tuple[float, ...]:
    memory, ranks = row.memory, plan.hardware.devices_a_machine
    return *memory.state, sum(memory.state), memory.activations, memory.other, memory.peak, memory.host * ranks


def _parameters(plan: Plan) -> int:
    return sum(parameter.numel() for parameter in plan.meta_model.model.parameters())


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{1 if size >= 9.995e9 else 2}f}"
