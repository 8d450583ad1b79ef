"""A job's flags as run.json, the report and the trackers record them."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from engines.settings import JobRecord, Settings, as_record
from engines.system.urls import shown_word
from finetune.flags.argument_parser import all_options


def job_record(cls: type, values: Mapping[str, Any], given: Collection[str]) -> JobRecord:
    """`values` override the defaults of `cls`. `given` names those that were chosen for this run.

    A Hub token is not among them: it goes from the command line straight into the environment.
    """
    settings = as_record(Settings())
    defaults = {field.name: field.default for field in all_options(cls) if field.name not in settings}
    flags = {name: _shown(name, values.get(name, default)) for name, default in defaults.items()}
    changed = [name for name, default in defaults.items() if values.get(name, default) != default]
    return JobRecord(json.loads(json.dumps(flags)), changed, frozenset(given))


def _shown(name: str, value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_shown(name, item) for item in value]
    return shown_word(value, name) if isinstance(value, str) else value
