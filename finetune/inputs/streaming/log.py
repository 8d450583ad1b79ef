"""What a stream's readers tell the user. There are several, and they read for days, so each thing is said seldom."""

import logging
import os
from collections.abc import Iterable

from finetune.inputs.chat.report import Report, RowNotice, percentage
from finetune.inputs.rows import ERRORS_SHOWN, Notices, Place, counted
from finetune.inputs.streaming.shared import SharedSet, shared_integers

logger = logging.getLogger(__name__)

_MAX_MESSAGES = 100
# Each process adds to counts of its own, chosen by its id.
_COUNT_SLOTS = 64
_ROWS_OF_FIRST_SUMMARY = 100_000
_READ, _SKIPPED, _TRUNCATED, _LEFT_OUT = range(4)
_LEAVING_OUT = (RowNotice.COMPLETION_TRUNCATED, RowNotice.NO_TARGET, RowNotice.REJECTED)


class StreamLog:
    """Make it before the readers are forked."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._said = SharedSet(_MAX_MESSAGES)
        self._counts = shared_integers(_COUNT_SLOTS, 4)

    def is_new(self, topic: str) -> bool:
        """True for the first caller alone."""
        return self._said.add(topic)

    def count_as_said(self, source: str, messages: Iterable[str], notices: Iterable[str]) -> None:
        """Do not repeat these messages about a file, nor the `RowNotice`s of these names."""
        for topic in (*(message.replace(source, "") for message in messages), *notices):
            self._said.add(topic)

    def notices_for(self, source: str) -> Notices:
        """Logs a message about a file, unless the same has been said of another."""
        return Notices(is_new=lambda message: self.is_new(message.replace(source, "")))

    def add_skipped(self, place: Place | str, cause: str) -> None:
        self._add(_SKIPPED, 1)
        count = self._totals()[_SKIPPED]
        if count <= ERRORS_SHOWN or _passes_a_power_of_ten(count - 1, count):
            so_far = f" ({count:,} so far)" if count > 1 else ""
            logger.warning("Skipped a bad row%s: %s: %s.", so_far, place, cause.removesuffix("."))

    def add_report(self, report: Report) -> None:
        """Count some rows that follow those of the last report."""
        for notice, count in report.counts.items():
            if count and report.rows and self.is_new(notice.name):
                logger.warning("%s", report.line(notice))
        self._add(_TRUNCATED, report.counts[RowNotice.TRUNCATED])
        self._add(_LEFT_OUT, sum(report.counts[notice] for notice in _LEAVING_OUT))
        self._add(_READ, report.rows)
        rows = self._totals()[_READ]
        if rows >= _ROWS_OF_FIRST_SUMMARY and _passes_a_power_of_ten(rows - report.rows, rows):
            self.log_summary()

    def log_summary(self) -> None:
        """The counts start with this process, and include the rows that were read ahead."""
        good, skipped, truncated, left_out = self._totals()
        if not (rows := good + skipped):
            return
        outcomes = {"skipped as bad": skipped, "truncated": truncated, "left out with nothing to train": left_out}
        shares = [f"{count:,} ({percentage(count, rows)}) {what}" for what, count in outcomes.items() if count]
        level = logging.WARNING if shares else logging.INFO
        summary = ", ".join(shares) or "none skipped or truncated"
        logger.log(level, "%s: %s read since this start, %s.", self._name, counted(rows, "row"), summary)

    def _add(self, kind: int, count: int) -> None:
        self._counts[os.getpid() % _COUNT_SLOTS, kind] += count

    def _totals(self) -> list[int]:
        return self._counts.sum(axis=0).tolist()


def _passes_a_power_of_ten(before: int, after: int) -> bool:
    return len(str(before)) < len(str(after))
