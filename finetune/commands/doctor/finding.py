"""What one check found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A fault stops the jobs from training. A warning stops only some ways to train."""

    subject: str
    verdict: Literal["ok", "warning", "fault"]
    seen: str
    fix: str = ""
