"""From a command line and a YAML file to a job's dataclasses."""

import argparse
import dataclasses
import difflib
import json
import logging
import re
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

from engines.errors import UsageError
from engines.options import kinds_of, options_of
from finetune.flags import command_line, hf_trainer
from finetune.flags.config_file import read_config_file
from finetune.flags.hf_trainer import BOOLEANS, Typed, translate


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}.")


class _TrainersFlag(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        words = values if isinstance(values, list) else [] if values is None else [values]
        setattr(namespace, self.dest, Typed(" ".join(words) if words else self.const, str(option_string)))


class _SwitchOrList(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, values or "true")


def parser_for(options: Iterable[dataclasses.Field[Any]], prog: str, description: str | None) -> _Parser:
    """It gives the text of each flag that was typed, and nothing for the others."""
    parser = _Parser(
        prog=prog,
        usage="%(prog)s [--config run.yaml] [flags]",
        description=description,
        epilog="Flags may be spelled with - or _. A boolean is --flag or --flag false.",
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=40),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file that sets any of these flags.")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    groups: dict[str, Any] = {}
    for field in options:
        title = field.metadata["group"]
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        default = shown_default(field)
        text = field.metadata["help"] + (f" Default: {default}." if default else "")
        shown, *hidden = _spellings(field.name, *field.metadata["aliases"])
        shape = {"dest": field.name, **_shape(*kinds_of(field.type))}
        groups[title].add_argument(shown, help=text.replace("%", "%%"), **shape)
        if hidden:
            parser.add_argument(*hidden, help=argparse.SUPPRESS, **shape)
    return parser


def add_trainers_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Left out of the help. Each gives a `Typed`, and `--no_flag` is `--flag false`."""
    for name in names:
        shape: dict[str, Any] = {"dest": name, "action": _TrainersFlag, "help": argparse.SUPPRESS}
        parser.add_argument(*_spellings(name), nargs="*" if name in hf_trainer.LISTS else "?", const="true", **shape)
        parser.add_argument(*_spellings(f"no_{name}"), nargs=0, const="false", **shape)


def _spellings(*names: str) -> list[str]:
    return list(dict.fromkeys(f"--{spelling}" for name in names for spelling in (name, name.replace("_", "-"))))


def shown_default(field: dataclasses.Field[Any]) -> str:
    """A default as the user would type it; empty where the help explains it instead."""
    if field.default is None or field.default == ():
        return ""
    return str(field.default).lower() if isinstance(field.default, bool) else str(field.default)


def _shape(kind: Any, *other_kinds: Any) -> dict[str, Any]:
    if bool in other_kinds:
        return {"nargs": "*", "action": _SwitchOrList, "metavar": "NAME"}
    if kind is bool:
        return {"nargs": "?", "const": "true", "metavar": "BOOL"}
    if typing.get_origin(kind) is tuple:
        return {**_shape(typing.get_args(kind)[0]), "nargs": "+", "action": "extend"}
    if typing.get_origin(kind) is Literal:
        return {"metavar": "{" + ",".join(typing.get_args(kind)) + "}"}
    return {"metavar": {int: "N", float: "X"}.get(kind, "TEXT")}


logger = logging.getLogger(__name__)

Job = TypeVar("Job")

_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?(e[-+]?[0-9]+)?", re.IGNORECASE | re.ASCII)


class Given(NamedTuple):
    values: dict[str, Any]
    origins: dict[str, str]
    notes: list[str]
    """What became of the flags that were written for Hugging Face's Trainer."""


def parse(job: type[Job], argv: Sequence[str], *, prog: str, defaults: Mapping[str, Any] | None = None) -> Job:
    """Build `job`: a dataclass whose fields are options, or dataclasses of options.

    A flag wins over `--config`, which wins over `defaults`. A dataclass with an `origins` field is told where each
    value that the user gave came from.
    """
    values, origins, notes = given(job, argv, prog=prog)
    for note in notes:
        logger.info("%s", note)
    return build(job, {**(defaults or {}), **values}, origins, command_line.repetition(values, argv, prog))


def given(job: type, argv: Sequence[str], *, prog: str) -> Given:
    """The values that the user gave, and where each came from."""
    fields = {field.name: field for field in all_options(job)}
    trains = "learning_rate" in fields
    spellings = fields.keys() | {alias for field in fields.values() for alias in field.metadata["aliases"]}
    foreign = hf_trainer.NAMES - spellings if trains else set()
    words = [word for word in argv if not word.startswith("--local_rank=")]
    if trains and len(words) == 1 and not words[0].startswith("-") and words[0].endswith((".json", ".yaml", ".yml")):
        words.insert(0, "--config")
    parser = parser_for(fields.values(), prog, job.__doc__)
    add_trainers_flags(parser, foreign)
    namespace, unknown = parser.parse_known_args(words)
    if unknown:
        raise UsageError(_complaint(unknown[0], fields, prog))
    flags = vars(namespace)
    flags.pop("local_rank", None)
    config = flags.pop("config", None)
    typed = _read_config(Path(config), fields, foreign) if config else {}
    typed |= {name: raw if name in foreign else Typed(raw, f"--{name}") for name, raw in flags.items()}
    notes = translate(typed, fields) if trains else []
    values = {name: _convert(raw, fields[name], origin) for name, (raw, origin) in typed.items()}
    return Given(values, {name: origin for name, (_, origin) in typed.items()}, notes)


def build(cls: Any, values: Mapping[str, Any], origins: Mapping[str, str], command: str | None = None) -> Any:
    """From values that are already read. The other options keep their defaults."""
    keywords = {field.name: values[field.name] for field in options_of(cls) if field.name in values}
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(field.type):
            keywords[field.name] = build(field.type, values, origins, command)
        elif field.name == "origins":
            keywords["origins"] = {name: origins[name] for name in keywords if name in origins}
        elif field.name == "command":
            keywords["command"] = command
    return cls(**keywords)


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


def _complaint(word: str, own: Collection[str], prog: str) -> str:
    if not word.startswith("-"):
        return f"{word!r} belongs to no flag. See `{prog} --help`."
    flag = word.partition("=")[0]
    return f"unknown flag {flag}.{_suggestion(flag, own, '--') or f' See `{prog} --help`.'}"


def _read_config(
    path: Path, fields: Mapping[str, dataclasses.Field[Any]], foreign: Collection[str]
) -> dict[str, Typed]:
    names = {name: name for name in foreign}
    names |= {name: field.name for field in fields.values() for name in (field.name, *field.metadata["aliases"])}
    typed = {}
    for key, raw in read_config_file(path).items():
        name = names.get(key.replace("-", "_"))
        if name is None:
            raise UsageError(f"{path}: unknown setting {key!r:.200}.{_suggestion(key, fields, '')}")
        if raw not in ("", "null", "~"):
            typed[name] = Typed(raw, f"{key} in {path}")
    return typed


def _convert(raw: Any, field: dataclasses.Field[Any], origin: str) -> Any:
    kind, *other_kinds = kinds_of(field.type)
    if typing.get_origin(kind) is tuple:
        items = raw if isinstance(raw, list) else [raw]
        if bool in other_kinds and len(items) == 1 and isinstance(items[0], str) and items[0].lower() in BOOLEANS:
            return _scalar(items[0], bool, origin)
        return tuple(_scalar(item, typing.get_args(kind)[0], origin) for item in items)
    if field.name.endswith("_kwargs") and isinstance(raw, dict):
        return json.dumps(_as_json(raw), ensure_ascii=False)
    return _scalar(raw, kind, origin)


def _as_json(raw: Any) -> Any:
    """A config file's scalars are all text. In a mapping of keywords, those that spell a JSON value are that value."""
    if isinstance(raw, dict):
        return {name: _as_json(item) for name, item in raw.items()}
    if isinstance(raw, list):
        return [_as_json(item) for item in raw]
    return json.loads(raw.lower()) if _JSON_SCALAR.fullmatch(raw) else raw


def _scalar(raw: Any, kind: Any, origin: str) -> Any:
    if not isinstance(raw, str):
        raise UsageError(f"{origin} takes a single value, not {raw!r:.200}.")
    try:
        return BOOLEANS[raw.lower()] if kind is bool else kind(raw) if kind in (int, float) else raw
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UsageError(f"{origin} must be {wanted}, not {raw!r:.200}.") from None


def _suggestion(name: str, known: Collection[str], prefix: str) -> str:
    close = difflib.get_close_matches(name.lstrip("-").replace("-", "_"), known, n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""
