"""The other side of a split run, which keeps its half of each checkpoint on a disk of its own."""

from collections.abc import Sequence
from typing import Any

from engines.storage.manifest import Manifest


class RemoteSide:
    """This one is that of every other run, which has none."""

    def stop_signal(self) -> int:
        """The signal that has asked the other side to stop, if one has."""
        return 0

    def rejection_reason(self, manifest: Manifest) -> str | None:
        """Why a checkpoint of this side is of no use, if it is not."""
        if manifest.half is None:
            return None
        return f"it holds only the {manifest.half['side']}'s half of a split run, which `finetune split` resumes"

    def start_from(self, manifest: Manifest | None, step: int, *, with_optimizer: bool) -> None:
        """This side has loaded its weights, from this checkpoint or from the model. Have the other do the same.

        The run stands at `step`, which is later than the checkpoint's if it is finished from its best one.
        """

    def load_weights(self, manifest: Manifest) -> None:
        """Have the other side take the weights of its half of this checkpoint."""

    def save(self, step: int, *, with_optimizer: bool) -> dict[str, Any] | None:
        """Have the other side save, before this one does. Gives the manifest's `half`."""
        return None

    def forget(self, steps: Sequence[int]) -> None:
        """This side has removed these checkpoints."""

    def start_recording(self, *, is_full: bool) -> None:
        """For --profile."""

    def finish_recording(self) -> dict[str, Any]:
        """What the other side recorded, by its name, on this side's clock."""
        return {}
