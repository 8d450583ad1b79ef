"""A run's output folder: who may write to it, what state it is in, and where everything lies."""

import errno
import fcntl
import json
import logging
import os
import re
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from engines import durable
from engines.errors import TrainingFailed, TrainingStopped, UsageError
from engines.reporting.metrics_file import MetricsFile
from engines.settings import Settings
from engines.world import World

logger = logging.getLogger(__name__)

STATUS_FILE = "run.json"
RESULTS_FILE = "all_results.json"
SET_ASIDE = "set-aside"

_LOCK_FILE = ".lock"
_WEIGHTS = ("*model.safetensors.index.json", "*model*.safetensors", "pytorch_model*.bin")
_SHARING_SECONDS = 30
_held_here: set[Path] = set()


class RunFolder:
    """Only rank 0 changes the folder's names and records; the other ranks write into scratch folders."""

    def __init__(self, path: Path, world: World) -> None:
        self.path = path
        self.world = world
        self.metrics = MetricsFile(path)

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def checkpoint_steps(self) -> list[int]:
        names = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in self.path.iterdir() if path.is_dir())
        return sorted(int(name[1]) for name in names if name)

    def read_json(self, name: str) -> dict[str, Any] | None:
        try:
            return json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise UsageError(f"{self.path / name} is damaged ({error}). Remove it.") from error

    def set_status(self, status: str, **details: Any) -> None:
        if self.world.is_main:
            stamp = time.strftime("%Y-%m-%dT%H:%M:%S%z")
            durable.write_json(self.path / STATUS_FILE, {"status": status, "time": stamp, **details})

    @contextmanager
    def keeping_status(self, details: Callable[[], dict[str, Any]]) -> Iterator[None]:
        """Collective, around a run's training. Launchers hide a rank's exit status, so run.json says how it ended."""

        def record(status: str, message: str | None = None) -> None:
            # A job may yet judge a trained model to have failed, and a restart must not train it again.
            self.set_status(status, message=message, is_trained=status == "finished", **details())

        with self.on_main():
            record("running")
        try:
            yield
        except BaseException as error:
            try:
                with durable.writing(f"the run's status in {self.path}"):
                    record("stopped" if isinstance(error, TrainingStopped) else "failed", str(error) or repr(error))
            except TrainingFailed as second:
                logger.warning("%s", second)
            raise
        with self.on_main():
            record("finished")

    @contextmanager
    def on_main(self, what: str = "") -> Iterator[None]:
        """Collective, around what rank 0 writes: the other ranks wait for it, and fail if it does."""
        with self.world.together(), durable.writing(f"{what} in {self.path}" if what else f"to {self.path}"):
            yield

    def start_from(self, step: int, source: Path | None, *, evaluated: bool, best_step: int | None) -> None:
        """Make the folder as it was at `step`. What came later is set aside, never removed.

        `source` is the checkpoint that is resumed. If it lies in another run's folder, that run's history and best
        checkpoint come along.
        """
        later = [self.checkpoint(other) for other in self.checkpoint_steps() if other > step]
        self._set_aside([*later, *self._weights(), *self.path.glob(RESULTS_FILE)])
        if source is not None and not source.parent.samefile(self.path):
            origin = RunFolder(source.parent, self.world)
            if origin.metrics.path.exists() and (origin.path / STATUS_FILE).exists():
                shutil.copyfile(origin.metrics.path, self.metrics.path)
            if best_step is not None and not self.checkpoint(best_step).exists():
                self._adopt(source if best_step == step else origin.checkpoint(best_step), best_step)
        self.metrics.rewind(step, keep_its_evaluation=evaluated)

    def _adopt(self, checkpoint: Path, step: int) -> None:
        if checkpoint.is_dir():
            scratch = self.path / durable.scratch_name(checkpoint.name)
            is_same_disk = checkpoint.stat().st_dev == self.path.stat().st_dev
            shutil.copytree(checkpoint, scratch, copy_function=os.link if is_same_disk else shutil.copy2)
            durable.publish(scratch, self.checkpoint(step))

    def _set_aside(self, paths: list[Path]) -> None:
        if not paths:
            return
        folder = _new_folder(self.path / SET_ASIDE, time.strftime("%Y%m%d-%H%M%S"))
        for path in paths:
            path.rename(folder / path.name)
        durable.sync(self.path)
        logger.warning("Moved to %s: %s.", folder, ", ".join(path.name for path in paths))

    def _weights(self) -> list[Path]:
        return list(dict.fromkeys(path for pattern in _WEIGHTS for path in sorted(self.path.glob(pattern))))

    def _refuse_another_run(self, resume: str | None) -> None:
        history = [self.metrics.path] if self.metrics.path.exists() and self.metrics.path.stat().st_size else []
        status = self.read_json(STATUS_FILE)
        record = status if isinstance(status, dict) and "identity" in status else {}
        names = (RESULTS_FILE, "config.json", *(() if record else (STATUS_FILE,)))
        others = [self.path / name for name in names if (self.path / name).exists()]
        found = [*map(self.checkpoint, self.checkpoint_steps()), *self._weights(), *history, *others]
        is_ours = bool(record) or (status is None and any(self.path.glob("checkpoint-*/checkpoint.json")))
        if found and not (is_ours and self._is_continued_by(resume, record.get("branched_from"))):
            way_out = ", or continue that run with --resume_from_checkpoint auto" if is_ours else ""
            raise UsageError(f"{self.path} holds another run ({found[0].name}). Choose another --output_dir{way_out}.")

    def _is_continued_by(self, resume: str | None, branched_from: str | None) -> bool:
        if resume in (None, "auto"):
            return resume == "auto"
        checkpoint = Path(str(resume)).resolve()
        is_the_same_branch = str(checkpoint) == branched_from and not (self.checkpoint_steps() or self._weights())
        return checkpoint.parent == self.path.resolve() or is_the_same_branch


