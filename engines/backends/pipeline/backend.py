"""The pipeline backend: each rank of a replica holds consecutive layers, and micro-batches flow through them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engines.backends.base import MakeOptimizer, Scored, Step, weighted
from engines.backends.pipeline.parts import stages_of
from engines.backends.pipeline.stage_backend import StageBackend
from engines.backends.pipeline.stages import Boundary, Stage, run_schedule
from engines.config.run_config import RunConfig
from engines.data.loader import MicroBatch
from engines.distributed.world import peers_alive
from engines.errors import UsageError
from engines.links.link import Link, codecs_for
from engines.links.rank_channel import RankChannel
from engines.models.families import ModelStructure
from engines.models.source import ModelHandle
from engines.models.transformers_adapter import tied_copies
from engines.objectives.base import Objective
from engines.storage import shards

logger = logging.getLogger(__name__)

_BUCKET_BYTES = 50_000_000


class PipelineBackend(StageBackend):
    """Every stage reads the replica's examples for itself, so only hidden states and their gradients are sent.

    `layers` has the number of layers of each stage. `buffered_lengths` has the token counts of this replica's examples,
    for delta compression.
    """

    def __init__(
        self,
        handle: ModelHandle,
        structure: ModelStructure,
        objective: Objective,
        run_config: RunConfig,
        make_optimizer: MakeOptimizer | None,
        layers: Sequence[int],
        buffered_lengths: Mapping[int, int] | None,
    ) -> None:
        mesh, parts = run_config.mesh, stages_of(structure, layers)
        super().__init__(handle, parts[mesh.pp_rank], objective, run_config)
        logger.info("The stages have %s layers.", " + ".join(map(str, layers)))

        self._has_stepped = False
        self._holders: dict[str, tuple[int, ...]] = defaultdict(tuple)
        for stage, part in enumerate(parts):
            for name in part.parameter_names(handle):
                if self.parameters[name].requires_grad:
                    self._holders[name] += (stage,)
        with self.world.together():
            self._before = self._link(mesh.pp_rank - 1, run_config, structure.hidden_size, buffered_lengths)
            self._after = self._link(mesh.pp_rank + 1, run_config, structure.hidden_size, buffered_lengths)
        if make_optimizer is not None:
            self._prepare_updates(make_optimizer, shares_optimizer=run_config.zero_stage == 1)

    def accumulate(self, step: Step) -> list[Scored]:
        scored = self._run(step.micro_batches, step)
        if not self._has_stepped:
            with self.world.together():
                self._check_loss_uses_own_parameters()
        gradients, self._has_stepped = self._gradients(), True
        # In this order the copies of a tied gradient come out equal to the last bit, whatever the number of replicas.
        if self.mesh.dp_size > 1:
            with self.timeline.span("send", "add up the replicas' gradients"):
                _all_reduce(list(gradients.values()), self._dp_group)
        for stages, (names, group) in self._tied.items():
            if self.mesh.pp_rank in stages:
                with self.timeline.span("send", "add up tied gradients"):
                    _all_reduce([gradients[name] for name in names], group)
        return scored

    def update(self, divisor: float) -> float:
        mesh = self.mesh
        counted = (gradient for name, gradient in self._gradients().items() if self._holders[name][0] == mesh.pp_rank)
        norm = self._step(self.world.sum([self._squared_norm(counted) if mesh.dp_rank == 0 else 0.0])[0], divisor)
        for replica in sorted(set(self._owners.values())):
            updated = [self._trainable[name] for name, owner in self._owners.items() if owner == replica]
            _broadcast(updated, mesh.rank_of(replica=replica), self._dp_group)
        return norm

    def infer(self, micro_batches: Sequence[MicroBatch]) -> list[Scored]:
        with torch.no_grad():
            return self._run(micro_batches, None)

    @property
    def rank_name(self) -> str:
        return f"{super().rank_name}, stage {self.mesh.pp_rank}"

    def traffic(self) -> dict[str, int]:
        metrics = {"link_bytes": int(self.world.sum([self._after.take_bytes() if self._after else 0])[0])}
        return metrics | ({"tied_bytes": self._tied_bytes} if self._tied_bytes else {})

    def close(self) -> None:
        for link in filter(None, (self._before, self._after)):
            link.close()

    def _check_loss_uses_own_parameters(self) -> None:
        if unexpected := sorted(name for name in self._elsewhere if self.parameters[name].grad is not None):
            raise UsageError(
                f"loss_fn reads {unexpected[0]}, which another stage trains. In a pipeline it may use only the model's "
                "outputs: for a penalty on the weights, use weight_decay or ZeRO."
            )

    def _link(
        self, stage: int, run_config: RunConfig, hidden_size: int, buffered_lengths: Mapping[int, int] | None
    ) -> Link | None:
        if not 0 <= stage < self.mesh.pp_size:
            return None
        # With this many in flight the schedule has received the oldest, so a send in training never waits.
        channel = RankChannel(self.world, self.mesh.rank_of(stage=stage), in_flight=self.mesh.pp_size + 2)
        forward, backward = codecs_for(run_config.settings, hidden_size, run_config.dtype, buffered_lengths)
        trains_before = any(stages[0] <= min(stage, self.mesh.pp_rank) for stages in self._holders.values())
        return Link(channel, forward, backward if trains_before else None, self.timeline)

    def _prepare_updates(self, make_optimizer: MakeOptimizer, *, shares_optimizer: bool) -> None:
        mesh = self.mesh
        self._dp_group = mesh.dp_group() if mesh.dp_size > 1 else None
        self._owners = _owners(self._trainable, mesh.dp_size) if shares_optimizer and mesh.dp_size > 1 else {}
        own = {name: p for name, p in self._trainable.items() if self._owners.get(name, mesh.dp_rank) == mesh.dp_rank}
        self._start_optimizer(make_optimizer, own)
        self._tied = {
            stages: ([name for name in self._holders if self._holders[name] == stages], mesh.pp_group(stages))
            for stages in sorted({stages for stages in self._holders.values() if len(stages) > 1})
        }
        # An all-reduce sends each value to all the other holders, and back.
        values = sum(self.shapes[name].numel() * 2 * (len(stages) - 1) for name, stages in self._holders.items())
        self._tied_bytes = 4 * values * mesh.dp_size
        if (0, mesh.pp_size - 1) in self._tied and tied_copies(self._part.structure.model):
            logger.info(
                "The tied embeddings' gradient crosses between the first and the last stage, %s MB a step. "
                "--freeze_embeddings avoids that.",
                f"{self._tied_bytes / 1e6:,.1f}",
            )

    def _run(self, micro_batches: Sequence[MicroBatch], step: Step | None) -> list[Scored]:
        # A stage's forward and backward call no collective, so a micro-batch with no examples need not run.
        micro_batches = [micro for micro in micro_batches if micro.examples]
        infos, scored = self._micro_batch_infos(micro_batches, step), []

        def compute(number: int, received: Tensor | None) -> Tensor:
            if step is not None:
                step.seed_dropout(self.mesh, number, self.mesh.pp_rank)
            output = self._forward(micro_batches[number], received)
            if self._after is not None:
                return output
            scored.append(Scored.of(micro_batches[number], output))
            return weighted(output.loss, step.weight) if step else output.loss

        before, after = (Boundary(link, infos) if link else None for link in (self._before, self._after))
        # The schedule assumes that transfers are instant. An idle stage before the last puts one more micro-batch in
        # flight, which keeps a slow link busy while both of its ends compute.
        place = self.mesh.pp_size if after is None else self.mesh.pp_rank
        stage = Stage(place, compute, before, after, self.timeline, self.world.device)
        run_schedule([stage], self.mesh.pp_size + 1, len(micro_batches))
        if step is None and self._after is not None:
            self._after.take_bytes()
        return scored


def _all_reduce(gradients: Sequence[Tensor], group: Any) -> None:
    _in_buckets(gradients, lambda flat: dist.all_reduce(flat, group=group))


def _broadcast(parameters: Sequence[Tensor], source: int, group: Any) -> None:
    _in_buckets(parameters, lambda flat: dist.broadcast(flat, source, group=group))


def _owners(parameters: Mapping[str, nn.Parameter], replicas: int) -> dict[str, int]:
    """ZeRO-1 without flattening: the replica that keeps each parameter's optimizer state, and updates it."""
    loads, owner_of = [0] * replicas, {}
    for name in sorted(parameters, key=lambda name: -parameters[name].numel()):
        owner_of[name] = loads.index(min(loads))
        loads[owner_of[name]] += parameters[name].numel()
    return owner_of


@torch.no_grad()
def _in_buckets(tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    for bucket in shards.group_by_size(((tensor, tensor.nbytes) for tensor in tensors), _BUCKET_BYTES):
        flat = torch.cat([tensor.flatten() for tensor in bucket]) if len(bucket) > 1 else bucket[0]
        with peers_alive():
            collective(flat)
        if len(bucket) > 1:
            for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(values.view_as(tensor))
