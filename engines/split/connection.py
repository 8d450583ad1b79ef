"""Messages between two programs that no launcher joined, through one port of a torch.distributed TCPStore.

gloo would have both sides listen on ports of its own choosing, which no tunnel or NAT lets through. Here one side
listens and the other only connects. A message is bytes: what they mean is the receiver's business.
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
"""The store takes values of up to 8 MiB. Each chunk ends in a byte with its lane, and with `_MORE` if others follow."""
_MORE = 0x80
_FAREWELL = 0x7F
_POLL_SECONDS = 0.2
_PARTING_SECONDS = 5
_NEVER = timedelta(days=20)


@dataclass(frozen=True)
class Timeouts:
    """In seconds: with no sign of life from the other side; and with one, but no message."""

    silence: float
    waiting: float


class PeerClosed(TrainingFailed):
    """The other side has ended, and said how."""

    def __init__(self, side: str, words: dict[str, Any]) -> None:
        cause = f"on the {side}: {words['message']}" if "message" in words else None
        super().__init__(cause or f"the {side} has failed. Its own output says why.")
        self.outcome = words


class Connection:
    """Threads send, receive and watch for signs of life, so a transfer goes on while the caller computes."""

    def __init__(self, address: Address, patience: Timeouts, server: dist.TCPStore | None) -> None:
        self._address, self._server, self._patience = address, server, patience
        self._me, self._peer = ("edge", "cloud") if server is None else ("cloud", "edge")
        self._outbox: queue.SimpleQueue[tuple[int, Tensor]] = queue.SimpleQueue()
        self._lanes = [queue.SimpleQueue[Tensor]() for _ in range(_FAREWELL)]
        self._failure: TrainingFailed | None = None
        self._closing = threading.Event()
        self._heard = time.monotonic()
        works = (self._keep_sending, self._keep_receiving, self._keep_watch)
        stores = [_client(address, patience.silence) for _ in works]
        self._threads = [
            threading.Thread(target=self._guarded, args=pair, daemon=True) for pair in zip(works, stores, strict=True)
        ]
        for thread in self._threads:
            thread.start()

    @classmethod
    def listen(cls, address: Address, patience: Timeouts) -> Self:
        """Wait for the other side to connect."""
        try:
            # Left to itself, the store would listen on every interface.
            listener = socket.create_server(address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET)
        except OSError as error:
            raise UsageError(f"cannot listen on --cloud_address {address}: {error.strerror}.") from error
        server = dist.TCPStore(*address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        server.set("silence", str(patience.silence))
        logger.info("Waiting for the edge on %s.", address)
        _wait_until(lambda: server.add("edges", 0) > 0, patience.waiting, f"no edge connected to {address}")
        return cls(address, patience, server)

    @classmethod
    def connect(cls, address: Address, patience: Timeouts, check: Callable[[], None] = lambda: None) -> Self:
        """Wait for the other side to listen, and to be free. `check` may raise, if there is no point in that."""

        def is_taken() -> bool:
            check()
            try:
                # The store's own attempts would be loud, and deaf to Ctrl-C.
                socket.create_connection(address, patience.silence).close()
                store = _client(address, min(patience.silence, 5))
                # Another job's ranks may meet at this port, and their store would take an edge's messages too.
                return store.check(["silence"]) and store.add("edges", 1) == 1
            except (OSError, RuntimeError):
                return False

        if not is_taken():
            logger.info("Waiting for the cloud at %s.", address)
            _wait_until(is_taken, patience.waiting, f"no cloud that is free answered at {address}")
        return cls(address, patience, None)

    def send(self, lane: int, payload: Tensor) -> None:
        """It returns at once, so the payload must not be written to afterwards."""
        self._outbox.put((lane, payload))

    def receive(self, lane: int) -> Tensor:
        started, inbox = time.monotonic(), self._lanes[lane]
        while True:
            # Read first: what came before a farewell is still delivered.
            failure = self._failure
            try:
                return inbox.get(block=failure is None, timeout=_POLL_SECONDS)
            except queue.Empty:
                now = time.monotonic()
            if failure is not None:
                raise failure
            if now - self._heard > self._patience.silence:
                self._fail(f"nothing was heard of it for {self._patience.silence:g} s (--link_timeout)")
            elif now - started > self._patience.waiting:
                self._fail(f"it is alive, but has not answered for {self._patience.waiting:g} s (--ddp_timeout)")

    def close(self, words: dict[str, Any]) -> None:
        """The other side gets `words` as a `PeerClosed`, if it can still be reached."""
        is_lost = self._failure is not None and not isinstance(self._failure, PeerClosed)
        self.send(_FAREWELL, as_json_bytes(words))
        self._closing.set()
        give_up = time.monotonic() + _PARTING_SECONDS
        for thread in () if is_lost else self._threads:
            thread.join(max(give_up - time.monotonic(), 0))
        # A thread that woke up within torch while Python exits would abort the process, so all are woken now.
        if self._server is None:
            _hang_up(self._address)
        self._server = None
        for thread in self._threads:
            thread.join(_PARTING_SECONDS)

    def _keep_sending(self, store: dist.TCPStore) -> None:
        lane = None
        while lane != _FAREWELL:
            lane, payload = self._outbox.get()
            chunks = payload.split(_CHUNK_BYTES)
            for number, chunk in enumerate(chunks, start=1):
                trailer = bytes([lane | _MORE * (number < len(chunks))])
                store.queue_push(f"to the {self._peer}", chunk.numpy().tobytes() + trailer)

    def _keep_receiving(self, store: dist.TCPStore) -> None:
        store.set_timeout(_NEVER)
        content = bytearray()
        while True:
            content += store.queue_pop(f"to the {self._me}")
            self._heard, lane = time.monotonic(), content[-1]
            if lane & _MORE:
                del content[-1]
                continue
            payload, content = torch.frombuffer(content, dtype=torch.uint8)[:-1], bytearray()
            if lane == _FAREWELL:
                self._failure = self._failure or PeerClosed(self._peer, from_json_bytes(payload))
                # An empty one in return tells the other side that its own has arrived.
                self.send(_FAREWELL, as_json_bytes({}))
                return
            self._lanes[lane].put(payload)

    def _keep_watch(self, store: dist.TCPStore) -> None:
        """The edge counts up. That it gets an answer shows that the cloud lives, and the count that the edge does."""
        last, seconds = None, min(self._patience.silence, float(store.get("silence"))) / 10
        while not self._closing.wait(seconds):
            if (count := store.add("pulse", int(self._me == "edge"))) != last:
                last, self._heard = count, time.monotonic()

    def _guarded(self, work: Callable[[dist.TCPStore], None], store: dist.TCPStore) -> None:
        try:
            work(store)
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
    """One of a wire's streams of messages, as a link's channel. The wire always receives ahead, whatever the size."""

    wire: Connection
    number: int

    def send(self, payload: Tensor) -> None:
        self.wire.send(self.number, payload)

    def expect(self, size: int) -> None:
        pass

    def receive(self) -> Tensor:
        return self.wire.receive(self.number)

    def flush(self) -> None:
        pass


def _client(address: Address, seconds: float) -> dist.TCPStore:
    try:
        return dist.TCPStore(*address, is_master=False, wait_for_workers=False, timeout=timedelta(seconds=seconds))
    except dist.DistError as error:
        raise TrainingFailed(f"cannot connect to {address}: {str(error).splitlines()[0]}") from error


def _hang_up(address: Address) -> None:
    """A store's client has no way to interrupt a call, nor does it show its socket."""
    for connection in psutil.Process().net_connections("tcp"):
        # It reaches an IPv4 host through an IPv6 socket.
        if connection.raddr in (address, (f"::ffff:{address.host}", address.port)):
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as own:
                own.shutdown(socket.SHUT_RDWR)


def _wait_until(is_done: Callable[[], bool], seconds: float, complaint: str) -> None:
    give_up = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > give_up:
            raise TrainingFailed(
                f"{complaint} within {seconds:g} s (--ddp_timeout). Check --cloud_address on both sides."
            )
        time.sleep(_POLL_SECONDS)
