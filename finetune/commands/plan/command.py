"""`finetune plan MODEL`."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from engines.errors import TrainingFailed, UsageError
from engines.options import options_of
from finetune.commands.plan.flags import PlanOptions
from finetune.flags import parsing
from finetune.flags.argument_parser import parser_for
from finetune.flags.mistakes import WrongFlags
from finetune.flags.parsing import ParsedFlags
from finetune.inputs.sources import training_sources
from finetune.jobs import JobSpec, job_for_model, jobs_supporting
from finetune.modeling.options import ModelOptions

if TYPE_CHECKING:
    from finetune.commands.plan.planner import Planner


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help"}.intersection(argv):
        parser_for(PlanOptions, _usage()).print_help()
        return
    planner, options = planner_for(argv)
    from finetune.commands.plan import output

    plan = planner.plan()
    print(json.dumps(output.as_record(plan), indent=2) if options.json else output.as_text(plan), flush=True)
    if plan.choice is None:
        raise TrainingFailed(output.nothing_fits(plan))


def planner_for(argv: Sequence[str]) -> tuple["Planner", PlanOptions]:
    jobs = jobs_supporting("plan")
    candidates = list(jobs.values())
    if argv and argv[0] in jobs:
        candidates, argv = [jobs[argv[0]]], argv[1:]
    flags_by_job = _read_for_each(candidates, parsing.name_positionals(argv, "model_name_or_path"))
    job, flags = next(iter(flags_by_job.items()))
    if "model_name_or_path" not in flags.values:
        raise UsageError(f"name the model: {_usage()} [flags].")
    options = parsing.build(PlanOptions, flags.values, {})
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from finetune.commands.plan.hardware import Hardware
    from finetune.commands.plan.planner import Planner

    hardware = Hardware.of(options, flags.values.get("output_dir"))
    if len(flags_by_job) > 1:
        job, _ = job_for_model(parsing.build(ModelOptions, flags.values, {}), list(flags_by_job))
        flags = flags_by_job[job]
    flags.log_notes()
    own = {field.name for field in options_of(PlanOptions)}
    passed_on = {name: value for name, value in flags.values.items() if name not in own}
    built = parsing.build(job.flags, passed_on, flags.origins)
    # The printed command must not have a mixture that the job would refuse.
    training_sources(built.data)
    return Planner(job, built, passed_on, hardware), options


def _usage() -> str:
    return f"finetune plan [{'|'.join(jobs_supporting('plan'))}] MODEL"


def _read_for_each(jobs: Sequence[JobSpec], argv: Sequence[str]) -> dict[JobSpec, ParsedFlags]:
    """Read the flags as each job would, and keep the jobs that accept them all.

    If none does, raise the error of the job that they suit best.
    """
    accepted, errors = {}, []
    for job in jobs:
        namespace = {"foreign_flags": job.flags.foreign_flags, "jobs_with": job.flags.jobs_with}
        both = dataclasses.make_dataclass(job.name, [("job", job.flags), ("plan", PlanOptions)], namespace=namespace)
        try:
            accepted[job] = parsing.read(both, argv, prog="finetune plan")
        except UsageError as error:
            errors.append(error)
    if not accepted:
        raise min(errors, key=lambda error: error.count if isinstance(error, WrongFlags) else math.inf)
    return accepted
