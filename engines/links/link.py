"""One end of a cut: activations go one way over it, and their gradients the other."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from engines.links.activation_buffer import ActivationBuffer
from engines.links.codecs import Codec, Delta, Direct, MicroBatchInfo
from engines.links.quantiser import Quantiser, Uncompressed
from engines.settings import Settings
from engines.system.timeline import Timeline

logger = logging.getLogger(__name__)

_RECEIVES_AHEAD = 2


class Channel(Protocol):
    """Carries payloads to and from one peer, in order. None of it blocks but `receive`, and `flush`."""

    def send(self, payload: Tensor) -> None: ...

    def expect(self, size: int) -> None:
        """Let the next payload that was not yet announced arrive in the background."""

    def receive(self) -> Tensor: ...

    def flush(self) -> None: ...


class Stream:
    """One direction of a link. An end either sends on it or receives."""

    def __init__(self, name: str, channel: Channel, codec: Codec, timeline: Timeline) -> None:
        self._name, self._channel, self._codec, self._timeline = name, channel, codec, timeline
        self._unannounced: deque[MicroBatchInfo] = deque()
        self.bytes = 0

    def send(self, values: Tensor, load: MicroBatchInfo, micro_batch: int) -> None:
        with self._timeline.span("send", f"send {self._name}", micro_batch):
            payload = self._codec.encode(values.detach(), load)
            self._channel.send(payload)
        self.bytes += len(payload)

    def expect(self, loads: Sequence[MicroBatchInfo]) -> None:
        """These will be received, in this order."""
        self._unannounced = deque(loads)
        for _ in range(_RECEIVES_AHEAD):
            self._announce()

    def receive(self, load: MicroBatchInfo, micro_batch: int, device: torch.device) -> Tensor:
        with self._timeline.span("wait", f"wait for {self._name}", micro_batch):
            payload = self._channel.receive()
        with self._timeline.span("receive", f"receive {self._name}", micro_batch):
            self._announce()
            self.bytes += len(payload)
            return self._codec.decode(payload, load, device)

    def _announce(self) -> None:
        if self._unannounced:
            self._channel.expect(self._codec.size(self._unannounced.popleft()))


class Link:
    """`gradients` is None if nothing before the cut trains."""

    def __init__(
        self, channel: Channel, forward: Codec, backward: Codec | None, timeline: Timeline, name: str = "activations"
    ) -> None:
        self.channel = channel
        self.activations = Stream(name, channel, forward, timeline)
        self.gradients = Stream(f"the gradient of {name}", channel, backward, timeline) if backward else None
        self.buffer = forward.buffer if isinstance(forward, Delta) else None

    def take_bytes(self) -> int:
        """Those that have crossed, both ways, since the last call."""
        streams = [self.activations, *filter(None, [self.gradients])]
        total = sum(stream.bytes for stream in streams)
        for stream in streams:
            stream.bytes = 0
        return total

    def close(self) -> None:
        if self.buffer is not None:
            self.buffer.close()


def codecs_for(
    settings: Settings, channels: int, dtype: torch.dtype, lengths: Mapping[int, int] | None
) -> tuple[Codec, Codec]:
    """For activations and for gradients. `lengths` are those of the examples that a delta must remember, if any."""
    whole = Uncompressed(dtype)
    if settings.activation_compression == "none":
        return Direct(channels, whole, whole), Direct(channels, whole, whole)
    forward = Quantiser(settings.forward_bits, "fitted")
    backward = Direct(channels, whole, Quantiser(settings.backward_bits, "stochastic"))
    if lengths is None:
        return Direct(channels, whole, forward), backward
    memory = ActivationBuffer(lengths, channels, settings.compression_memory_bits, settings.compression_memory_dir)
    size = f"{memory.size / 1e9:,.1f} GB" if memory.size >= 1e9 else f"{memory.size / 1e6:,.1f} MB"
    logger.info(
        "Each end of a cut remembers %s tokens in %s, under %s.", f"{sum(lengths.values()):,}", size, memory.folder
    )
    return Delta(channels, whole, forward, memory, settings.compression_warmup_epochs), backward
