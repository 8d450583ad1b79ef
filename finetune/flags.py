"""From a command line and a YAML file to a job's dataclasses."""

import argparse
import dataclasses
import difflib
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

import yaml

from engines.errors import UsageError
from engines.options import kinds_of, options_of

Job = TypeVar("Job")

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}.")


def parse(job: type[Job], argv: Sequence[str], *, prog: str, defaults: Mapping[str, Any] | None = None) -> Job:
    """Build `job`: a dataclass whose fields are options, or dataclasses of options.

    A flag wins over `--config`, which wins over `defaults`. A dataclass with an `origins` field is told where each
    value that the user gave came from.
    """
    values, origins = given(job, argv, prog=prog)
    return build(job, {**(defaults or {}), **values}, origins)


def given(job: type, argv: Sequence[str], *, prog: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The values that the user gave, and where each came from."""
    fields = {field.name: field for field in all_options(job)}
    namespace, unknown = _parser(job, prog).parse_known_args(argv)
    if unknown:
        name = unknown[0].split("=")[0]
        if not name.startswith("-"):
            raise UsageError(f"{name!r} belongs to no flag. See `{prog} --help`.")
        raise UsageError(f"unknown flag {name}.{_suggestion(name, fields, '--') or f' See `{prog} --help`.'}")
    flags = vars(namespace)
    flags.pop("local_rank", None)
    config = flags.pop("config", None)
    values = _read_config(Path(config), fields) if config else {}
    origins = {name: f"{name} in {config}" for name in values}
    for name, raw in flags.items():
        origins[name] = f"--{name}"
        values[name] = _convert(raw, fields[name], origins[name])
    return values, origins


def all_options(job: Any) -> Iterator[dataclasses.Field[Any]]:
    """The options of a job's parts, then its own."""
    for field in dataclasses.fields(job):
        if dataclasses.is_dataclass(field.type):
            yield from all_options(field.type)
    yield from options_of(job)


def shared_with(cls: type, job: Any) -> dict[str, Any]:
    """The values of a job's own flags that `cls` has too, where they differ from the job's defaults."""
    names = {field.name for field in options_of(cls)}
    mine = {field.name: field.default for field in options_of(job) if field.name in names}
    return {name: getattr(job, name) for name, default in mine.items() if getattr(job, name) != default}


def shown_default(field: dataclasses.Field[Any]) -> str:
    """A default as the user would type it; empty where the help explains it instead."""
    if field.default is None or field.default == ():
        return ""
    return str(field.default).lower() if isinstance(field.default, bool) else str(field.default)


def _parser(job: type, prog: str) -> _Parser:
    parser = _Parser(
        prog=prog,
        usage="%(prog)s [--config run.yaml] [flags]",
        description=job.__doc__,
        epilog="Flags may be spelled with - or _. A boolean is --flag or --flag false.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file that sets any of these flags.")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    groups: dict[str, Any] = {}
    for field in all_options(job):
        title = field.metadata["group"]
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        default = shown_default(field)
        text = field.metadata["help"] + (f" Default: {default}." if default else "")
        names = [field.name, *field.metadata["aliases"]]
        spellings = dict.fromkeys(f"--{spelling}" for name in names for spelling in (name, name.replace("_", "-")))
        shown, *hidden = spellings
        shape = {"dest": field.name, **_shape(kinds_of(field.type)[0])}
        groups[title].add_argument(shown, help=text.replace("%", "%%"), **shape)
        if hidden:
            parser.add_argument(*hidden, help=argparse.SUPPRESS, **shape)
    return parser


def _shape(kind: Any) -> dict[str, Any]:
    if kind is bool:
        return {"nargs": "?", "const": "true", "metavar": "BOOL"}
    if typing.get_origin(kind) is tuple:
        return {**_shape(typing.get_args(kind)[0]), "nargs": "+", "action": "extend"}
    if typing.get_origin(kind) is Literal:
        return {"metavar": "{" + ",".join(typing.get_args(kind)) + "}"}
    return {"metavar": {int: "N", float: "X"}.get(kind, "TEXT")}


def _read_config(path: Path, fields: Mapping[str, dataclasses.Field[Any]]) -> dict[str, Any]:
    try:
        # Every scalar stays text and is read as a flag's would be; YAML's own rules make "1e-5" text and "no" false.
        content = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}
    except OSError as error:
        raise UsageError(f"--config {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold `flag_name: value` lines.")
    by_spelling = {name: field for field in fields.values() for name in (field.name, *field.metadata["aliases"])}
    values = {}
    for key, raw in content.items():
        field = by_spelling.get(key.replace("-", "_"))
        if field is None:
            raise UsageError(f"{path}: unknown setting {key!r}.{_suggestion(key, fields, '')}")
        if raw not in ("", "null", "~"):
            values[field.name] = _convert(raw, field, f"{key} in {path}")
    return values


def _convert(raw: Any, field: dataclasses.Field[Any], origin: str) -> Any:
    kind = kinds_of(field.type)[0]
    if typing.get_origin(kind) is tuple:
        items = raw if isinstance(raw, list) else [raw]
        return tuple(_scalar(item, typing.get_args(kind)[0], origin) for item in items)
    return _scalar(raw, kind, origin)


def _scalar(raw: Any, kind: Any, origin: str) -> Any:
    if not isinstance(raw, str):
        raise UsageError(f"{origin} takes a single value, not {raw!r}.")
    try:
        return _BOOLEANS[raw.lower()] if kind is bool else kind(raw) if kind in (int, float) else raw
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UsageError(f"{origin} must be {wanted}, not {raw!r}.") from None


def _suggestion(name: str, known: Mapping[str, Any], prefix: str) -> str:
    close = difflib.get_close_matches(name.lstrip("-").replace("-", "_"), known, n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def build(cls: Any, values: Mapping[str, Any], origins: Mapping[str, str]) -> Any:
    """From values that are already read. The other options keep their defaults."""
    keywords = {field.name: values[field.name] for field in options_of(cls) if field.name in values}
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(field.type):
            keywords[field.name] = build(field.type, values, origins)
        elif field.name == "origins":
            keywords["origins"] = {name: origins[name] for name in keywords if name in origins}
    return cls(**keywords)
