"""A config as it is being converted: the job's flags so far, and what is to be said about the rest."""

import dataclasses
import typing
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from engines.options import kinds_of
from finetune.commands.convert.keys import Keys
from finetune.flags.argument_parser import all_options
from finetune.flags.other_tools import TOOL_NAMES, Tool
from finetune.jobs.clm.flags import ClmJob
from finetune.jobs.dpo.flags import DpoJob
from finetune.jobs.flags import JobFlags
from finetune.jobs.reward.flags import RewardJob

JobName = Literal["clm", "dpo", "reward"]
Source = dict[str, Any]
"""An entry of `datasets`."""

_JOB_FLAGS: dict[JobName, type[JobFlags]] = {"clm": ClmJob, "dpo": DpoJob, "reward": RewardJob}


class Conversion:
    """Every key of the file ends in `flags`, `sources`, `environment`, `unused`, `differences` or `todo`."""

    def __init__(self, tool: Tool, job: JobName) -> None:
        self.tool_name = TOOL_NAMES[tool]
        self.job = job
        self.job_flags = _JOB_FLAGS[job]
        self.flags: dict[str, Any] = {}
        self.remarks: dict[str, str] = {}
        """The comment on a flag."""
        self.origins: dict[str, str] = {}
        """The key that a flag came from. An implied flag has none."""
        self.sources: list[Source] = []
        self.environment: dict[str, str] = {}
        self.unused: list[str] = []
        """Keys that would change nothing here."""
        self.differences: dict[str, str] = {}
        """The run does this in another way, which should change the result little."""
        self.todo: dict[str, str] = {}
        """The run does not do this at all, or the user must supply something."""
        self.has_refused_value = False
        """Whether a flag was left with a value that stops the job, and that `todo` already names."""
        self.guess = ""
        """What was guessed about the kind of run."""
        self.packs = False
        """Whether the other tool's batch sizes count packed rows."""
        self.num_gpus: int | None = None

    @cached_property
    def fields(self) -> dict[str, dataclasses.Field[Any]]:
        """The job's flags, also under their aliases."""
        options = all_options(self.job_flags)
        return {name: field for field in options for name in (field.name, *field.metadata["aliases"])}

    def kind(self, flag: str) -> Any:
        return kinds_of(self.fields[flag].type)[0]

    def choices(self, flag: str) -> tuple[str, ...]:
        kind = self.kind(flag)
        return typing.get_args(typing.get_args(kind)[0] if typing.get_origin(kind) is tuple else kind)

    def set(self, flag: str, value: Any, remark: str = "", *, key: str | None = None) -> None:
        """A value of None sets nothing."""
        if value is None:
            return
        if flag not in self.fields:
            self.todo[key or flag] = f"`finetune {self.job}` has no such setting."
            return
        flag = self.fields[flag].name
        self.flags[flag] = value
        self.remarks[flag] = remark
        if key is not None:
            self.origins[flag] = key

    def copy(self, keys: Keys, flags: Mapping[str, str]) -> None:
        """Set the flags for those of the keys that are given, with their values unchanged."""
        for key, flag in flags.items():
            if key in keys:
                is_switch = flag in self.fields and self.kind(flag) is bool
                self.set(flag, keys.boolean(key) if is_switch else keys.take(key), key=keys.name(key))

    def imply(self, **defaults: Any) -> None:
        """Write out the other tool's defaults, for the flags that are not set."""
        for flag, value in defaults.items():
            if flag in self.fields and self.fields[flag].name not in self.flags:
                self.set(flag, value, f"the default of {self.tool_name}")

    def ignore(self, keys: Keys, *names: str) -> None:
        self.unused += [keys.name(key) for key in names if keys.take(key) is not None]

    def remove(self, flag: str) -> str:
        """Unset a flag, and return the key that it came from."""
        del self.flags[flag]
        return self.origins.pop(flag, flag)

    def drop(self, *flags: str) -> None:
        """Unset flags that would have no effect."""
        for flag in flags:
            if self.flags.pop(flag, None) is not None and flag in self.origins:
                self.unused.append(self.origins.pop(flag))
