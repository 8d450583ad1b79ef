"""Locks a run's output folder, after checking that no job uses it, no other run fills it, and all ranks can write."""

import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from engines.distributed.world import World
from engines.errors import UsageError
from engines.settings import Settings
from engines.storage.run_folder import RESULTS_FILE, STATUS_FILE, RunFolder, new_folder
from engines.system import atomic

logger = logging.getLogger(__name__)

_LOCK_FILE = ".lock"
_SHARING_SECONDS = 30
_held_here: set[Path] = set()


@contextmanager
def lock_run_folder(settings: Settings, world: World, *, trains: bool = True) -> Iterator[RunFolder]:
    """Collective. Create and lock the output folder for the duration of a run."""
    with ExitStack() as held:
        name, replaces = None, False
        with world.together():
            if world.is_main:
                try:
                    path = held.enter_context(_created(settings))
                    held.enter_context(_locked(path))
                except OSError as error:
                    raise UsageError(f"--output_dir {settings.output_dir or 'checkpoints'}: {error}.") from error
                if settings.resume_from_checkpoint == "auto":
                    _set_damaged_status_aside(RunFolder(path, world))
                replaces = _must_replace(RunFolder(path, world), settings, trains)
                atomic.sweep(path)
                name = str(path)
        run = RunFolder(Path(world.gather(name)[0]), world, replaces_another=replaces)
        _check_shared(run)
        yield run


def _set_damaged_status_aside(run: RunFolder) -> None:
    """Move a damaged run.json aside if there are checkpoints, which hold all that a resume needs.

    Without any checkpoint, the file may belong to another program.
    """
    if not any(run.path.glob("checkpoint-*/checkpoint.json")):
        return
    with suppress(UsageError):
        status = run.read_json(STATUS_FILE)
        if status is None or (isinstance(status, dict) and status.keys() >= {"identity", "settings"}):
            return
    logger.warning("%s is damaged, so the run continues from its checkpoints.", run.path / STATUS_FILE)
    run.set_aside([run.path / STATUS_FILE])


def _must_replace(run: RunFolder, settings: Settings, trains: bool) -> bool:
    """Return whether the folder holds a run or a model that this run does not continue.

    That is an error without --overwrite_output_dir.
    """
    history = [run.metrics.path] if run.metrics.path.exists() and run.metrics.path.stat().st_size else []
    status = run.read_json(STATUS_FILE)
    record = status if isinstance(status, dict) and "identity" in status else {}
    names = [RESULTS_FILE, "config.json"]
    if not record:
        names.append(STATUS_FILE)
    others = [run.path / name for name in names if (run.path / name).exists()]
    found = [*map(run.checkpoint, run.checkpoint_steps()), *run.weights(), *history, *others]
    is_ours = bool(record) or (status is None and any(run.path.glob("checkpoint-*/checkpoint.json")))
    if not found or (is_ours and _continues(run, settings.resume_from_checkpoint, record.get("branched_from"))):
        return False
    if not settings.overwrite_output_dir:
        advice = ", or continue that run with --resume_from_checkpoint auto" if is_ours and trains else ""
        raise UsageError(f"{run.path} holds another run ({found[0].name}). Choose another --output_dir{advice}.")
    return True


def _continues(run: RunFolder, resume: str | None, branched_from: str | None) -> bool:
    if resume in (None, "auto"):
        return resume == "auto"
    checkpoint = Path(str(resume)).resolve()
    is_the_same_branch = str(checkpoint) == branched_from and not (run.checkpoint_steps() or run.weights())
    return checkpoint.parent == run.path.resolve() or is_the_same_branch


@contextmanager
def _created(settings: Settings) -> Iterator[Path]:
    """Yield the output folder. If it is created here, and the run ends before writing anything, it is removed."""
    resumed = Path(settings.resume_from_checkpoint or "")
    if settings.output_dir is not None:
        path = Path(settings.output_dir)
    elif settings.resume_from_checkpoint and (resumed.parent / STATUS_FILE).exists():
        path = resumed.parent
    else:
        path = new_folder(Path("checkpoints"), time.strftime("run-%Y%m%d-%H%M%S"))
    is_new = settings.output_dir is None or not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    finally:
        if is_new and path.is_dir() and not any(path.iterdir()):
            path.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a POSIX lock: the kernel releases it when the process dies, and forked workers do not inherit it."""
    path = folder.resolve() / _LOCK_FILE
    busy = f"{folder} is in use by a live job%s. Wait for it to end, or choose another --output_dir."
    # A POSIX lock does not exclude the process that holds it.
    if path in _held_here:
        raise UsageError(busy % " in this process")
    with path.open("a+") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder removes the file, perhaps after it was opened here.
            if not path.exists() or not os.path.samestat(path.stat(), os.fstat(file.fileno())):
                raise UsageError(busy % "")
        except (BlockingIOError, PermissionError):
            raise UsageError(busy % f" ({path.read_text().strip()})") from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            logger.warning("%s is on a file system with no locks: a second job there would go unnoticed.", folder)
        file.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
        _held_here.add(path)
        try:
            yield
        finally:
            _held_here.remove(path)
            path.unlink(missing_ok=True)


def _check_shared(run: RunFolder) -> None:
    """Check that all ranks see one folder: each writes its own part of a checkpoint, and may read any part."""
    world = run.world
    if world.size == 1:
        return
    probe = run.path / world.gather(atomic.scratch_name("probe"))[0]
    try:
        with run.on_main():
            if world.is_main:
                probe.mkdir()
        with world.together():
            # A network file system may take a moment to show another machine's folder.
            deadline = time.monotonic() + _SHARING_SECONDS
            while not probe.is_dir() and run.path.is_dir() and time.monotonic() < deadline:
                time.sleep(0.2)
            try:
                (probe / str(world.rank)).touch()
            except OSError as error:
                raise UsageError(
                    f"{socket.gethostname()} cannot write to the {run.path} that rank 0 made ({error.strerror}). "
                    "--output_dir must be on a file system that all the machines share."
                ) from error
    finally:
        if world.is_main:
            atomic.sweep(run.path)
