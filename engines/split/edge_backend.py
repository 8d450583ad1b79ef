"""The edge's backend: its own layers and the loss, with the cloud's layers between them."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from engines.backends.base import MakeOptimizer, Scored, Step, weighted
from engines.backends.gathering import Gatherer
from engines.backends.pipeline.parts import ModelPart
from engines.backends.pipeline.stage_backend import StageBackend
from engines.backends.pipeline.stages import Boundary, Stage, run_schedule
from engines.config.run_config import RunConfig
from engines.data.loader import MicroBatch
from engines.links.codecs import MicroBatchInfo
from engines.models import bottleneck
from engines.models.source import ModelHandle
from engines.objectives.classification.objective import Classification
from engines.split.halves import HalfFormat, before_bottleneck
from engines.split.protocol import EDGE, LOSS, Handshake
from engines.split.remote import RemoteCloud

logger = logging.getLogger(__name__)


class EdgeBackend(StageBackend):
    _objective: Classification

    def __init__(
        self,
        handle: ModelHandle,
        part: ModelPart,
        objective: Classification,
        run_config: RunConfig,
        make_optimizer: MakeOptimizer,
        cloud: RemoteCloud,
        handshake: Handshake,
        buffered_lengths: Mapping[int, int] | None,
    ) -> None:
        super().__init__(handle, part, objective, run_config)
        self.checkpoint_format = HalfFormat(handle, part)
        self._start_optimizer(make_optimizer, self._trainable)
        self._remote, self._cloud, self._names_examples = cloud, cloud.rpc, buffered_lengths is not None
        self._hidden_link, self._logits = self._cloud.links(handshake, run_config, buffered_lengths, self.timeline)

    def accumulate(self, step: Step) -> list[Scored]:
        scored = self._run(step.micro_batches, step)
        with self.timeline.span("wait", "wait for the cloud's norm"):
            reply = self._cloud.receive()
        self._cloud_squared_norm, self._remote.signal = reply["squares"], reply["stop_signal"]
        return scored

    def update(self, divisor: float) -> float:
        squares = self._squared_norm(self._gradients().values()) + self._cloud_squared_norm
        self._cloud.send(
            do="update", squares=squares, divisor=divisor, rate=float(self.optimizer.param_groups[0]["lr"])
        )
        return self._step(squares, divisor)

    @torch.no_grad()
    def infer(self, micro_batches: Sequence[MicroBatch]) -> list[Scored]:
        scored = self._run(micro_batches, None)
        self.traffic()
        return scored

    @property
    def rank_name(self) -> str:
        return "edge"

    def traffic(self) -> dict[str, int]:
        return {"link_bytes": self._hidden_link.take_bytes() + self._logits.take_bytes()}

    def gatherer(self, names: Sequence[str]) -> Gatherer:
        if size := sum(4 * self.shapes[name].numel() for name in self._elsewhere.intersection(names)):
            logger.info("Fetching the cloud's part of the model, %s MB.", f"{size / 1e6:,.1f}")
        return _FetchingGatherer(self.world, self.shapes, self._local_slices(names), fetch=self._fetch)

    def close(self) -> None:
        self._hidden_link.close()

    @torch.no_grad()
    def activations(self, micro_batches: Iterable[MicroBatch]) -> Tensor:
        """The hidden states that enter the bottleneck, with dropout off."""
        self.model.eval()
        with self._objective.active(self.model):
            return torch.cat(
                [self._forward(micro, None, before_bottleneck(self._part)).cpu() for micro in micro_batches]
            )

    def take_factors(self, factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Load the bottleneck's factors. Returns those that belong to the cloud, by the model's names."""
        named = {name: factors[key] for name in self.shapes if (key := bottleneck.factor_name(name))}
        self.load(named.items())
        return {name: tensor for name, tensor in named.items() if name in self._elsewhere}

    def _fetch(self, names: Sequence[str]) -> dict[str, Tensor]:
        self._cloud.send(do="fetch", names=names)
        return dict(self._cloud.receive_tensors({name: self.shapes[name] for name in names}))

    def _run(self, micro_batches: Sequence[MicroBatch], step: Step | None) -> list[Scored]:
        infos, scored = self._micro_batch_infos(micro_batches, step), []
        header: dict[str, Any] = {"lengths": [info.lengths for info in infos]}
        if step is None:
            self._cloud.send(do="infer", **header)
        else:
            examples = [info.examples for info in infos] if self._names_examples else None
            self._cloud.send(do="step", number=step.number, epoch=step.epoch, examples=examples, **header)

        def layers(number: int, _: Tensor | None) -> Tensor:
            if step is not None:
                step.seed_dropout(self.mesh, number, EDGE)
            return self._forward(micro_batches[number], None)

        def loss(number: int, logits: Tensor | None) -> Tensor:
            micro = micro_batches[number]
            output = self._objective.loss_from_outputs(logits, self.model, micro.batch.to(self.world.device))
            scored.append(Scored.of(micro, output))
            return weighted(output.loss, step.weight) if step else output.loss

        returned = Boundary(self._logits, [MicroBatchInfo([1] * len(info.lengths)) for info in infos])
        first = Stage(EDGE, layers, None, Boundary(self._hidden_link, infos), self.timeline, self.world.device)
        last = Stage(LOSS, loss, returned, None, self.timeline, self.world.device, "loss ")
        run_schedule([first, last], LOSS + 1, len(infos))
        return scored


class _FetchingGatherer(Gatherer):
    """Fetches from the cloud the tensors that the edge lacks, only as they are asked for."""

    def __init__(self, *arguments: Any, fetch: Callable[[Sequence[str]], dict[str, Tensor]]) -> None:
        super().__init__(*arguments)
        self._fetch = fetch

    def to_each(self, wanted: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        (names,) = wanted
        missing = [name for name in names if name not in self._mine]
        tensors = super().to_each([[name for name in names if name in self._mine]])
        if missing:
            tensors |= self._fetch(missing)
        return tensors
