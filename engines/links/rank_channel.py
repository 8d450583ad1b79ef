"""A channel between two ranks of one run."""

from collections import deque
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from engines.distributed.world import World, peers_alive


class RankChannel:
    """Sends host tensors over gloo, whose transfers overlap with compute and run in both directions at once.

    A send waits only if `in_flight` earlier ones are still unconfirmed.
    """

    def __init__(self, world: World, peer: int, in_flight: int) -> None:
        self._group, self._peer, self._in_flight = world.group, peer, in_flight
        self._sends: deque[tuple[Any, Tensor]] = deque()
        self._receives: deque[tuple[Any, Tensor]] = deque()
        self._send_tags, self._receive_tags = count(), count()

    def send(self, payload: Tensor) -> None:
        with peers_alive():
            self._sends.append((dist.isend(payload, self._peer, self._group, next(self._send_tags) % 2**30), payload))
            if len(self._sends) > self._in_flight:
                self._sends.popleft()[0].wait()

    def expect(self, size: int) -> None:
        buffer = torch.empty(size, dtype=torch.uint8)
        with peers_alive():
            self._receives.append(
                (dist.irecv(buffer, self._peer, self._group, next(self._receive_tags) % 2**30), buffer)
            )

    def receive(self) -> Tensor:
        request, payload = self._receives.popleft()
        with peers_alive():
            request.wait()
        return payload

    def flush(self) -> None:
        with peers_alive():
            while self._sends:
                self._sends.popleft()[0].wait()
