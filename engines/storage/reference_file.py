"""reference_logps.npz: the reference model's log-probabilities, in a preference run's folder and its checkpoints."""

import io
import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from engines.errors import UsageError

FILE_NAME = "reference_logps.npz"

_ORIGIN = "origin"


@dataclass(frozen=True)
class ReferenceFile:
    origin: dict[str, str | None] = field(default_factory=dict)
    """The reference's `name`, a digest of its `weights`, and the `precision` and `rope` that it ran with."""
    tables: dict[str, np.ndarray] = field(default_factory=dict)
    """By a digest of the dataset: two float64 values for each example, or NaN if they were not computed."""

    def to_bytes(self) -> bytes:
        content = io.BytesIO()
        np.savez(content, allow_pickle=False, **{_ORIGIN: np.array(json.dumps(self.origin)), **self.tables})
        return content.getvalue()

    @classmethod
    def read(cls, folder: Path) -> "ReferenceFile":
        """The archive's own checksums are verified as it is read."""
        try:
            with (folder / FILE_NAME).open("rb") as file, np.load(file) as archive:
                tables = dict(archive)
            return cls(json.loads(str(tables.pop(_ORIGIN))), tables)
        except (EOFError, KeyError, OSError, RuntimeError, ValueError, zipfile.BadZipFile) as error:
            raise UsageError(f"{folder / FILE_NAME} cannot be read ({error})") from error
