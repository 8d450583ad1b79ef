"""Saves checkpoints and the final model atomically, and removes the checkpoints that are superseded."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from engines.backends.remote import RemoteSide
from engines.checkpoint import disk_space, optimizer_state
from engines.checkpoint.optimizer_state import OptimizerShards
from engines.checkpoint.pruning import Pruner
from engines.checkpoint.state import TrainState
from engines.checkpoint.weights import ModelWriter, WeightShards
from engines.distributed.world import World
from engines.optim.kinds import KINDS
from engines.settings import Settings
from engines.storage import manifest
from engines.storage.manifest import FileRecords, Manifest
from engines.storage.run_folder import RunFolder
from engines.system import atomic
from engines.system.host_buffer import HostBuffer


class SavedCheckpoint(NamedTuple):
    path: Path
    step: int
    has_optimizer: bool
    seconds: float


@dataclass(frozen=True)
class Snapshot:
    """All that this rank has left to write of a checkpoint. Until it is `copied`, its tensors are the model's own."""

    world: World
    step: int
    scratch: Path
    started: float
    weights: WeightShards
    optimizer: OptimizerShards | None
    written: Sequence[Path] = ()
    """The files that were written at once, such as the config, since they come from objects that training uses."""
    extra_files: Mapping[str, bytes] = field(default_factory=dict)
    manifest: Manifest | None = None
    """On rank 0. It lacks `files` and `optimizer`."""

    def copied(self, buffer: HostBuffer, world: World) -> "Snapshot":
        """A snapshot that training cannot change, and that is written with the collectives of `world`."""
        weights, state = self.weights.tensors(), self.optimizer.tensors if self.optimizer else {}
        copies = buffer.copy([*weights.values(), *state.values()])
        weights = dict(zip(weights, copies[: len(weights)], strict=True))
        state = dict(zip(state, copies[len(weights) :], strict=True))
        optimizer = replace(self.optimizer, tensors=state) if self.optimizer else None
        return replace(self, world=world, weights=self.weights.reading(weights, world), optimizer=optimizer)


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

    @cached_property
    def _pruner(self) -> Pruner:
        return Pruner(self.run, self.settings.save_total_limit)

    def with_tokenizer_files_kept(self) -> "Saver":
        """A saver that serialises the tokenizer now, and not in each snapshot, where it would hold up training."""
        files: dict[str, bytes] = {}
        if self.run.world.is_main:
            scratch = self.run.path / atomic.scratch_name("tokenizer")
            with atomic.writing(str(scratch)):
                scratch.mkdir()
                self.writer.write_tokenizer(scratch)
            paths = [path for path in scratch.rglob("*") if path.is_file()]
            files = {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths}
            self.sweep()
        writer = replace(self.writer, tokenizer=None)
        return replace(self, writer=writer, extra_files=[*self.extra_files, lambda: files])

    def checkpoint_bytes(self, *, with_optimizer: bool = True) -> int:
        """An estimate: an fp32 weight for each value, and the optimizer's state for each one that trains."""
        backend = self.writer.backend
        state = KINDS[self.settings.optim].bytes_per_value if with_optimizer else 0
        trains = {name for name, parameter in backend.parameters.items() if parameter.requires_grad}
        names = self.writer.format.names
        return round(sum(backend.shapes[name].numel() * (4 + state if name in trains else 4) for name in names))

    def check(self, saves_to_come: int = 1) -> None:
        """Collective. Find out now, not at a save, whether the model's files can be written and its checkpoints fit."""
        with self._staging("trial") as scratch, self.run.on_main():
            if self.run.world.is_main:
                self._final_writer.write_other_files(scratch, self.writer.handle.dtype)
                size = disk_space.CheckpointBytes(self.checkpoint_bytes(with_optimizer=False), self.checkpoint_bytes())
                disk_space.warn_if_too_small(self.run, self.settings, size, saves_to_come)

    def checkpoint(self, state: TrainState, *, is_temporary: bool, with_optimizer: bool) -> SavedCheckpoint:
        """Collective. Save while training waits."""
        try:
            return self.write(self.snapshot(state, is_temporary=is_temporary, with_optimizer=with_optimizer))
        finally:
            self.sweep()

    def snapshot(self, state: TrainState, *, is_temporary: bool, with_optimizer: bool) -> Snapshot:
        """Collective. The first half of a save: all that reads the run's objects. It moves no weights or state."""
        started, world, backend = time.perf_counter(), self.run.world, self.writer.backend
        half = self.remote_side.save(state.step, with_optimizer=with_optimizer)
        backend.sync_buffers()
        weights = self.writer.plan(is_final=False)
        optimizer = optimizer_state.plan(backend, self.writer.shard_bytes) if with_optimizer else None
        target = self.run.checkpoint(state.step)
        snapshot = Snapshot(world, state.step, self._new_scratch(target.name), started, weights, optimizer)
        with world.together(), atomic.writing(str(target)):
            if world.is_main:
                unfinished = Manifest(
                    progress=state.as_record(),
                    is_temporary=is_temporary,
                    optimizer=None,
                    files={},
                    libraries=manifest.library_versions(),
                    half=half,
                    **copy.deepcopy(self.description(state)),
                )
                extra_files = {name: content for provider in self.extra_files for name, content in provider().items()}
                written = self.writer.write_other_files(snapshot.scratch, torch.float32)
                snapshot = replace(snapshot, written=written, extra_files=extra_files, manifest=unfinished)
        return snapshot

    def write(self, snapshot: Snapshot) -> SavedCheckpoint:
        """Collective, in the snapshot's world. The second half of a save, which another thread may run.

        Write to a scratch folder, sync it, and rename it; only then remove older checkpoints.
        """
        world, scratch, optimizer = snapshot.world, snapshot.scratch, snapshot.optimizer
        target = self.run.checkpoint(snapshot.step)
        paths = [*snapshot.written, *snapshot.weights.write(scratch)]
        with world.together(), atomic.writing(str(target)):
            for name, content in snapshot.extra_files.items():
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).write_bytes(content)
                paths.append(scratch / name)
            if optimizer is not None:
                paths += optimizer.write(scratch)
            own_files = _sync_and_describe(scratch, paths)
        files, notes = zip(*world.gather([own_files, optimizer.notes if optimizer else None]), strict=True)
        with world.together(), atomic.writing(f"{target.name} in {self.run.path}"):
            if snapshot.manifest is not None:
                record = optimizer.record(notes) if optimizer else None
                self._publish(replace(snapshot.manifest, files=_merged(files), optimizer=record), scratch)
                self._prune(snapshot.manifest)
        return SavedCheckpoint(target, snapshot.step, optimizer is not None, time.perf_counter() - snapshot.started)

    def sweep(self) -> None:
        """Remove what saves have left behind. Call it only from the loop's thread, whose files it would also remove."""
        if self.run.world.is_main:
            atomic.sweep(self.run.path)

    def final_model(self) -> FileRecords:
        """Collective. The file that a loader opens first is moved in last, so no loader sees a partial model."""
        stem = self.writer.handle.format.stem
        entries = (f"{stem}.safetensors", f"{stem}.safetensors.index.json")
        with self._staging("model") as scratch:
            files = self._write_final_model(scratch)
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

    def _write_final_model(self, scratch: Path) -> FileRecords:
        world, writer, paths = self.run.world, self._final_writer, []
        with world.together(), atomic.writing(str(scratch)):
            if world.is_main:
                paths = writer.write_other_files(scratch, writer.handle.dtype)
        writer.backend.sync_buffers()
        paths += writer.plan(is_final=True).write(scratch)
        with world.together(), atomic.writing(str(self.run.path)):
            own_files = _sync_and_describe(scratch, paths)
        return _merged(world.gather(own_files))

    @contextmanager
    def _staging(self, purpose: str) -> Iterator[Path]:
        try:
            yield self._new_scratch(purpose)
        finally:
            self.sweep()

    def _new_scratch(self, purpose: str) -> Path:
        """Collective."""
        scratch = self.run.path / self.run.world.gather(atomic.scratch_name(purpose))[0]
        with self.run.world.together(), atomic.writing(str(scratch)):
            scratch.mkdir(exist_ok=True)
        return scratch

    def _publish(self, finished: Manifest, scratch: Path) -> None:
        target = self.run.checkpoint(finished.step)
        self.run.metrics.sync()
        self.run.events.sync()
        finished.write(scratch)
        if target.exists():
            # Only a weights-only checkpoint of this step is ever saved again, now with the optimizer.
            target.rename(target.with_name(atomic.scratch_name(target.name)))
        atomic.publish(scratch, target)

    def _prune(self, newest: Manifest) -> None:
        removed = self._pruner.superseded(newest.step, newest.progress["best_step"])
        for step in removed:
            atomic.remove_folder(self.run.checkpoint(step))
        self.remote_side.forget(removed)


def _sync_and_describe(scratch: Path, paths: Sequence[Path]) -> FileRecords:
    for path in [*paths, *{path.parent for path in paths}]:
        atomic.sync(path)
    return {path.relative_to(scratch).as_posix(): manifest.describe(path) for path in paths}


def _merged(files_of_ranks: Iterable[FileRecords]) -> FileRecords:
    return dict(sorted((name, record) for files in files_of_ranks for name, record in files.items()))
