"""Turns a model's own refusal of its inputs into a `UsageError`."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from engines.errors import UsageError


class ModelErrors:
    """Explains the errors of a transformers model. For None, it does nothing.

    A failure of the probe model is not enough to refuse a model, since the fault may be the copy's. So a run starts,
    and is refused when the real model fails in the same way.
    """

    def __init__(self, model: Any = None) -> None:
        self._name = None if model is None else type(model).__name__
        self.probe_error: str | None = None
        """The `repr` of the error that the probe model raised, given only token ids."""

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            if repr(error) == self.probe_error:
                raise UsageError(
                    f"{self._name} cannot run on text alone ({type(error).__name__}: {cause}). If it needs other "
                    "inputs, such as images, train it from Python with a collator that supplies them."
                ) from error
            if self._name is not None and _is_input_check(error):
                raise UsageError(f"{self._name} rejects its inputs: {cause}.") from error
            raise


def _is_input_check(error: Exception) -> bool:
    """Whether it is a ValueError from the code of one of transformers' own architectures."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return type(error) is ValueError and frame.f_globals.get("__name__", "").startswith("transformers.models.")
