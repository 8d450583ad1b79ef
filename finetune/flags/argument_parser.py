"""A job's options as an argparse parser, which also gives its `--help`."""

import argparse
import dataclasses
import typing
from collections.abc import Iterable
from typing import Any, Literal, NoReturn

from engines.errors import UsageError
from engines.options import kinds_of
from finetune.flags import trainer_flags
from finetune.flags.hf_trainer import Typed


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
        parser.add_argument(*_spellings(name), nargs="*" if name in trainer_flags.LISTS else "?", const="true", **shape)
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
