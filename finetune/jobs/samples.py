"""The small data sets that a job uses when none is named."""

from pathlib import Path


def sample_path(name: str) -> Path:
    """A wheel carries data/ inside this package; a checkout keeps it beside it."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "data"
    return (installed if installed.is_dir() else package.parent / "data") / name
