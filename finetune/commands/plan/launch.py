"""The command that runs a layout of a plan."""

import shlex
from pathlib import Path
from typing import Any

from engines.data.dataset import Data
from engines.optim.learning_rates import usual_learning_rate
from engines.settings import Settings, origin_of
from finetune.commands.plan.planner import Candidate, Plan
from finetune.flags.command_line import as_flags


def command(plan: Plan, row: Candidate) -> str:
    """Return the launch command. It names the global batch size, so it gives the same result on other hardware."""
    hardware, words = plan.hardware, as_flags(_flags(plan, row))
    if hardware.devices == 1:
        return shlex.join(["finetune", plan.job.name, *words])
    machines = ["--hostfile", "YOUR_HOSTS", "--num_nodes", str(hardware.machines)] if hardware.machines > 1 else []
    ranks = ["--num_gpus" if hardware.is_gpu else "--num_accelerators", str(hardware.devices_per_machine)]
    return shlex.join(["deepspeed", *machines, *ranks, "--module", plan.job.script, *words])


def learning_rate(plan: Plan, row: Candidate) -> float | None:
    """Return a usual rate for the job, the method and the model's size, or None if the plan should set none."""
    settings, workload = plan.run_config.settings, plan.meta_model.workload
    # SGD's rates are nothing like Adam's, and a DeepSpeed config's optimizer may be any.
    is_like_adam = settings.optim != "sgd" and plan.run_config.json_block("optimizer") is None
    if origin_of(settings, "learning_rate") or not is_like_adam or _continues_a_run(settings):
        return None
    objective = workload.objective_for(Data([workload.example(2)]))
    rates, model = objective.learning_rates, plan.meta_model.model
    return usual_learning_rate(rates, model, plan.parameters, has_adapters=row.method.is_adapter).value


def _flags(plan: Plan, row: Candidate) -> dict[str, Any]:
    layout, given, flags = row.layout, plan.rows[0].as_given.layout, dict(plan.flags)
    data_flags = plan.job.flags.data_flags
    if not flags.keys() & data_flags:
        flags[data_flags[0]] = "YOUR_DATA"
    if plan.max_length:
        flags["max_length"] = plan.max_length
    flags |= {"global_batch_size": plan.run_config.global_batch_size(), **row.method.flags}
    if layout.deepspeed:
        flags["deepspeed"] = layout.deepspeed
    flags |= {name: value for name, value in layout.savings._asdict().items() if value != getattr(given.savings, name)}
    # The default limit of a micro-batch grows with the sequence parallel size.
    is_resized = layout.savings.sequence_parallel_size != given.savings.sequence_parallel_size
    if is_resized or layout.lengths != given.lengths or "gradient_accumulation_steps" in flags:
        limit = "max_tokens_per_microbatch" if plan.max_length else "per_device_train_batch_size"
        flags[limit] = sum(layout.lengths)
        flags.pop("gradient_accumulation_steps", None)
    if (rate := learning_rate(plan, row)) is not None:
        flags["learning_rate"] = rate
    if not _continues_a_run(plan.run_config.settings):
        flags["save_total_limit"] = row.disk.save_total_limit
    return flags


def _continues_a_run(settings: Settings) -> bool:
    """Its checkpoints would refuse another learning rate, and a new limit would delete those that it has kept."""
    if settings.resume_from_checkpoint not in (None, "auto"):
        return True
    if settings.output_dir is None or settings.overwrite_output_dir:
        return False
    return any(Path(settings.output_dir).glob("checkpoint-*"))
