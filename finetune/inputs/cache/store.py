"""Finding a table by its key, and building it exactly once when it is not there."""

import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout
from huggingface_hub.constants import HF_HOME

from engines.errors import UsageError
from engines.system.hashing import file_checksum
from finetune.inputs.cache.keys import code_digest
from finetune.inputs.cache.table import Table, TableWriter

logger = logging.getLogger(__name__)

# On the coarsest file systems, a file this new could change again and keep the same times.
_CLOCK_TICK_SECONDS = 2
_LogMessage = tuple[str, int, str]
"""The logger's name, the level and the text."""

_inputs_logger = logging.getLogger("finetune.inputs")


class Cache:
    """A folder of tables that any number of processes, on any number of machines, may use at once."""

    def __init__(self, cache_dir: str | None) -> None:
        # The datasets library's own rule, which is not worth the seconds that importing it takes.
        default = os.environ.get("HF_DATASETS_CACHE") or Path(os.environ.get("HF_HOME") or HF_HOME) / "datasets"
        self.folder = Path(cache_dir or default).expanduser().absolute() / "ds-finetune"

    def table(
        self,
        key: Mapping[str, Any],
        columns: Mapping[str, str],
        build: Callable[[TableWriter], Mapping[str, Any]],
        *,
        files: Sequence[Path] = (),
    ) -> Table:
        """The table for the content of `files` and for `key`, which is JSON and holds its other inputs.

        If the table is missing, `build` appends its rows and returns notes (JSON), which come back as `Table.notes`.
        One process builds; the others wait, for however long it takes. What `build` logs is logged by all of them,
        and again whenever the table is reused.
        """
        name = _digest([code_digest(), key, columns, [self.content_digest(path) for path in files]])
        folder, paths = self.folder / name, [str(path) for path in files]
        if (table := _open_if_valid(folder)) is None:
            with self._locked(name, "tokenise the data"):
                if (table := _open_if_valid(folder)) is None:
                    return _build_table(folder, columns, build, paths)
        _replay_log(table.notes["messages"], table.notes["paths"], paths)
        return table

    def content_digest(self, path: Path) -> str:
        """A hash of a file's bytes. It is remembered until the file is touched, so a restart reads nothing."""
        status = path.stat()
        if time.time() - status.st_ctime < _CLOCK_TICK_SECONDS:
            return file_checksum(path)
        # Unlike the modification time, the change time cannot be put back by `cp -p` or `rsync -t`.
        name = _digest([str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]) + ".digest"
        record = self.folder / name
        if not record.exists():
            with self._locked(name, f"read {path}"):
                if not record.exists():
                    partial = record.with_suffix(".partial")
                    with partial.open("w") as file:
                        file.write(file_checksum(path))
                        file.flush()
                        os.fsync(file.fileno())
                    partial.rename(record)
        # A damaged record gives another key, and so costs a rebuild and nothing else.
        return record.read_text(errors="replace")

    @contextmanager
    def _locked(self, name: str, purpose: str) -> Iterator[None]:
        """The system releases the lock when its holder dies, so a killed run blocks no other."""
        lock = FileLock(self.folder / f"{name}.lock")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=2)
            except Timeout:
                logger.info("Waiting for another process to %s.", purpose)
                lock.acquire(poll_interval=0.25)
            try:
                yield
            finally:
                lock.release()
        except OSError as error:
            # A failed write names no file. An error that names one elsewhere is not about the cache.
            if error.filename and not Path(error.filename).is_relative_to(self.folder.parent):
                raise
            raise UsageError(
                f"cannot write the data cache in {self.folder}: {error.strerror}. Name another folder with --cache_dir."
            ) from error


def _build_table(
    folder: Path, columns: Mapping[str, str], build: Callable[[TableWriter], Mapping[str, Any]], paths: list[str]
) -> Table:
    """Build beside `folder` and rename, so that a table is either complete or absent."""
    if folder.exists():
        logger.warning("%s is damaged, so it is being built again.", folder)
        shutil.rmtree(folder)
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        with TableWriter(partial, columns) as writer, _recorded_log() as messages:
            writer.finish({**build(writer), "messages": messages, "paths": paths})
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return Table(folder)


def _open_if_valid(folder: Path) -> Table | None:
    try:
        return Table(folder)
    except (OSError, ValueError):
        return None


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


class _LogRecorder(logging.Handler):
    def __init__(self, shown_from: int) -> None:
        super().__init__()
        self.messages: list[_LogMessage] = []
        self._shown_from = shown_from

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append((record.name, record.levelno, record.getMessage()))
        if record.levelno >= self._shown_from:
            logging.getLogger("finetune").handle(record)


@contextmanager
def _recorded_log() -> Iterator[list[_LogMessage]]:
    """Collect this package's log for later uses of a table, even on a rank that shows none: any rank may build."""
    level, propagate = _inputs_logger.level, _inputs_logger.propagate
    recorder = _LogRecorder(shown_from=_inputs_logger.getEffectiveLevel())
    _inputs_logger.addHandler(recorder)
    _inputs_logger.setLevel(logging.INFO)
    _inputs_logger.propagate = False
    try:
        yield recorder.messages
    finally:
        _inputs_logger.removeHandler(recorder)
        _inputs_logger.setLevel(level)
        _inputs_logger.propagate = propagate


def _replay_log(messages: Sequence[_LogMessage], old_paths: Sequence[str], new_paths: Sequence[str]) -> None:
    """Log the messages again. The same content may since have been moved, so they get the files' current paths."""
    renamed = dict(zip(old_paths, new_paths, strict=True))
    paths = re.compile("|".join(map(re.escape, sorted(renamed, key=len, reverse=True))) or "(?!)")
    for name, level, text in messages:
        logging.getLogger(name).log(level, "%s", paths.sub(lambda found: renamed[found[0]], text))
