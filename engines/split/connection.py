"""The connection between the edge and the cloud: messages of bytes over one port of a torch.distributed TCPStore.

With gloo, both sides would listen on ports that gloo chooses, which no tunnel or NAT lets through. Here one side
listens and the other only connects. Heartbeats use a TCP connection of their own, so on a slow link they do not queue
behind a large message.
"""

import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from engines.distributed.world import as_json_bytes, from_json_bytes
from engines.errors import TrainingFailed, UsageError
from engines.split.address import Address

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 4_000_000
"""The store takes values of up to 8 MiB. A chunk's last byte holds its lane, plus `_MORE` if more chunks follow."""
_MORE = 0x80
_CLOSE_LANE = 0x7F
"""The lane of the last message, which tells the peer how this side ended."""
_POLL_SECONDS = 0.2
_CLOSE_SECONDS = 5
_NEVER = timedelta(days=20)


@dataclass(frozen=True)
class Timeouts:
    """In seconds: the longest `silence` with no heartbeat, and the longest `waiting` for a peer to connect or reply."""

    silence: float
    waiting: float


class PeerClosed(TrainingFailed):
    """The other side has closed the connection. `outcome` is its report of how it ended."""

    def __init__(self, side: str, outcome: dict[str, Any]) -> None:
        if "message" in outcome:
            super().__init__(f"on the {side}: {outcome['message']}")
        else:
            super().__init__(f"the {side} has failed. Its own output says why.")
        self.outcome = outcome


