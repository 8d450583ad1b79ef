"""`finetune plan MODEL`."""

import dataclasses
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from engines.errors import TrainingFailed, UsageError
from engines.options import check_options, option, options_of
from finetune.flags import parsing
from finetune.flags.parsing import parser_for
from finetune.jobs.classify.flags import ClassifyJob
from finetune.jobs.clm.flags import ClmJob
from finetune.jobs.vision.flags import VisionJob

logger = logging.getLogger(__name__)

_USAGE = "finetune plan [clm|classify|vision] MODEL"
_JOBS: dict[str, type] = {"clm": ClmJob, "classify": ClassifyJob, "vision": VisionJob}
_HARDWARE = "hardware (this machine's unless given)"


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """Say what memory each layout needs, and which to launch. No weights are downloaded.

    Any of the job's flags may follow. They are passed on to the command, and these shape the plan: --max_length,
    --global_batch_size, --use_peft, --load_in_4bit, --optim, --bf16, --fp16, --gradient_checkpointing, --deepspeed.
    """

    devices: int | None = option(
        None, "How many GPUs, or CPU ranks, on all machines.", group=_HARDWARE, at_least=1, at_most=10**6
    )
    device_memory: str | None = option(None, "The memory of each GPU, such as 80GB.", group=_HARDWARE)
    device_type: Literal["cuda", "cpu"] | None = option(None, "Default: cuda, with device_memory.", group=_HARDWARE)
    machines: int | None = option(None, "Default: one for every 8 GPUs.", group=_HARDWARE, at_least=1)
    host_memory: str | None = option(None, "The memory of each machine, such as 512GB.", group=_HARDWARE)
    json: bool = option(False, "Print JSON, with sizes in bytes.", group="output")

    def __post_init__(self) -> None:
        check_options(self)


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help"}.intersection(argv):
        parser_for(options_of(PlanOptions), _USAGE, PlanOptions.__doc__).print_help()
        return
    names, words = ([argv[0]], argv[1:]) if argv and argv[0] in _JOBS else (list(_JOBS), argv)
    named = ["--model_name_or_path"] if words and not words[0].startswith("-") else []
    readings = dict(_readings(names, [*named, *words]))
    values = next(iter(readings.values())).values
    if "model_name_or_path" not in values:
        raise UsageError(f"name the model: {_USAGE} [flags].")
    options = parsing.build(PlanOptions, values, {})
    # These take seconds to import, which `--help` and a mistyped flag should not cost.
    from finetune.commands.plan import output
    from finetune.commands.plan.hardware import Hardware
    from finetune.commands.plan.meta_model import job_for
    from finetune.commands.plan.planner import Planner

    hardware, name = Hardware.of(options), job_for(values, list(readings))
    values, origins, notes = readings[name]
    for note in notes:
        logger.info("%s", note)
    own = {field.name for field in options_of(PlanOptions)}
    passed_on: Mapping[str, Any] = {flag: value for flag, value in values.items() if flag not in own}
    plan = Planner(name, parsing.build(_JOBS[name], passed_on, origins), passed_on, hardware).plan()
    print(json.dumps(output.as_record(plan), indent=2) if options.json else output.as_text(plan), flush=True)
    if plan.choice is None:
        raise TrainingFailed(output.way_out(plan))


def _readings(names: Sequence[str], argv: Sequence[str]) -> Iterator[tuple[str, parsing.Given]]:
    """The flags as each of the jobs reads them, if it takes them all."""

    def read(name: str) -> parsing.Given:
        both = dataclasses.make_dataclass(name, [("job", _JOBS[name]), ("plan", PlanOptions)])
        return parsing.given(both, argv, prog="finetune plan")

    readings = {}
    for name in names:
        with suppress(UsageError):
            readings[name] = read(name)
    yield from readings.items() or [(names[0], read(names[0]))]
