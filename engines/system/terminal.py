"""Lines for whoever is watching."""

import re
import sys
from contextlib import suppress
from typing import TextIO

from tqdm import tqdm

# Control characters but for the tab and the line feed, and those that reverse the direction of the text after them.
_ACTED_ON = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(line: str, file: TextIO) -> None:
    """It tears no progress bar, and never ends a run: Ctrl-C kills a `| tee` too, and a log's disk may be full."""
    with suppress(OSError):
        tqdm.write(printable(line, file), file=file)
        file.flush()


def printable(text: str, file: TextIO | None = None) -> str:
    """`text` with Python's escapes for what a terminal would act on, and for what the file, or stdout, cannot encode.

    Labels, column names and file names come from users' data, and must not move the cursor or set the clipboard.
    """
    encoding = getattr(file or sys.stdout, "encoding", None) or "utf-8"
    escaped = _ACTED_ON.sub(lambda found: ascii(found[0])[1:-1], text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)
