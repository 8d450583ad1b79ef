"""The result of one check."""

from typing import Literal, NamedTuple


class CheckResult(NamedTuple):
    """An error stops every job from training. A warning stops only some ways to train."""

    subject: str
    status: Literal["ok", "warning", "error"]
    detail: str
    fix: str = ""
