"""From a command line and a YAML file to a job's dataclasses."""

import dataclasses
import json
import logging
import re
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from engines.errors import UsageError
from engines.options import error_in, kinds_of, options_of
from finetune.flags import command_line, hf_trainer
from finetune.flags.argument_parser import all_options, parser_for
from finetune.flags.config_file import read_config_file
from finetune.flags.datasets import EntryOptions, respelled
from finetune.flags.hf_trainer import BOOLEANS, RawValue
from finetune.flags.mistakes import Mistakes
from finetune.flags.other_tools import convert_advice

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
_NULLS = ("", "null", "~")
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?(e[-+]?[0-9]+)?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class ParsedFlags:
    """The values that the user gave, on the command line or in `--config`. Defaults are not among them."""

    values: dict[str, Any]
    origins: dict[str, str]
    """Where each value came from, for error messages."""
    notes: list[str]
    """What became of the flags that were written for Hugging Face's Trainer."""
    argv: Sequence[str]
    prog: str

    def into(self, cls: type[T], defaults: Mapping[str, Any] | None = None) -> T:
        """Log the notes and build `cls`. The user's values override `defaults`, which override the class's own."""
        self.log_notes()
        command = command_line.repeat_command(self.values, self.argv, self.prog)
        return build(cls, {**(defaults or {}), **self.values}, self.origins, command)

    def has_alias(self, name: str, alias: str) -> bool:
        """Whether the user gave the flag `name` by that other name."""
        typed = [word.partition("=")[0].removeprefix("--") for word in self.argv if word.startswith("--")]
        key_in_config = self.origins.get(name, "").partition(" in ")[0]
        return alias in (spelling.replace("-", "_") for spelling in (*typed, key_in_config))

    def log_notes(self) -> None:
        for note in self.notes:
            logger.info("%s", note)


def parse(cls: type[T], argv: Sequence[str], *, prog: str) -> T:
    """Build `cls`: a dataclass whose fields are options, or dataclasses of options."""
    return read(cls, argv, prog=prog).into(cls)


def read(cls: type, argv: Sequence[str], *, prog: str) -> ParsedFlags:
    """Read the flags that `cls` declares. A flag on the command line overrides `--config`.

    One error lists every flag and key that is unknown, unsupported or has a wrong value.
    """
    fields = {field.name: field for field in all_options(cls)}
    trains = "learning_rate" in fields
    spellings = fields.keys() | {alias for field in fields.values() for alias in field.metadata["aliases"]}
    accepted = getattr(cls, "foreign_flags", hf_trainer.TRAINER)
    foreign = accepted.names - spellings if trains else set()
    words = [word for word in argv if not word.startswith("--local_rank=")]
    # Hugging Face's scripts take the config file as a bare first argument.
    if trains and words and words[0].endswith(_CONFIG_SUFFIXES) and "--config" not in words:
        words = name_positionals(words, "config")
    namespace, unknown = parser_for(cls, prog, foreign, accepted.lists).parse_known_args(words)
    mistakes = Mistakes(fields, prog, getattr(cls, "jobs_with", None))
    mistakes.unknown_words(unknown, words)
    flags = vars(namespace)
    flags.pop("local_rank", None)
    config = flags.pop("config", None)
    raw_values = _read_config(Path(config), fields, foreign, mistakes) if config else {}
    raw_values |= {name: raw if name in foreign else RawValue(raw, f"--{name}") for name, raw in flags.items()}
    notes: list[str] = []
    with mistakes.collecting():
        notes = hf_trainer.translate(raw_values, fields, accepted) if trains else []
    values = {}
    for name, (raw, origin) in raw_values.items():
        with mistakes.collecting():
            if name == "datasets":
                values[name] = _dataset_entries(raw, fields, origin, mistakes)
            else:
                values[name] = _checked(_convert(raw, fields[name], origin), fields[name])
    mistakes.raise_any()
    origins = {name: origin for name, (_, origin) in raw_values.items()}
    return ParsedFlags(values, origins, notes, argv, prog)


def name_positionals(argv: Sequence[str], *names: str) -> list[str]:
    """Put the flags `names` before the leading arguments: `MODEL a b` becomes `--model MODEL --files a b`."""
    named, rest = [], list(argv)
    for name in names:
        if not rest or rest[0].startswith("-"):
            break
        named += [f"--{name}", rest.pop(0)]
    return named + rest