class Connection:
    """Numbered lanes of ordered messages. Threads send, receive and exchange heartbeats while the caller computes."""

    def __init__(self, address: Address, timeouts: Timeouts, server: dist.TCPStore | None) -> None:
        self._address, self._server, self._timeouts = address, server, timeouts
        self._me, self._peer = ("edge", "cloud") if server is None else ("cloud", "edge")
        self._outbox: queue.SimpleQueue[tuple[int, Tensor]] = queue.SimpleQueue()
        self._lanes = [queue.SimpleQueue[Tensor]() for _ in range(_CLOSE_LANE)]
        self._failure: TrainingFailed | None = None
        self._closing = threading.Event()
        self._last_heard = time.monotonic()
        loops = (self._send_loop, self._receive_loop, self._heartbeat_loop)
        stores = [_client(address, timeouts.silence) for _ in loops]
        self._threads = [
            threading.Thread(target=self._guarded, args=pair, daemon=True) for pair in zip(loops, stores, strict=True)
        ]
        for thread in self._threads:
            thread.start()

    @classmethod
    def listen(cls, address: Address, timeouts: Timeouts) -> Self:
        """Wait for the other side to connect."""
        try:
            # By default, the store would listen on every interface.
            listener = socket.create_server(address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET)
        except OSError as error:
            raise UsageError(f"cannot listen on --cloud_address {address}: {error.strerror}.") from error
        server = dist.TCPStore(*address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        server.set("silence", str(timeouts.silence))
        logger.info("Waiting for the edge on %s.", address)
        _wait_until(lambda: server.add("edges", 0) > 0, timeouts.waiting, f"no edge connected to {address}")
        return cls(address, timeouts, server)

    @classmethod
    def connect(cls, address: Address, timeouts: Timeouts, check: Callable[[], None] = lambda: None) -> Self:
        """Wait until the other side is listening and has no other edge. `check` may raise to end the wait."""

        def try_to_join() -> bool:
            check()
            try:
                # Probe first: the store's own retries log noisily and ignore Ctrl-C.
                socket.create_connection(address, timeouts.silence).close()
                store = _client(address, min(timeouts.silence, 5))
                # The port may be another job's rendezvous, whose store would accept an edge's messages too.
                return store.check(["silence"]) and store.add("edges", 1) == 1
            except (OSError, RuntimeError):
                return False

        if not try_to_join():
            logger.info("Waiting for the cloud at %s.", address)
            _wait_until(try_to_join, timeouts.waiting, f"no cloud that is free answered at {address}")
        return cls(address, timeouts, None)

    def send(self, lane: int, payload: Tensor) -> None:
        """Queue a message and return at once. The caller must not modify the payload afterwards."""
        self._outbox.put((lane, payload))

    def receive(self, lane: int) -> Tensor:
        """Wait for a lane's next message. Raise `TrainingFailed` if the peer closes, is lost or does not reply."""
        started, inbox = time.monotonic(), self._lanes[lane]
        while True:
            # Read before the queue, so that messages that arrived before the failure are still delivered.
            failure = self._failure
            try:
                return inbox.get(block=failure is None, timeout=_POLL_SECONDS)
            except queue.Empty:
                now = time.monotonic()
            if failure is not None:
                raise failure
            if now - self._last_heard > self._timeouts.silence:
                self._fail(f"it has sent no heartbeat for {self._timeouts.silence:g} s (--link_timeout)")
            elif now - started > self._timeouts.waiting:
                self._fail(f"it is alive, but has not answered for {self._timeouts.waiting:g} s (--ddp_timeout)")

    def close(self, outcome: dict[str, Any]) -> None:
        """Close the connection. If the other side is still reachable, it gets `outcome` in a `PeerClosed`."""
        is_lost = self._failure is not None and not isinstance(self._failure, PeerClosed)
        self.send(_CLOSE_LANE, as_json_bytes(outcome))
        self._closing.set()
        if not is_lost:
            deadline = time.monotonic() + _CLOSE_SECONDS
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))
        # A thread that woke up within torch while Python exits would abort the process, so all are woken now.
        if self._server is None:
            _hang_up(self._address)
        self._server = None
        for thread in self._threads:
            thread.join(_CLOSE_SECONDS)

    def _send_loop(self, store: dist.TCPStore) -> None:
        lane = None
        while lane != _CLOSE_LANE:
            lane, payload = self._outbox.get()
            chunks = payload.split(_CHUNK_BYTES)
            for number, chunk in enumerate(chunks, start=1):
                trailer = bytes([lane | _MORE if number < len(chunks) else lane])
                store.queue_push(f"to the {self._peer}", chunk.numpy().tobytes() + trailer)

    def _receive_loop(self, store: dist.TCPStore) -> None:
        store.set_timeout(_NEVER)
        content = bytearray()
        while True:
            content += store.queue_pop(f"to the {self._me}")
            self._last_heard, lane = time.monotonic(), content[-1]
            if lane & _MORE:
                del content[-1]
                continue
            payload, content = torch.frombuffer(content, dtype=torch.uint8)[:-1], bytearray()
            if lane == _CLOSE_LANE:
                self._failure = self._failure or PeerClosed(self._peer, from_json_bytes(payload))
                # An empty reply acknowledges the peer's closing message.
                self.send(_CLOSE_LANE, as_json_bytes({}))
                return
            self._lanes[lane].put(payload)

    def _heartbeat_loop(self, store: dist.TCPStore) -> None:
        """The edge increments a counter: the store's reply is the cloud's heartbeat, and the new count the edge's."""
        last, seconds = None, min(self._timeouts.silence, float(store.get("silence"))) / 10
        while not self._closing.wait(seconds):
            count = store.add("pulse", 1 if self._me == "edge" else 0)
            if count != last:
                last, self._last_heard = count, time.monotonic()

    def _guarded(self, loop: Callable[[dist.TCPStore], None], store: dist.TCPStore) -> None:
        try:
            loop(store)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            self._fail(f"the connection broke ({cause})")

    def _fail(self, cause: str) -> None:
        self._failure = self._failure or TrainingFailed(
            f"lost the {self._peer}: {cause}. Start both sides again, each with its --output_dir and with "
            "--resume_from_checkpoint auto."
        )


@dataclass(frozen=True)
class Lane:
    """One lane of a connection, as a link's `Channel`.

    The connection always receives ahead, so `expect` does nothing.
    """

    connection: Connection
    number: int

    def send(self, payload: Tensor) -> None:
        self.connection.send(self.number, payload)

    def expect(self, size: int) -> None:
        pass

    def receive(self) -> Tensor:
        return self.connection.receive(self.number)

    def flush(self) -> None:
        pass


def _client(address: Address, seconds: float) -> dist.TCPStore:
    try:
        return dist.TCPStore(*address, is_master=False, wait_for_workers=False, timeout=timedelta(seconds=seconds))
    except dist.DistError as error:
        raise TrainingFailed(f"cannot connect to {address}: {str(error).splitlines()[0]}") from error


def _hang_up(address: Address) -> None:
    """Shut down this process's sockets to the store. Its client cannot interrupt a call, and does not expose them."""
    for connection in psutil.Process().net_connections("tcp"):
        # The client reaches an IPv4 host through an IPv6 socket.
        if connection.raddr in (address, (f"::ffff:{address.host}", address.port)):
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as own:
                own.shutdown(socket.SHUT_RDWR)


def _wait_until(is_done: Callable[[], bool], seconds: float, problem: str) -> None:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            raise TrainingFailed(
                f"{problem} within {seconds:g} s (--ddp_timeout). Check --cloud_address on both sides."
            )
        time.sleep(_POLL_SECONDS)
