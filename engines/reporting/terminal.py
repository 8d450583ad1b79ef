"""Lines for whoever is watching."""

from contextlib import suppress
from typing import TextIO

from tqdm import tqdm


def say(line: str, file: TextIO) -> None:
    """It tears no progress bar, and never ends a run: Ctrl-C kills a `| tee` too, and a log's disk may be full."""
    with suppress(OSError):
        tqdm.write(line, file=file)
        file.flush()
