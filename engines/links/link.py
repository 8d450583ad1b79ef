"""One end of the link between two stages: activations cross it in one direction, and their gradients in the other."""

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
    """Carries payloads to and from one peer, in order. Only `receive` and `flush` block."""

    def send(self, payload: Tensor) -> None: ...

    def expect(self, size: int) -> None:
        """Start receiving the next unannounced payload in the background."""

    def receive(self) -> Tensor: ...

    def flush(self) -> None: ...


class Stream:
    """One direction of a link. Each end either sends on it or receives from it."""

    def __init__(self, name: str, channel: Channel, codec: Codec, timeline: Timeline) -> None:
        self._name, self._channel, self._codec, self._timeline = name, channel, codec, timeline
        self._unannounced: deque[MicroBatchInfo] = deque()
        self.bytes = 0

    def send(self, values: Tensor, info: MicroBatchInfo, micro_batch: int) -> None:
        with self._timeline.span("send", f"send {self._name}", micro_batch):
            payload = self._codec.encode(values.detach(), info)
            self._channel.send(payload)
        self.bytes += len(payload)

    def expect(self, infos: Sequence[MicroBatchInfo]) -> None:
        """Announce the micro-batches that will be received, in order."""
        self._unannounced = deque(infos)
        for _ in range(_RECEIVES_AHEAD):
            self._announce()

    def receive(self, info: MicroBatchInfo, micro_batch: int, device: torch.device) -> Tensor:
        with self._timeline.span("wait", f"wait for {self._name}", micro_batch):
            payload = self._channel.receive()
        with self._timeline.span("receive", f"receive {self._name}", micro_batch):
            self._announce()
            self.bytes += len(payload)
            return self._codec.decode(payload, info, device)

    def _announce(self) -> None:
        if self._unannounced:
            self._channel.expect(self._codec.size(self._unannounced.popleft()))


class Link:
    """`gradients` is None if no parameter before the link is trainable."""

    def __init__(
        self, channel: Channel, forward: Codec, backward: Codec | None, timeline: Timeline, name: str = "activations"
    ) -> None:
        self.channel = channel
        self.activations = Stream(name, channel, forward, timeline)
        self.gradients = Stream(f"the gradient of {name}", channel, backward, timeline) if backward else None
        self.buffer = forward.buffer if isinstance(forward, Delta) else None

    def take_bytes(self) -> int:
        """Return the bytes transferred in both directions since the last call."""
        streams = [stream for stream in (self.activations, self.gradients) if stream is not None]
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
    """Return the codecs for activations and for gradients.

    For delta compression, `lengths` has the tokens of each example that the activation buffer must hold.
    """
    uncompressed = Uncompressed(dtype)
    if settings.activation_compression == "none":
        return Direct(channels, uncompressed, uncompressed), Direct(channels, uncompressed, uncompressed)
    forward = Quantiser(settings.forward_bits, "fitted")
    backward = Direct(channels, uncompressed, Quantiser(settings.backward_bits, "stochastic"))
    if lengths is None:
        return Direct(channels, uncompressed, forward), backward
    buffer = ActivationBuffer(lengths, channels, settings.compression_memory_bits, settings.compression_memory_dir)
    size = f"{buffer.size / 1e9:,.1f} GB" if buffer.size >= 1e9 else f"{buffer.size / 1e6:,.1f} MB"
    logger.info(
        "The activation buffer at each end of a link holds %s tokens in %s, under %s.",
        f"{sum(lengths.values()):,}",
        size,
        buffer.folder,
    )
    return Delta(channels, uncompressed, forward, buffer, settings.compression_warmup_epochs), backward
