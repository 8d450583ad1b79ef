"""What the flags for chat templates have in common between jobs."""

from typing import Any

from engines.errors import UsageError
from engines.system.nesting import load_json

_KWARGS = """'{"enable_thinking": false}'"""

TEMPLATE_KWARGS_HELP = (
    f"Variables for the template, as JSON: {_KWARGS}. A row's own override these. Default: those that the model "
    "was trained with, if any."
)


def parse_template_kwargs(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        kwargs = load_json(text)
    except ValueError:
        kwargs = None
    if not isinstance(kwargs, dict):
        raise UsageError(f"--chat_template_kwargs must be a JSON object, such as {_KWARGS}, not {text[:80]!r}.")
    return kwargs
