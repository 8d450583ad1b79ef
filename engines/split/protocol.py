"""The messages between the two sides: JSON, and tensors as raw numbers. docs/split.md lists what is sent."""

import importlib.metadata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engines.config.run_config import RunConfig
from engines.distributed.world import as_json_bytes, from_json_bytes
from engines.errors import TrainingFailed
from engines.links.codecs import Direct
from engines.links.link import Link, codecs_for
from engines.links.quantiser import Uncompressed
from engines.split.connection import Connection, Lane
from engines.system.timeline import Timeline

PROTOCOL = 2
"""Raise it with any change to the messages."""

SHARED_SETTINGS = (
    *("seed", "optim", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("bf16", "fp16", "packing", "fused_layers", "gradient_checkpointing", "logging_steps"),
    *("activation_compression", "forward_bits", "backward_bits"),
    *("compression_warmup_epochs", "compression_memory_bits"),
)
"""All the settings that the edge sends, and all that the cloud takes: none names a file."""

LAYOUT = "an edge and a cloud"

EDGE, CLOUD, LOSS = range(3)
"""A step is a pipeline of three stages. The last is the edge's again, so that the labels stay there."""

_CONTROL, _ACTIVATIONS, _LOGITS = range(3)
_FP32 = Uncompressed(torch.float32)


def release() -> str:
    return f"ds-finetune {importlib.metadata.version('ds-finetune')} (protocol {PROTOCOL})"


@dataclass(frozen=True)
class Handshake:
    """What both sides must know about the tensors that a step sends."""

    channels: int
    classes: int
    dtype: str
    returns_gradients: bool


@dataclass(frozen=True)
class RpcChannel:
    """Requests and replies over a connection, and the links for activations that share it."""

    connection: Connection

    def send(self, **message: Any) -> None:
        self.connection.send(_CONTROL, as_json_bytes(message))

    def receive(self) -> dict[str, Any]:
        return from_json_bytes(self.connection.receive(_CONTROL))

    def send_tensors(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.connection.send(_CONTROL, _FP32.encode(tensor.detach()).cpu())

    def receive_tensors(self, shapes: Mapping[str, torch.Size]) -> Iterable[tuple[str, Tensor]]:
        for name, shape in shapes.items():
            if len(payload := self.connection.receive(_CONTROL)) != _FP32.size(1, shape.numel()):
                raise TrainingFailed(f"the other side sent {len(payload)} bytes for {name}, which is {tuple(shape)}.")
            yield name, _FP32.decode(payload, 1, shape.numel()).view(shape)

    def links(
        self,
        handshake: Handshake,
        run_config: RunConfig,
        buffered_lengths: Mapping[int, int] | None,
        timeline: Timeline,
    ) -> tuple[Link, Link]:
        """The link from the edge to the cloud, and that from the cloud to the loss."""
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[handshake.dtype]
        forward, backward = codecs_for(run_config.settings, handshake.channels, dtype, buffered_lengths)
        logits = Direct(handshake.classes, _FP32, _FP32)
        return (
            Link(
                Lane(self.connection, _ACTIVATIONS),
                forward,
                backward if handshake.returns_gradients else None,
                timeline,
            ),
            Link(Lane(self.connection, _LOGITS), logits, logits, timeline, "logits"),
        )
