"""A command's life: its messages, its ranks' agreement on errors, and its exit status."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence

from engines.errors import TrainingFailed, TrainingStopped, UsageError
from finetune import console

logger = logging.getLogger(__name__)

Main = Callable[[Sequence[str]], None]


def run(main: Main, argv: Sequence[str]) -> int:
    """Run a command, and give its exit status. An error that the user can act on is one message, with no traceback."""
    console.set_up(verbose=bool(os.environ.get("FINETUNE_VERBOSE")))
    try:
        main(argv)
    except UsageError as error:
        return _report(f"error: {error}", 2)
    except TrainingFailed as error:
        return _report(f"error: {error}", 1)
    except TrainingStopped as stop:
        return _report(f"{stop}", 128 + stop.signal)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Whoever read the output, such as `head`, has had enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def _report(message: str, status: int) -> int:
    print(message, file=sys.stderr, flush=True)
    return status
