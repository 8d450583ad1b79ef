"""Keeping what was said while a table was built, so that every later use of the table says it again."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

Message = tuple[str, int, str]
"""The logger's name, the level and the text."""

_inputs_logger = logging.getLogger("finetune.inputs")


class _Recorder(logging.Handler):
    def __init__(self, shown_from: int) -> None:
        super().__init__()
        self.messages: list[Message] = []
        self._shown_from = shown_from

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append((record.name, record.levelno, record.getMessage()))
        if record.levelno >= self._shown_from:
            logging.getLogger("finetune").handle(record)


@contextmanager
def recorded() -> Iterator[list[Message]]:
    """Collect this package's messages, even on a rank that shows none: the rank that builds may be any."""
    level, propagate = _inputs_logger.level, _inputs_logger.propagate
    recorder = _Recorder(shown_from=_inputs_logger.getEffectiveLevel())
    _inputs_logger.addHandler(recorder)
    _inputs_logger.setLevel(logging.INFO)
    _inputs_logger.propagate = False
    try:
        yield recorder.messages
    finally:
        _inputs_logger.removeHandler(recorder)
        _inputs_logger.setLevel(level)
        _inputs_logger.propagate = propagate


def repeat(messages: Sequence[Message], old_paths: Sequence[str], new_paths: Sequence[str]) -> None:
    """Log the messages again. The same content may since have been moved, so they get the files' present paths."""
    renamed = dict(zip(old_paths, new_paths, strict=True))
    paths = re.compile("|".join(map(re.escape, sorted(renamed, key=len, reverse=True))) or "(?!)")
    for name, level, text in messages:
        logging.getLogger(name).log(level, "%s", paths.sub(lambda found: renamed[found[0]], text))
