"""Runs a command: sets up logging, decides which rank reports an error, and returns the exit status."""

import atexit
import gc
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

from engines.distributed import launch
from engines.errors import RankLost, RanksNotConnected, TrainingFailed, TrainingStopped, UsageError
from engines.system.terminal import say
from engines.system.urls import shown_command
from finetune.console import logs

Main = Callable[[Sequence[str]], None]

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")
_HUB_TOKEN_FLAG = re.compile("--(hub[-_]|use[-_]auth[-_])?token")
_JOIN_SECONDS = 120
_BARRIER_SECONDS = 20
_COLLECTIONS_BETWEEN_FULL_ONES = 1000


def run(main: Main, argv: Sequence[str]) -> int:
    """Run a command and return its exit status. An error that the user can act on is one message, with no traceback."""
    logs.set_up(verbose=bool(os.environ.get("FINETUNE_VERBOSE")))
    if _HUGE_PAGES.exists():
        # torch reads this once, so it is set before the import. It spares a CPU step a million page faults.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    _spare_full_garbage_collections()
    # Ctrl-C ends the deepspeed launcher before the run has saved, so its command is read while it is still there.
    command = launch.launch_command()
    try:
        main(argv)
    except UsageError as error:
        return _report(f"error: {error}", 2)
    except RanksNotConnected as error:
        say(f"rank {launch.launched_rank()}: error: {error}", sys.stderr)
        return 1
    except RankLost as error:
        return _report_lost_rank(error, command)
    except TrainingFailed as error:
        return _report(f"error: {error}", 1)
    except TrainingStopped as stop:
        return _report(f"{stop} To resume:\n  {_resume_command(command, stop.output_dir)}", 128 + stop.signal)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader of the output, such as `head`, closed the pipe.
        return 128 + signal.SIGPIPE
    except (MemoryError, OSError, RuntimeError) as error:
        if not _report_out_of_memory(error):
            raise
        return 1
    finally:
        _drop_unwritable_output()
    return 0


def _spare_full_garbage_collections() -> None:
    """Each walks through all the libraries' objects, which would add seconds to the imports and to the exit."""
    gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_BETWEEN_FULL_ONES)
    atexit.register(gc.freeze)


def _report_lost_rank(error: RankLost, command: list[str]) -> int:
    """Rank 0 may be the one that is lost, so each rank reports for itself and does not wait."""
    from engines.distributed import world

    rank = launch.launched_rank()
    prefix = f"rank {rank}: " if rank else ""
    say(f"{prefix}error: {error} To resume:\n  {_resume_command(command, error.output_dir)}", sys.stderr)
    world.abandon_peers()
    return 1


def _report_out_of_memory(error: Exception) -> bool:
    """Return whether memory was the cause. Only this rank may have failed, so it reports at once."""
    if "torch" not in sys.modules or os.environ.get("FINETUNE_VERBOSE"):
        return False
    from engines.distributed import world
    from engines.trainer import out_of_memory

    if not out_of_memory.is_cause_of(error):
        return False
    info = launch.rank_info()
    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    where = f" on rank {info.rank}" if info.size > 1 else ""
    say("\n".join([f"error: out of memory{where} ({cause:.300}).", *getattr(error, "__notes__", ())]), sys.stderr)
    world.abandon_peers()
    return True


def _drop_unwritable_output() -> None:
    """Python would try again as it exits, complain, and change the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _report(message: str, status: int) -> int:
    """Rank 0 reports for all. The others wait for it, since a launcher kills every rank as soon as one exits."""
    info = launch.rank_info()
    if info.rank == 0:
        say(message, sys.stderr)
    if info.size > 1:
        if not _all_ranks_end_too() and info.rank > 0:
            say(f"rank {info.rank}: {message}", sys.stderr)
        # This rank's status must be its own, not the result of the launcher's SIGTERM after a peer exited first.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return status


def _all_ranks_end_too() -> bool:
    from engines.distributed import world

    try:
        return world.launched(_JOIN_SECONDS).all_arrive(_BARRIER_SECONDS)
    except (RuntimeError, UsageError):
        return False


def _without_hub_tokens(words: list[str]) -> list[str]:
    """The message ends up in a job's log. Without the flag, the token is the one of HF_TOKEN or of the login."""
    return [
        word
        for previous, word in pairwise(["", *words])
        if not _HUB_TOKEN_FLAG.fullmatch(word.partition("=")[0])
        and (word.startswith("--") or not _HUB_TOKEN_FLAG.fullmatch(previous))
    ]


def _resume_command(words: list[str], output_dir: Path | None) -> str:
    words = _without_hub_tokens(words)
    if output_dir is None:
        # Nothing was written, so the run starts again where it started this time.
        return shown_command(words)
    # The last of a repeated flag wins, so one that is there with another value need not be found and removed.
    given = dict(pairwise(words))
    if "--output_dir" not in given or Path(given["--output_dir"]).resolve() != output_dir.resolve():
        words = [*words, "--output_dir", str(output_dir)]
    if given.get("--resume_from_checkpoint") != "auto":
        words = [*words, "--resume_from_checkpoint", "auto"]
    return shown_command(words)
