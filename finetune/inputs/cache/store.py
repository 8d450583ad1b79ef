"""Finding a table by its key, and building it exactly once when it is not there."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HOME

from engines.system.hashing import file_checksum
from finetune.inputs.cache.folder import FolderWriter, locked, open_or_build
from finetune.inputs.cache.keys import code_digest, key_digest
from finetune.inputs.cache.table import Table, TableWriter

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
        source: str | None = None,
    ) -> Table:
        """The table for the content of `files` and for `key`, which is JSON and holds its other inputs.

        If the table is missing, `build` appends its rows and returns notes (JSON), which come back as `Table.notes`.
        One process builds; the others wait, for however long it takes. What `build` logs is logged by all of them,
        and again whenever the table is reused. If there are no `files`, `finetune cache` lists it under `source`.
        """
        name = key_digest([code_digest(), key, columns, [self.content_digest(path) for path in files]])
        paths, is_built_here = [str(path) for path in files], False

        def write(folder: FolderWriter) -> dict[str, Any]:
            nonlocal is_built_here
            writer, is_built_here = TableWriter(folder, columns), True
            with _recorded_log() as messages:
                notes = {**build(writer), "messages": messages, "paths": paths}
            sources = [str(path.absolute()) for path in files] or ([source] if source else [])
            return {**writer.description(), "notes": notes, "sources": sources, "code": code_digest()}

        table = Table(open_or_build(self.folder / name, write, "tokenise the data"))
        if not is_built_here:
            _replay_log(table.notes["messages"], table.notes["paths"], paths)
        return table

    def content_digest(self, path: Path) -> str:
        """A hash of a file's bytes. It is remembered until the file is touched, so a restart reads nothing."""
        if time.time() - path.stat().st_ctime < _CLOCK_TICK_SECONDS:
            return file_checksum(path)
        record = self.folder / _record_name(path)
        if digest := _recorded_digest(record):
            return digest
        with locked(record, f"read {path}"):
            if digest := _recorded_digest(record):
                return digest
            digest, partial = file_checksum(path), record.with_suffix(".partial")
            with partial.open("wb") as file:
                file.write(b"%s\n%s" % (digest.encode(), bytes(path.resolve())))
                file.flush()
                os.fsync(file.fileno())
            partial.rename(record)
        return digest


def is_current(record: Path) -> bool:
    """Whether the file whose hash a record holds is still there, and untouched."""
    try:
        path = record.read_bytes().partition(b"\n")[2]
        return bool(path) and _record_name(Path(os.fsdecode(path))) == record.name
    except (OSError, ValueError):
        return False


def _record_name(path: Path) -> str:
    status = path.stat()
    # Unlike the modification time, the change time cannot be put back by `cp -p` or `rsync -t`.
    return key_digest([str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]) + ".digest"


def _recorded_digest(record: Path) -> str | None:
    """A damaged record gives another key, and so costs a rebuild and nothing else."""
    try:
        return record.read_text(errors="replace").partition("\n")[0]
    except (FileNotFoundError, NotADirectoryError):
        return None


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
