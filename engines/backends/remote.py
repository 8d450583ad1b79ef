"""A process outside the launched ranks that holds a part of the model, and keeps its part of each checkpoint."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from engines.storage.manifest import Manifest
from engines.storage.run_folder import RunFolder


class RemoteSide:
    """All that a run asks of such a process outside its steps. This base class is for runs that have none."""

    # Used by `fit`.

    def opened(self, run: RunFolder) -> AbstractContextManager[None]:
        """Held for as long as the run has its output folder."""
        return nullcontext()

    def status(self) -> dict[str, Any]:
        """Fields to add to run.json."""
        return {}

    def stop_signal(self) -> int:
        """The signal that has asked the remote side to stop, or 0."""
        return 0

    # Used by `Restorer`.

    def rejection_reason(self, manifest: Manifest) -> str | None:
        """Why this run cannot use a valid local checkpoint, or None if it can."""
        if manifest.half is None:
            return None
        return f"it holds only the {manifest.half['side']}'s half of a split run, which `finetune split` resumes"

    def start_from(self, manifest: Manifest | None, step: int, *, with_optimizer: bool) -> None:
        """Have the remote side load its part of this checkpoint, or with None, of the base model.

        The run is at `step`, which is later than the checkpoint's step if it is finished from its best checkpoint.
        """

    def load_weights(self, manifest: Manifest) -> None:
        """Have the remote side load only the weights of its part of this checkpoint."""

    # Used by `Saver`.

    def save(self, step: int, *, with_optimizer: bool) -> dict[str, Any] | None:
        """Have the remote side save, before this side does. Returns the manifest's `half`."""
        return None

    def forget(self, steps: Sequence[int]) -> None:
        """Have the remote side remove the checkpoints of these steps, as this side has."""

    # Used by `Profiler`.

    def start_recording(self, *, is_full: bool) -> None:
        """Have the remote side record its steps."""

    def finish_recording(self) -> dict[str, Any]:
        """The remote side's recording, by its name, with times on this side's clock."""
        return {}
