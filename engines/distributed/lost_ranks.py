"""Distinguishes the loss of another rank from this rank's own errors, whichever library's collective reports it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from engines.errors import RankLost

# gloo raises a plain RuntimeError, which DDP and autograd pass on as text.
_GLOO_ERROR = re.compile(r"gloo/transport|Gloo connectFullMesh failed")
_NCCL_ERROR = re.compile(
    r"ncclRemoteError|remote process exited|communicator was aborted|operation time", re.IGNORECASE
)
_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)


def from_error(error: BaseException) -> RankLost:
    """Build the `RankLost` for the error of a collective."""
    if _TIMEOUT.search(str(error)):
        return RankLost(
            "lost contact with another rank: it did not answer within --ddp_timeout. It is frozen, cut off, or slower "
            "than that."
        )
    detail = re.sub(r".*\[\S+:\d+\] ", "", str(error).partition("\n")[0]).partition(". ")[0].rstrip(". ")
    return RankLost(f"lost contact with another rank ({detail}). It failed or was killed; see its own output.")


@contextmanager
def explained(resume_point: Callable[[], tuple[Path, Path | None]] | None = None) -> Iterator[None]:
    """Raise `RankLost` in place of a library's error. `resume_point` returns the run's folder and newest checkpoint."""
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
    """Search the exception chain for a lost rank, since a library's cleanup may fail with a different error."""
    while error is not None:
        if isinstance(error, RankLost):
            return error
        if _is_collective_error(error):
            return from_error(error)
        error = error.__context__
    return None


def _is_collective_error(error: BaseException) -> bool:
    if not isinstance(error, RuntimeError) or not dist.is_initialized() or dist.get_world_size() == 1:
        return False
    if isinstance(error, dist.DistNetworkError | dist.DistStoreError):
        return True
    return bool(
        _GLOO_ERROR.search(str(error)) or (isinstance(error, dist.DistError) and _NCCL_ERROR.search(str(error)))
    )
