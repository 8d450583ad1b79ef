"""Safe printing to a terminal or a log."""

import re
import sys
from contextlib import suppress
from typing import TextIO

from tqdm import tqdm

# Control characters other than tab and line feed, and Unicode's overrides of the text direction.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(line: str, file: TextIO) -> None:
    """Print a line without breaking a progress bar.

    A failed write never ends the run: Ctrl-C also kills a `| tee`, and a log's disk may be full.
    """
    with suppress(OSError):
        tqdm.write(printable(line, file), file=file)
        file.flush()


def printable(text: str, file: TextIO | None = None) -> str:
    """Escape the control characters in `text`, and the characters that `file` (by default stdout) cannot encode.

    Labels, column names and file names come from users' data, and must not move the cursor or set the clipboard.
    """
    encoding = getattr(file or sys.stdout, "encoding", None) or "utf-8"
    escaped = _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)
