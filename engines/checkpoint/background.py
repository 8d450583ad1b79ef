"""Background saves: a thread writes a copy of the state, while training goes on.

A thread is enough, since writing, checksumming, syncing and waiting for other ranks all release the GIL. The threads
of the ranks have a process group of their own, so they finish a checkpoint whatever the training loops are doing.
"""

import logging
import socket
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from engines.checkpoint import optimizer_state
from engines.checkpoint.saving import SavedCheckpoint, Saver, Snapshot
from engines.checkpoint.state import TrainState
from engines.distributed.world import World, second_group
from engines.errors import RankLost, UsageError
from engines.system.host_buffer import HostBuffer, size_for
from engines.system.memory import memory_info

logger = logging.getLogger(__name__)

_ADAM_BYTES_PER_VALUE = 8
_SPARE_BYTES = 2**20
"""For the padding between tensors of optimizer state that do not exist yet."""


def copy_bytes(checkpoint_bytes: float, ranks: int) -> float:
    """The host memory that a rank keeps for background saves, besides the one file that any save holds at a time.

    Between them, the ranks copy each value once. Where they all hold the same weights, a rank copies whole files, so
    it may have up to one more than its share, but it then has no file to gather.
    """
    return checkpoint_bytes / ranks


class BackgroundSaver:
    """Keeps at most one save in flight: `start` it, and `finish` it before the next. All ranks call each method."""

    def __init__(self, saver: Saver) -> None:
        self._saver, self._world = saver, saver.run.world
        self._buffer = HostBuffer(self._world.device)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writers_world: World | None = None
        self._in_flight: Future[SavedCheckpoint] | None = None

    @property
    def is_enabled(self) -> bool:
        return self._writers_world is not None

    @property
    def has_ended(self) -> bool:
        """Whether this rank's thread is done, with or without an error. If so, `finish` holds up no rank for long."""
        return self._in_flight is not None and self._in_flight.done()

    def enable(self) -> None:
        """Collective. The buffer is allocated now, so that the first save is no slower and finds its memory."""
        size, host = self._expected_bytes(), socket.gethostname()
        free = memory_info(torch.device("cpu")).free
        needed = sum(theirs for other, theirs in self._world.gather([host, size]) if other == host)
        self._writers_world = second_group(self._world, self._saver.settings.ddp_timeout)
        with self._world.together():
            if needed > free:
                raise UsageError(
                    f"--save_in_background needs {needed / 1e9:.1f} GB of memory on {host} for its copy of a "
                    f"checkpoint, and {free / 1e9:.1f} GB is free. Give the job more memory, or leave the flag out."
                )
            self._buffer.reserve(size)
            self._saver = self._saver.with_tokenizer_files_kept()

    def start(self, state: TrainState, *, is_temporary: bool, with_optimizer: bool) -> None:
        """Collective. Returns once the state is copied."""
        assert self._in_flight is None
        assert self._writers_world is not None
        try:
            snapshot = self._saver.snapshot(state, is_temporary=is_temporary, with_optimizer=with_optimizer)
            with self._world.together():
                snapshot = snapshot.copied(self._buffer, self._writers_world)
        except BaseException:
            self._saver.sweep()
            raise
        self._in_flight = self._thread.submit(self._write, snapshot)

    def finish(self) -> SavedCheckpoint | None:
        """Wait for the save in flight, if there is one. If it failed on any rank, this raises on all."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is None:
            return None
        try:
            return in_flight.result()
        finally:
            self._saver.sweep()

    def close(self) -> None:
        """A save is still in flight only if the loop has failed. It is completed, and the loop's error stands."""
        try:
            self.finish()
        except RankLost:
            logger.info("The checkpoint that was being written is incomplete, since a rank was lost.")
        except Exception as error:  # noqa: BLE001 - another error is already ending the run
            logger.warning("The checkpoint that was being written has failed too: %s", error)
        self._thread.shutdown()
        self._buffer.release()

    def _write(self, snapshot: Snapshot) -> SavedCheckpoint:
        try:
            return self._saver.write(snapshot)
        except RankLost:
            # Another rank's thread may be waiting for this one, while this rank's loop waits for that rank.
            snapshot.world.disconnect()
            raise

    def _expected_bytes(self) -> int:
        """Collective. Another optimizer's state is not known before its first step, so the buffer grows for it."""
        backend, settings = self._saver.writer.backend, self._saver.settings
        size = size_for(self._saver.writer.plan(is_final=False).tensors().values()) + _SPARE_BYTES
        is_adam = isinstance(backend.optimizer, torch.optim.Adam | torch.optim.AdamW)
        if is_adam and (settings.save_minutes or not settings.save_only_model):
            size += _ADAM_BYTES_PER_VALUE * optimizer_state.values_to_write(backend)
        return size
