"""Saves checkpoints and the final model atomically, and removes the checkpoints that are superseded."""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engines.backends.remote import RemoteSide
from engines.checkpoint import optimizer_state
from engines.checkpoint.state import TrainState
from engines.checkpoint.weights import ModelWriter
from engines.settings import Settings
from engines.storage import manifest
from engines.storage.manifest import DamagedCheckpoint, FileRecords, Manifest
from engines.storage.run_folder import RunFolder
from engines.system import atomic

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Saver:
    run: RunFolder
    writer: ModelWriter
    """For checkpoints."""
    settings: Settings
    description: Callable[[TrainState], dict[str, Any]]
    """The manifest's fields that describe the run."""
    remote_side: RemoteSide
    extra_files: Sequence[Callable[[], Mapping[str, bytes]]] = ()
    """Each returns the contents of more files, by name. Rank 0 calls them between steps, on the loop's thread."""

    @property
    def _final_writer(self) -> ModelWriter:
        return replace(self.writer, format=self.writer.handle.format)

    def checkpoint_bytes(self) -> int:
        """An estimate, for Adam: an fp32 master weight and two fp32 values of state for each value that trains."""
        backend = self.writer.backend
        trains = {name for name, parameter in backend.parameters.items() if parameter.requires_grad}
        names = self.writer.format.names
        return sum(backend.shapes[name].numel() * (12 if name in trains else 4) for name in names)

    def check(self) -> None:
        """Collective. Find out now, not at the first save, whether the model's other files can be written."""
        with self._staging("trial") as scratch, self.run.on_main():
            if self.run.world.is_main:
                self._final_writer.write_other_files(scratch, self.writer.handle.dtype)
                free, needed = shutil.disk_usage(scratch).free, 2 * self.checkpoint_bytes()
                if free < needed:
                    message = "%s has %.1f GB free; a checkpoint and its successor need %.1f GB."
                    logger.warning(message, self.run.path, free / 1e9, needed / 1e9)

    def checkpoint(self, state: TrainState, *, is_temporary: bool, with_optimizer: bool) -> Path:
        """Collective. Write to a scratch folder, sync it, and rename it; only then remove older checkpoints."""
        world, target = self.run.world, self.run.checkpoint(state.step)
        half = self.remote_side.save(state.step, with_optimizer=with_optimizer)
        with self._staging(target.name) as scratch:
            paths = self.writer.write(scratch, is_final=False)
            with world.together(), atomic.writing(str(target)):
                for provider in self.extra_files if world.is_main else ():
                    for name, content in provider().items():
                        (scratch / name).write_bytes(content)
                        paths.append(scratch / name)
            optimizer = None
            if with_optimizer:
                optimizer, more = optimizer_state.write(self.writer.backend, scratch, self.writer.shard_bytes)
                paths += more
            files = self._sync_and_describe(scratch, paths, target)
            with self.run.on_main(target.name):
                if world.is_main:
                    self.run.metrics.sync()
                    self.run.events.sync()
                    Manifest(
                        progress=state.as_record(),
                        is_temporary=is_temporary,
                        optimizer=optimizer,
                        files=files,
                        libraries=manifest.library_versions(),
                        half=half,
                        **self.description(state),
                    ).write(scratch)
                    if target.exists():
                        # Only a weights-only checkpoint of this step is ever saved again, now with the optimizer.
                        target.rename(target.with_name(atomic.scratch_name(target.name)))
                    atomic.publish(scratch, target)
                    self._prune(state)
        return target

    def final_model(self) -> FileRecords:
        """Collective. The file that a loader opens first is moved in last, so no loader sees a partial model."""
        stem = self.writer.handle.format.stem
        entries = (f"{stem}.safetensors", f"{stem}.safetensors.index.json")
        with self._staging("model") as scratch:
            files = self._sync_and_describe(scratch, self._final_writer.write(scratch, is_final=True), self.run.path)
            with self.run.on_main("the final model"):
                if self.run.world.is_main:
                    for path in sorted(scratch.iterdir(), key=lambda path: path.name in entries):
                        if path.is_dir() and (self.run.path / path.name).is_dir():
                            atomic.remove_folder(self.run.path / path.name)
                        atomic.publish(path, self.run.path / path.name)
                    # Only now, so that no loader takes them for the trained model.
                    self.writer.handle.add_base_weights(scratch)
                    for path in list(scratch.iterdir()):
                        atomic.sync(path)
                        atomic.publish(path, self.run.path / path.name)
        return files

    def _sync_and_describe(self, scratch: Path, paths: list[Path], target: Path) -> FileRecords:
        """Collective. Each rank syncs the files that it wrote. Returns the sizes and checksums of all ranks' files."""
        world = self.run.world
        with world.together(), atomic.writing(str(target)):
            for path in [*paths, *{path.parent for path in paths}]:
                atomic.sync(path)
            mine = {path.relative_to(scratch).as_posix(): manifest.describe(path) for path in paths}
        files = {name: record for part in world.gather(mine) for name, record in part.items()}
        return dict(sorted(files.items()))

    @contextmanager
    def _staging(self, purpose: str) -> Iterator[Path]:
        scratch = self.run.path / self.run.world.gather(atomic.scratch_name(purpose))[0]
        try:
            with self.run.world.together(), atomic.writing(str(scratch)):
                scratch.mkdir(exist_ok=True)
            yield scratch
        finally:
            if self.run.world.is_main:
                atomic.sweep(self.run.path)

    def _prune(self, state: TrainState) -> None:
        steps = self.run.checkpoint_steps()
        records = {step: record for step in steps if (record := _manifest_of(self.run.checkpoint(step)))}
        resumable = {step for step, record in records.items() if record.optimizer}
        # A stop, or the end of the run, saves a skipped step too, whose weights may have diverged.
        good = {step for step, record in records.items() if not record.progress["skipped_in_a_row"]}
        newest = [max(kind, default=None) for kind in (resumable, good, resumable & good)]
        others = [step for step in steps if step not in (state.step, state.best_step, *newest)]
        removed = [step for step in others if step in records and records[step].is_temporary]
        permanent = [step for step in others if step not in removed]
        if self.settings.save_total_limit is not None:
            removed += permanent[: max(len(steps) - len(removed) - self.settings.save_total_limit, 0)]
        for step in removed:
            atomic.remove_folder(self.run.checkpoint(step))
        self.remote_side.forget(removed)


def _manifest_of(folder: Path) -> Manifest | None:
    try:
        return Manifest.read(folder)
    except DamagedCheckpoint:
        return None
