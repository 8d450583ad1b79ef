"""The cloud, as the edge sees it."""

import functools
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from engines.backends.remote import RemoteSide
from engines.errors import TrainingStopped, UsageError
from engines.reporting.recording import shifted
from engines.split.connection import Connection, PeerClosed
from engines.split.protocol import RpcChannel
from engines.storage.manifest import Manifest
from engines.storage.run_folder import STATUS_FILE, RunFolder

Connector = Callable[[Path], AbstractContextManager[Callable[[], Connection]]]
"""Takes the run's folder. Its context is held for the length of the run, and yields what connects to the cloud."""


class RemoteCloud(RemoteSide):
    hello: dict[str, Any]
    """The edge's first message."""
    calibrate: Callable[[], Mapping[str, Tensor]] | None = None
    """Initialises the edge's side of a new bottleneck, and returns the cloud's tensors of it."""
    run_token: str
    """Identifies the run across resumes, so that the cloud never sets another run's checkpoints aside."""
    run_folder: Path
    """The edge's output folder."""
    signal = 0

    def __init__(self, connector: Connector) -> None:
        self._connector, self._pair = connector, secrets.token_hex(8)
        self._connection: Connection | None = None

    @contextmanager
    def opened(self, run: RunFolder) -> Iterator[None]:
        """Held for the length of the run, after which the cloud is told how it ended."""
        self.run_folder = run.path.resolve()
        self.run_token = (run.read_json(STATUS_FILE) or {}).get("split_run") or secrets.token_hex(8)
        with self._connector(run.path) as self._connect:
            # An error's message may quote the data, so the cloud is told only that there was one.
            outcome: dict[str, Any] = {"status": "failed"}
            try:
                yield
                outcome = {"status": "finished"}
            except TrainingStopped as stop:
                outcome = {"status": "stopped", "signal": int(stop.signal)}
                raise
            except PeerClosed as closed:
                if closed.outcome.get("status") == "refused":
                    raise UsageError(str(closed)) from None
                raise
            finally:
                if self._connection is not None:
                    self._connection.close(outcome)

    @functools.cached_property
    def rpc(self) -> RpcChannel:
        """Connects on first use, so that a run that has finished, or is refused, does not wait for a cloud."""
        self._connection = self._connect()
        rpc = RpcChannel(self._connection)
        rpc.send(**self.hello)
        rpc.receive()
        return rpc

    def status(self) -> dict[str, Any]:
        return {"split_run": self.run_token}

    def stop_signal(self) -> int:
        return self.signal

    def rejection_reason(self, manifest: Manifest) -> str | None:
        if manifest.half is None or manifest.half["side"] != "edge":
            return "it is not the edge's half of a split run"
        return self._ask(do="find", step=manifest.step, pair=manifest.half["pair"])["obstacle"]

    def start_from(self, manifest: Manifest | None, step: int, *, with_optimizer: bool) -> None:
        if manifest is not None and manifest.half is not None:
            self.run_token = manifest.half["run"]
        saved = manifest.step if manifest else 0
        self.rpc.send(do="start", run=self.run_token, step=step, saved=saved, with_optimizer=with_optimizer)
        if manifest is None and self.calibrate is not None:
            # A singular vector's sign differs from one machine to another, so only one side computes them.
            factors = self.calibrate()
            self.rpc.send(do="take", names=list(factors))
            self.rpc.send_tensors(factors.values())
        self.rpc.receive()

    def load_weights(self, manifest: Manifest) -> None:
        self._ask(do="load", step=manifest.step)

    def save(self, step: int, *, with_optimizer: bool) -> dict[str, Any]:
        self._ask(do="save", step=step, pair=self._pair, with_optimizer=with_optimizer)
        return {"side": "edge", "run": self.run_token, "pair": self._pair}

    def forget(self, steps: Sequence[int]) -> None:
        if steps:
            self.rpc.send(do="forget", steps=steps)

    def start_recording(self, *, is_full: bool) -> None:
        self._ask(do="record", is_full=is_full)

    def finish_recording(self) -> dict[str, Any]:
        recorded, samples = self._ask(do="report"), []
        for _ in range(3):
            asked, theirs, answered = time.perf_counter(), self._ask(do="clock")["time"], time.perf_counter()
            samples.append((answered - asked, (asked + answered) / 2 - theirs))
        # The fastest round trip gives the best estimate of the clocks' offset.
        return {"cloud": shifted(recorded, min(samples)[1])}

    def _ask(self, **message: Any) -> dict[str, Any]:
        self.rpc.send(**message)
        return self.rpc.receive()
