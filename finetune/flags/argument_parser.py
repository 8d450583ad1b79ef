"""Builds the argparse parser, and so the `--help`, of a dataclass of options."""

import argparse
import dataclasses
import inspect
import logging
import shutil
import textwrap
import typing
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, NoReturn

from engines.errors import UsageError
from engines.options import kinds_of, options_of
from finetune.flags.hf_trainer import RawValue

logger = logging.getLogger(__name__)

_COMMON_GROUP = "common flags"
_EPILOG = "Flags may be spelled with - or _. A boolean is --flag or --flag false."


def parser_for(
    cls: type, prog: str, trainer_flags: Iterable[str] = (), trainer_lists: Collection[str] = ()
) -> argparse.ArgumentParser:
    """Return a parser that gives the raw text of each flag on the command line, and nothing for the others.

    The help opens with the class's docstring, then its `examples` and `common_flags` if it has them. `trainer_flags`
    are accepted too, but left out of the help. Those in `trainer_lists` take several values.
    """
    parser = _Parser(
        prog=prog,
        usage="%(prog)s [--config run.yaml] [flags]",
        description=_description(cls),
        epilog=_EPILOG,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=40),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,
    )
    for title, fields in _groups(cls).items():
        group = parser.add_argument_group(title)
        for field in fields:
            shown, *hidden = _spellings(field.name, *field.metadata["aliases"])
            keywords = {"dest": field.name, **_argparse_keywords(*kinds_of(field.type))}
            if field.name == "dataset_name":
                keywords["action"] = _LastList
            group.add_argument(shown, help=_help(field), **keywords)
            if hidden:
                group.add_argument(*hidden, help=argparse.SUPPRESS, **keywords)
    general = parser.add_argument_group("general")
    general.add_argument("--config", metavar="FILE", help="A YAML file that sets any of these flags.")
    general.add_argument("-h", "--help", action="help", help="Show this help and exit.")
    general.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    for name in trainer_flags:
        keywords = {"dest": name, "action": _TrainerFlag, "help": argparse.SUPPRESS}
        nargs = "*" if name in trainer_lists else "?"
        general.add_argument(*_spellings(name), nargs=nargs, const="true", **keywords)
        general.add_argument(*_spellings(f"no_{name}"), nargs=0, const="false", **keywords)
    return parser


def all_options(cls: Any) -> Iterator[dataclasses.Field[Any]]:
    """Yield the options of the nested dataclasses, then the class's own."""
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(field.type):
            yield from all_options(field.type)
    yield from options_of(cls)


def shown_default(field: dataclasses.Field[Any]) -> str:
    """Return a default as the user would type it, or "" where the help text explains it."""
    if field.default is None or field.default == ():
        return ""
    return str(field.default).lower() if isinstance(field.default, bool) else str(field.default)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}.")


class _TrainerFlag(argparse.Action):
    """Stores a `RawValue`, so that a message can name the flag as it was spelled. `--no_flag` is `--flag false`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if values is None or values == []:
            values = self.const
        elif isinstance(values, list):
            values = " ".join(values)
        setattr(namespace, self.dest, RawValue(values, str(option_string)))


class _SwitchOrList(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, values or "true")


class _LastList(argparse.Action):
    """For a list whose flag, when it is repeated, overrides: scripts rely on that to replace a default of their own."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if getattr(namespace, self.dest, values) != values:
            logger.warning(
                "--%s is given more than once, and only the last counts. To mix several, list them after one flag.",
                self.dest,
            )
        setattr(namespace, self.dest, values)


def _description(cls: type) -> str:
    """argparse would rewrap the examples too, so it is told to wrap nothing here."""
    width = max(shutil.get_terminal_size().columns - 2, 20)
    paragraphs = [textwrap.fill(text, width) for text in inspect.cleandoc(cls.__doc__ or "").split("\n\n")]
    if examples := getattr(cls, "examples", ""):
        paragraphs.append("examples:\n" + textwrap.indent(textwrap.dedent(examples).strip(), "  "))
    return "\n\n".join(paragraphs)


def _groups(cls: type) -> dict[str, list[dataclasses.Field[Any]]]:
    fields = {field.name: field for field in all_options(cls)}
    groups = {_COMMON_GROUP: [fields.pop(name) for name in getattr(cls, "common_flags", ())]}
    for field in fields.values():
        groups.setdefault(field.metadata["group"], []).append(field)
    return groups


def _help(field: dataclasses.Field[Any]) -> str:
    text = field.metadata["help"]
    if default := shown_default(field):
        text += f" Default: {default}."
    return text.replace("%", "%%")


def _spellings(*names: str) -> list[str]:
    return list(dict.fromkeys(f"--{spelling}" for name in names for spelling in (name, name.replace("_", "-"))))


def _argparse_keywords(kind: Any, *other_kinds: Any) -> dict[str, Any]:
    if bool in other_kinds:
        return {"nargs": "*", "action": _SwitchOrList, "metavar": "NAME"}
    if kind is bool:
        return {"nargs": "?", "const": "true", "metavar": "BOOL"}
    if typing.get_origin(kind) is tuple:
        return {**_argparse_keywords(typing.get_args(kind)[0]), "nargs": "+", "action": "extend"}
    if typing.get_origin(kind) is Literal:
        return {"metavar": "{" + ",".join(typing.get_args(kind)) + "}"}
    return {"metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