def build(cls: Any, values: Mapping[str, Any], origins: Mapping[str, str], command: str | None = None) -> Any:
    """Build `cls` from values that were already read. Its `origins` and `command` fields, if any, are filled in."""
    keywords = {field.name: values[field.name] for field in options_of(cls) if field.name in values}
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(field.type):
            keywords[field.name] = build(field.type, values, origins, command)
        elif field.name == "origins":
            keywords["origins"] = {name: origins[name] for name in keywords if name in origins}
        elif field.name == "command":
            keywords["command"] = command
    return cls(**keywords)


def shared_with(cls: type, job: Any) -> dict[str, Any]:
    """Return the options of `job` that `cls` has too, where they differ from the job's defaults."""
    names = {field.name for field in options_of(cls)}
    defaults = {field.name: field.default for field in options_of(job) if field.name in names}
    return {name: getattr(job, name) for name, default in defaults.items() if getattr(job, name) != default}


def _read_config(
    path: Path, fields: Mapping[str, dataclasses.Field[Any]], foreign: Collection[str], mistakes: Mistakes
) -> dict[str, RawValue]:
    names = {name: name for name in foreign} | _names_by_spelling(fields)
    raw_values, content = {}, read_config_file(path)
    mistakes.way_out = convert_advice(path, content)
    for key, raw in content.items():
        name = names.get(key.replace("-", "_"))
        if name is None:
            mistakes.unknown_key(key, path)
        elif raw not in _NULLS:
            raw_values[name] = RawValue(raw, f"{key} in {path}")
    return raw_values


def _names_by_spelling(fields: Mapping[str, dataclasses.Field[Any]]) -> dict[str, str]:
    return {name: field.name for field in fields.values() for name in (field.name, *field.metadata["aliases"])}


def _dataset_entries(
    raw: Any, flags: Mapping[str, dataclasses.Field[Any]], origin: str, mistakes: Mistakes
) -> tuple[str, ...]:
    """Return each entry as a JSON object, with the flags' own names and types. null stands for a flag's default."""
    fields = {**flags, **{field.name: field for field in options_of(EntryOptions)}}
    names, entries = _names_by_spelling(fields), []
    for number, entry in enumerate(raw if isinstance(raw, list) else [raw], 1):
        where, values = f"entry {number} of {origin}", {}
        with mistakes.collecting():
            for key, value in respelled(entry, where, fields).items():
                if (name := names.get(key)) is None:
                    mistakes.unknown_key(key, where, fields)
                    continue
                with mistakes.collecting():
                    values[name] = None if value in _NULLS else _convert(value, fields[name], f"{key} in {where}")
        entries.append(json.dumps(values, ensure_ascii=False))
    return tuple(entries)


def _convert(raw: Any, field: dataclasses.Field[Any], origin: str) -> Any:
    kind, *other_kinds = kinds_of(field.type)
    if typing.get_origin(kind) is tuple:
        items = raw if isinstance(raw, list) else [raw]
        if bool in other_kinds and len(items) == 1 and isinstance(items[0], str) and items[0].lower() in BOOLEANS:
            return _scalar(items[0], bool, origin)
        return tuple(_scalar(item, typing.get_args(kind)[0], origin) for item in items)
    if field.name.endswith(("_kwargs", "rope_scaling")) and isinstance(raw, dict):
        return json.dumps(_as_json(raw), ensure_ascii=False)
    if kind is int and float in other_kinds and not str(raw).strip().lstrip("+-").isdecimal():
        kind = float
    return _scalar(raw, kind, origin)


def _checked(value: Any, field: dataclasses.Field[Any]) -> Any:
    """Refuse what the dataclass would refuse one at a time.

    It decides if letter case matters, and may say which of several numbers is wrong.
    """
    if isinstance(value, tuple) and not all(isinstance(item, str) for item in value):
        return value
    if (error := error_in(value, field)) and (not isinstance(value, str) or error_in(value.lower(), field)):
        raise UsageError(error)
    return value


def _as_json(raw: Any) -> Any:
    """A config file's scalars are all text. In a mapping of keywords, convert those that spell a JSON value."""
    if isinstance(raw, dict):
        return {name: _as_json(item) for name, item in raw.items()}
    if isinstance(raw, list):
        return [_as_json(item) for item in raw]
    return json.loads(raw.lower()) if _JSON_SCALAR.fullmatch(raw) else raw


def _scalar(raw: Any, kind: Any, origin: str) -> Any:
    if not isinstance(raw, str):
        raise UsageError(f"{origin} takes a single value, not {raw!r:.200}.")
    try:
        if kind is bool:
            return BOOLEANS[raw.lower()]
        return kind(raw) if kind in (int, float) else raw
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UsageError(f"{origin} must be {wanted}, not {raw!r:.200}.") from None