@contextmanager
def claim(settings: Settings, world: World) -> Iterator[RunFolder]:
    """Collective. Take the output folder for the length of a run."""
    with ExitStack() as held:
        name = None
        with world.together():
            if world.is_main:
                try:
                    path = held.enter_context(_made(settings))
                    held.enter_context(_locked(path))
                except OSError as error:
                    raise UsageError(f"--output_dir {settings.output_dir or 'checkpoints'}: {error}.") from error
                RunFolder(path, world)._refuse_another_run(settings.resume_from_checkpoint)
                durable.sweep(path)
                name = str(path)
        run = RunFolder(Path(world.gather(name)[0]), world)
        _check_shared(run)
        yield run


@contextmanager
def _made(settings: Settings) -> Iterator[Path]:
    """The folder. One that is made here is removed again if the run is refused before it writes anything."""
    resumed = Path(settings.resume_from_checkpoint or "")
    if settings.output_dir is not None:
        path = Path(settings.output_dir)
    elif settings.resume_from_checkpoint and (resumed.parent / STATUS_FILE).exists():
        path = resumed.parent
    else:
        path = _new_folder(Path("checkpoints"), time.strftime("run-%Y%m%d-%H%M%S"))
    is_new = settings.output_dir is None or not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    finally:
        if is_new and path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def _new_folder(parent: Path, name: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    number = 1
    while True:
        path = parent / (name if number == 1 else f"{name}-{number}")
        try:
            path.mkdir()
        except FileExistsError:
            number += 1
        else:
            return path


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """A POSIX lock: the kernel frees it when its process dies, and forked data workers do not inherit it."""
    path = folder.resolve() / _LOCK_FILE
    busy = f"{folder} is in use by a live job%s. Wait for it to end, or choose another --output_dir."
    # Such a lock does not keep out its own process.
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
    """Each rank writes its own part of a checkpoint, and on resuming reads any part."""
    world = run.world
    if world.size == 1:
        return
    probe = run.path / world.gather(durable.scratch_name("probe"))[0]
    try:
        with run.on_main():
            if world.is_main:
                probe.mkdir()
        with world.together():
            # A network file system may take a moment to show another machine's folder.
            give_up = time.monotonic() + _SHARING_SECONDS
            while not probe.is_dir() and run.path.is_dir() and time.monotonic() < give_up:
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
            durable.sweep(run.path)
