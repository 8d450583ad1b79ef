"""The errors that a caller is expected to handle."""

from pathlib import Path


class UsageError(ValueError):
    """The settings or the files are wrong. The message names the place, the cause and the way out."""


class DamagedData(UsageError):
    """An example cannot be read as it was stored. The steps before it are sound, so the run is saved first."""


class MetricsFailed(UsageError):
    """The caller's metrics are wrong. It is raised on every rank, between two steps, so the run can still be saved."""


class TrainingFailed(RuntimeError):
    """The run cannot go on, for a reason that the message gives in full: a full disk, a loss that stays NaN."""


class RanksNotConnected(TrainingFailed):
    """The ranks could not reach each other at the start, so they cannot agree on who reports it either."""


class RankLost(TrainingFailed):
    """Another rank died or fell silent. `output_dir` is None unless the run was on record there by then."""

    def __init__(self, message: str, output_dir: Path | None = None) -> None:
        super().__init__(message, output_dir)
        self.output_dir = output_dir

    def __str__(self) -> str:
        return str(self.args[0])


class TrainingStopped(Exception):
    """A signal or a deadline ended the run early. `checkpoint` resumes it; it is None if no step was taken."""

    def __init__(self, message: str, signal: int, output_dir: Path, checkpoint: Path | None) -> None:
        super().__init__(message, signal, output_dir, checkpoint)
        self.signal = signal
        self.output_dir = output_dir
        self.checkpoint = checkpoint

    def __str__(self) -> str:
        return str(self.args[0])
