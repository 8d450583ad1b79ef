"""The errors that a caller is expected to handle."""

from pathlib import Path


class UsageError(ValueError):
    """The settings or the input files are wrong. The message names the place, the cause and the fix."""


class DamagedData(UsageError):
    """A stored example cannot be read back. The earlier steps are valid, so a checkpoint is saved first."""


class MetricsFailed(UsageError):
    """The caller's metrics failed. Raised on every rank, between two steps, so a checkpoint can still be saved."""


class TrainingFailed(RuntimeError):
    """The run cannot continue. The message gives the full reason, such as a full disk or a loss that stays NaN."""


class RanksNotConnected(TrainingFailed):
    """The ranks could not reach each other at startup, so they cannot choose one rank to report the error."""


class RankLost(TrainingFailed):
    """Another rank died or stopped responding. `output_dir` is None unless the run had been recorded there."""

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
