"""Which head a model was saved with, as far as its config says. The table of jobs uses this, so it imports no torch."""

from collections.abc import Iterable
from typing import Any

from engines.errors import UsageError


class WrongModel(UsageError):
    """The model does not suit the job or the command. From its config, the table of jobs names the one it suits."""

    def __init__(self, message: str, config: Any = None) -> None:
        super().__init__(message)
        self.config = config


def names_head(architectures: Iterable[str] | None, class_suffix: str) -> bool:
    """Whether one of a config's `architectures` is a class that `AutoModelFor<class_suffix>` builds."""
    # XLNet's class for questions ends in "Simple".
    return any(f"For{class_suffix}" in name for name in architectures or ())
