"""Writes flags.md from the dataclasses that declare the flags: `python docs/generate_flags.py`."""

import dataclasses
import typing
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from engines import Settings
from engines.options import kinds_of
from finetune.commands.cache import CacheJob
from finetune.commands.convert.flags import ConvertOptions
from finetune.commands.doctor.command import DoctorJob
from finetune.commands.export.flags import ExportJob
from finetune.commands.generate import GenerateJob
from finetune.commands.plan.flags import PlanOptions
from finetune.commands.predict.flags import PredictJob
from finetune.commands.report import ReportJob
from finetune.flags.argument_parser import all_options, shown_default
from finetune.jobs import JOBS

PAGE = Path(__file__).with_name("flags.md")

_INTRODUCTION = """\
<!-- generate_flags.py writes this page from the code. -->
# Flags

A flag may be spelled with `_` or `-`. A boolean is `--flag` or `--flag false`. `--config run.yaml` sets any flags, as
`name: value` lines, and a flag on the command line wins. `finetune inspect`, `finetune prepare` and `finetune plan`
also take a job's flags. [trainer.md](trainer.md) says what becomes of the other flags of Hugging Face's Trainer.

A config file may have 10,000,000 characters, with its aliases expanded. It may nest 64 levels deep, as may a
DeepSpeed JSON and a model's config. An integer must fit in 64 bits, and a float must be 0 or from 1e-30 to 1e30.
Some flags have a narrower range, which their error states.

The flags under [Training](#training) belong to all the jobs, and are also the keywords of `engines.Settings`. Where
several jobs or commands have the same flag, it is described under the first, and only named under the others.
"""
_SECTIONS = {
    "Training": Settings,
    **{f"finetune {job.name}": job.flags for job in JOBS},
    "finetune predict": PredictJob,
    "finetune generate": GenerateJob,
    "finetune export": ExportJob,
    "finetune plan": PlanOptions,
    "finetune convert": ConvertOptions,
    "finetune report": ReportJob,
    "finetune cache": CacheJob,
    "finetune doctor": DoctorJob,
}


def page() -> str:
    return "\n".join([_INTRODUCTION, *_lines()])


def _lines() -> Iterator[str]:
    described: dict[str, str] = {}
    for title, cls in _SECTIONS.items():
        own, shared = defaultdict(list), defaultdict(list)
        for field in all_options(cls):
            row = _row(field)
            home = described.setdefault(row, title)
            if home == title:
                own[field.metadata["group"]].append(row)
            elif home != "Training":
                shared[home].append(f"`--{field.name}`")
        yield f"## {title}\n"
        for home, names in shared.items():
            yield f"As in [{home}](#{home.replace(' ', '-')}): {', '.join(names)}.\n"
        for group, rows in own.items():
            yield f"### {group[0].upper()}{group[1:]}\n"
            yield from ("| Flag | Default | Meaning |", "|---|---|---|", *rows, "")


def _row(field: dataclasses.Field[Any]) -> str:
    names = _listed(f"--{name}" for name in (field.name, *field.metadata["aliases"]))
    kind = kinds_of(field.type)[0]
    if typing.get_origin(kind) is tuple:
        names += " …"
        kind = typing.get_args(kind)[0]
    meaning = field.metadata["help"]
    if typing.get_origin(kind) is Literal:
        meaning += f" Choices: {_listed(typing.get_args(kind))}."
    cells = (names, shown_default(field), meaning.replace("|", r"\|"))
    return f"| {' | '.join(cells)} |"


def _listed(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
