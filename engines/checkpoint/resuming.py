"""Finds the checkpoint to resume from, verifies it, and restores it."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from engines.backends.base import Backend
from engines.backends.remote import RemoteSide
from engines.checkpoint import optimizer_state
from engines.errors import UsageError
from engines.storage.manifest import FILE_NAME, DamagedCheckpoint, Manifest, read_verified
from engines.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    def restore(self, backend: Backend, *, with_optimizer: bool) -> None:
        """Load this rank's weights, and its optimizer state if asked to. It calls no collective."""
        backend.load(backend.checkpoint_format.read(self.path))
        if with_optimizer:
            assert self.manifest.optimizer is not None
            optimizer_state.read(backend, self.path, self.manifest.optimizer, self.manifest.files)

    def optimizer_mismatch(self, optimizer_class: str, layout: str) -> str | None:
        """Why this run cannot load the checkpoint's optimizer state; None if it can."""
        saved = self.manifest.optimizer
        if saved is None:
            return "it holds weights only (--save_only_model)"
        if saved["class"] != optimizer_class:
            return f"its optimizer was {saved['class']} and is now {optimizer_class}"
        # A remark in parentheses, such as the number of sequence slices, moves no tensor.
        if not saved["portable"] and self.manifest.layout.partition(" (")[0] != layout.partition(" (")[0]:
            return (
                f"the state of {saved['class']} cannot be resharded, so it resumes only on the layout that saved "
                f"it, {self.manifest.layout}, and not on {layout}"
            )
        return None


@dataclass(frozen=True)
class Restorer:
    """Finds the checkpoints that a run can use, and loads them: the counterpart of `Saver`."""

    run: RunFolder
    remote_side: RemoteSide

    def find(self, wanted: str | None, is_last: Callable[[Manifest], bool]) -> Checkpoint | None:
        """Collective. The checkpoint that `--resume_from_checkpoint` means. It moves no file: the run may be refused.

        `is_last` tells a checkpoint of the run's last step, which needs no optimizer state.
        """
        if wanted is None:
            return None
        if wanted == "auto":
            return self._newest(is_last)
        path = Path(wanted)
        with self.run.world.together():
            if not path.is_dir():
                raise UsageError(f"--resume_from_checkpoint {wanted}: no such folder.")
            if not (path / FILE_NAME).exists() and any(path.glob("checkpoint-*")):
                raise UsageError(
                    f"--resume_from_checkpoint {wanted} is a run's folder. Name one of its checkpoints, or pass "
                    f"--output_dir {wanted} --resume_from_checkpoint auto."
                )
        try:
            return next(self._usable([Checkpoint(path, read_verified(path, self.run.world))]))
        except DamagedCheckpoint as error:
            raise UsageError(f"{wanted} is damaged, or is not a checkpoint of ds-finetune: {error}.") from error

    def find_for_step(self, step: int) -> Checkpoint | None:
        """Collective. The checkpoint with that step's weights, or else the newest from which training reaches them."""
        run = self.run
        for saved in reversed([each for each in run.world.gather(run.checkpoint_steps())[0] if each <= step]):
            path = run.checkpoint(saved)
            try:
                manifest = read_verified(path, run.world)
            except DamagedCheckpoint as error:
                logger.warning("A checkpoint is damaged: %s.", error)
                continue
            if reason := self.remote_side.rejection_reason(manifest):
                logger.warning("Cannot resume %s: %s.", path, reason)
            elif saved == step or manifest.optimizer:
                return Checkpoint(path, manifest)
        return None

    def start_from(self, checkpoint: Checkpoint | None, backend: Backend, step: int, *, with_optimizer: bool) -> None:
        """Load what the run starts from at `step`. With no checkpoint, the base model's weights are all it needs."""
        if checkpoint is not None:
            checkpoint.restore(backend, with_optimizer=with_optimizer)
        self.remote_side.start_from(checkpoint.manifest if checkpoint else None, step, with_optimizer=with_optimizer)

    def load_weights(self, backend: Backend, step: int) -> Path:
        """Collective. Load the weights of that step's checkpoint and return its path, or raise `DamagedCheckpoint`."""
        path = self.run.checkpoint(step)
        manifest = read_verified(path, self.run.world)
        if reason := self.remote_side.rejection_reason(manifest):
            raise DamagedCheckpoint(reason)
        with self.run.world.together():
            Checkpoint(path, manifest).restore(backend, with_optimizer=False)
            self.remote_side.load_weights(manifest)
        return path

    def _newest(self, is_last: Callable[[Manifest], bool]) -> Checkpoint | None:
        usable = self._usable(valid_checkpoints(self.run))
        newest = next(usable, None)
        if newest is None or newest.manifest.optimizer or is_last(newest.manifest):
            return newest
        complete = next((checkpoint for checkpoint in usable if checkpoint.manifest.optimizer), None)
        if complete is not None:
            logger.warning("%s holds weights only. Falling back to %s.", newest.path, complete.path.name)
        return complete or newest

    def _usable(self, checkpoints: Iterable[Checkpoint]) -> Iterator[Checkpoint]:
        """Raises if there are checkpoints and none is usable: starting afresh would lose the run."""
        errors, found = [], False
        for checkpoint in checkpoints:
            if reason := self.remote_side.rejection_reason(checkpoint.manifest):
                errors.append(f"cannot resume {checkpoint.path}: {reason}.")
                continue
            for error in errors:
                logger.warning("%s Falling back to %s.", error, checkpoint.path.name)
            errors, found = [], True
            yield checkpoint
        if errors and not found:
            raise UsageError(errors[0])


def newest_with_optimizer(run: RunFolder) -> Path | None:
    """The checkpoint that `auto` will probably resume. It verifies no file, and calls no collective."""
    for path in map(run.checkpoint, reversed(run.checkpoint_steps())):
        with suppress(UsageError):
            if Manifest.read(path).optimizer:
                return path
    return None


def valid_checkpoints(run: RunFolder) -> Iterator[Checkpoint]:
    """Collective. The verified checkpoints, newest first. Raises if there are some, and all are damaged."""
    errors: list[DamagedCheckpoint] = []
    found = None
    for step in reversed(run.world.gather(run.checkpoint_steps())[0]):
        path = run.checkpoint(step)
        try:
            found = Checkpoint(path, read_verified(path, run.world))
        except DamagedCheckpoint as error:
            errors.append(error)
            continue
        for damage in errors:
            logger.warning("A checkpoint is damaged: %s. Falling back to %s.", damage, path.name)
        errors.clear()
        yield found
    if errors and found is None:
        raise UsageError(
            f"every checkpoint in {run.path} is damaged: {errors[0]}. Restore one from a backup, or start afresh in "
            "another --output_dir."
        )
