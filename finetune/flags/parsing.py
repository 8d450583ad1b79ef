"""From a command line and a YAML file to a job's dataclasses."""

import dataclasses
import difflib
import json
import logging
import re
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from engines.errors import UsageError
from engines.options import kinds_of, options_of
from finetune.flags import command_line, trainer_flags
from finetune.flags.argument_parser import add_trainers_flags, parser_for
from finetune.flags.config_file import read_config_file
from finetune.flags.hf_trainer import BOOLEANS, Typed, translate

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
    foreign = trainer_flags.NAMES - spellings if trains else set()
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
