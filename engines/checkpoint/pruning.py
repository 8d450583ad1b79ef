"""Chooses the checkpoints that a newer one supersedes."""

from collections.abc import Callable
from typing import NamedTuple

from engines.storage.manifest import FILE_NAME, DamagedCheckpoint, Manifest
from engines.storage.run_folder import RunFolder


class _Summary(NamedTuple):
    is_temporary: bool
    is_resumable: bool
    is_good: bool
    """A stop, or the end of the run, saves a skipped step too, whose weights may have diverged."""


_KINDS: tuple[Callable[[_Summary], bool], ...] = (
    lambda summary: summary.is_resumable,
    lambda summary: summary.is_good,
    lambda summary: summary.is_resumable and summary.is_good,
)
"""The newest checkpoint of each kind is always kept."""


class Pruner:
    """It remembers what each manifest said, and reads one again only if it has changed or the run depends on it."""

    def __init__(self, run: RunFolder, limit: int | None) -> None:
        self._run, self._limit = run, limit
        self._known: dict[int, tuple[tuple[int, ...], _Summary | None]] = {}
        self._just_read: set[int] = set()

    def superseded(self, saved_step: int, best_step: int | None) -> list[int]:
        """The steps whose checkpoints can be removed, now that `saved_step` has one."""
        steps = self._run.checkpoint_steps()
        self._known = {step: self._known[step] for step in steps if step in self._known}
        self._just_read.clear()
        kept = {saved_step, best_step, *(self._newest(steps, is_of_kind) for is_of_kind in _KINDS)}
        summaries = {step: summary for step in steps if (summary := self._summary(step))}
        removed = [step for step, summary in summaries.items() if summary.is_temporary and step not in kept]
        # A checkpoint with a damaged manifest does not count, or it would take the place of a good one.
        excess = 0 if self._limit is None else len(summaries) - len(removed) - self._limit
        for step in sorted(set(steps).difference(kept, removed)):
            if excess > 0:
                removed.append(step)
                excess -= step in summaries
        return removed

    def _newest(self, steps: list[int], is_of_kind: Callable[[_Summary], bool]) -> int | None:
        for step in reversed(steps):
            summary = self._summary(step)
            if summary and is_of_kind(summary) and step not in self._just_read:
                # Older checkpoints are removed on its account, and not all damage changes a file's size or time.
                del self._known[step]
                summary = self._summary(step)
            if summary and is_of_kind(summary):
                return step
        return None

    def _summary(self, step: int) -> _Summary | None:
        """None if the manifest is damaged."""
        try:
            status = (self._run.checkpoint(step) / FILE_NAME).stat()
        except FileNotFoundError:
            return None
        version = status.st_ino, status.st_size, status.st_mtime_ns
        if step not in self._known or self._known[step][0] != version:
            self._known[step] = version, self._read(step)
            self._just_read.add(step)
        return self._known[step][1]

    def _read(self, step: int) -> _Summary | None:
        try:
            manifest = Manifest.read(self._run.checkpoint(step))
        except DamagedCheckpoint:
            return None
        return _Summary(manifest.is_temporary, bool(manifest.optimizer), not manifest.progress["skipped_in_a_row"])
