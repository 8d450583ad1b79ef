"""Writes a conversion as YAML. Users' text stays text: no name or value can end its comment or its line."""

import dataclasses
import json
import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from finetune.commands.convert.conversion import Conversion
from finetune.flags.argument_parser import all_options

_WIDTH = 120
_MAX_NAME = 120
_PLAIN = re.compile(r"[\w./][\w./+-]*", re.ASCII)
_COMMAND = re.compile("`[^`]*`")
_KEYWORDS = ("y", "n", "yes", "no", "on", "off", "null")


def as_yaml(conversion: Conversion, file: str) -> str:
    header = [f"Converted from {Path(file).name}, a config for {conversion.tool_name}.", conversion.guess]
    paragraphs = [
        [*_comment(" ".join(header)), f"#   {one_line(command_for(conversion))}"],
        _findings("TODO: not converted. Until you deal with these, this is not the same run.", conversion.todo),
        *(list(_flag_lines(conversion, flags)) for flags in _sections(conversion)),
        _findings("Done in another way here:", conversion.differences),
        _comment(f"No effect here: {', '.join(map(_name, dict.fromkeys(conversion.unused)))}")
        if conversion.unused
        else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def command_for(conversion: Conversion) -> str:
    variables = [f"{name}={shlex.quote(value)}" for name, value in conversion.environment.items()]
    is_parallel = "deepspeed" in conversion.flags or any(flag.endswith("_parallel_size") for flag in conversion.flags)
    program = f"deepspeed --module finetune.{conversion.job}" if is_parallel else f"finetune {conversion.job}"
    return " ".join([*variables, program, "--config THIS_FILE"])


def finding(key: str, text: str) -> str:
    return f"{_name(key)}: {one_line(text)}"


def one_line(text: str) -> str:
    """Escape line breaks and other unprintable characters, in a way that YAML reads back between double quotes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _name(key: str) -> str:
    return one_line(key if len(key) <= _MAX_NAME else f"{key[:_MAX_NAME]}...")


def _comment(text: str, first: str = "# ", later: str = "#   ") -> list[str]:
    # A command in backticks stays on one line, so that it can be copied.
    words = _COMMAND.sub(lambda found: found[0].replace(" ", "\0"), one_line(text))
    lines = textwrap.wrap(
        words, _WIDTH, initial_indent=first, subsequent_indent=later, break_long_words=False, break_on_hyphens=False
    )
    return [line.replace("\0", " ") for line in lines]


def _findings(title: str, findings: Mapping[str, str]) -> list[str]:
    lines = [line for key, text in findings.items() for line in _comment(finding(key, text), "# - ")]
    return [f"# {title}", *lines] if lines else []


def _sections(conversion: Conversion) -> Iterator[list[str]]:
    """The flags that are set, in a list for each of the job's groups of options."""
    left = dict.fromkeys(conversion.flags)
    groups = [field for field in dataclasses.fields(conversion.job_flags) if dataclasses.is_dataclass(field.type)]
    for group in groups:
        names = [option.name for option in all_options(group.type) if option.name in left]
        left = {name: None for name in left if name not in names}
        yield names
    yield list(left)


def _flag_lines(conversion: Conversion, flags: list[str]) -> Iterator[str]:
    for flag in flags:
        value, remark = conversion.flags[flag], one_line(conversion.remarks[flag])
        if flag == "datasets":
            yield "datasets:"
            for source in value:
                for index, (key, item) in enumerate(source.items()):
                    yield f"  {' ' if index else '-'} {key}: {_value(item)}"
        elif not remark:
            yield f"{flag}: {_value(value)}"
        elif len(line := f"{flag}: {_value(value)}  # {remark}") <= _WIDTH:
            yield line
        else:
            yield from _comment(remark, later="# ")
            yield f"{flag}: {_value(value)}"


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_value(key)}: {_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    if not isinstance(value, str):
        return str(value).lower()
    if _PLAIN.fullmatch(value) and value.lower() not in _KEYWORDS:
        return value
    return one_line(json.dumps(value, ensure_ascii=False))
