"""Tells the loss of another rank from this rank's own errors, in whichever library's collective it shows."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from engines.errors import RankLost

# gloo raises a plain RuntimeError, which DDP and autograd pass on as text.
_OF_GLOO = re.compile(r"gloo/transport|Gloo connectFullMesh failed")
_OF_NCCL = re.compile(r"ncclRemoteError|remote process exited|communicator was aborted|operation time", re.IGNORECASE)
_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)


def from_error(error: BaseException) -> RankLost:
    """For an error of a collective."""
    if _TIMEOUT.search(str(error)):
        return RankLost(
            "lost contact with another rank: it did not answer within --ddp_timeout. It is frozen, cut off, or slower "
            "than that."
        )
    detail = re.sub(r".*\[\S+:\d+\] ", "", str(error).partition("\n")[0]).partition(". ")[0].rstrip(". ")
    return RankLost(f"lost contact with another rank ({detail}). It failed or was killed; see its own output.")


@contextmanager
def explained(resume_point: Callable[[], tuple[Path, Path | None]] | None = None) -> Iterator[None]:
    """Raise `RankLost` in place of a library's error. `resume_point` gives the run's folder and newest checkpoint."""
    try:
        yield
    except Exception as error:
        lost = _cause_of(error)
        if lost is None or (lost is error and resume_point is None):
            raise
        if resume_point is None:
            raise RankLost(*lost.args) from error
        folder, checkpoint = resume_point()
        where = f"resumes from {checkpoint}" if checkpoint else "has no checkpoint yet, so it starts again"
        raise RankLost(f"{lost} The run {where}.", folder) from error


def _cause_of(error: BaseException | None) -> RankLost | None:
    """A library that cleans up after the first error may fail in some other way."""
    while error is not None:
        if isinstance(error, RankLost):
            return error
        if _is_of_a_collective(error):
            return from_error(error)
        error = error.__context__
    return None


def _is_of_a_collective(error: BaseException) -> bool:
    if not isinstance(error, RuntimeError) or not dist.is_initialized() or dist.get_world_size() == 1:
        return False
    if isinstance(error, dist.DistNetworkError | dist.DistStoreError):
        return True
    return bool(_OF_GLOO.search(str(error)) or (isinstance(error, dist.DistError) and _OF_NCCL.search(str(error))))
