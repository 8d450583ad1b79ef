"""The cloud's backend: the layers after the split point, and the head. Of each example it knows only the length."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from engines.backends.base import Scored, Step
from engines.backends.optimizer_layout import bind_optimizer
from engines.backends.pipeline.parts import ModelPart
from engines.backends.pipeline.stage_backend import StageBackend
from engines.backends.pipeline.stages import Boundary, Stage, run_schedule
from engines.config.run_config import RunConfig
from engines.data.dataset import as_data
from engines.data.loader import MicroBatch
from engines.links.codecs import MicroBatchInfo
from engines.models.source import ModelHandle
from engines.objectives.classification.objective import Prediction
from engines.optim import optimizers
from engines.split.halves import HalfFormat
from engines.split.protocol import CLOUD, LOSS, Handshake, RpcChannel


class CloudBackend(StageBackend):
    def __init__(
        self,
        handle: ModelHandle,
        part: ModelPart,
        run_config: RunConfig,
        edge: RpcChannel,
        handshake: Handshake,
        buffered_lengths: Mapping[int, int] | None,
    ) -> None:
        objective, settings = Prediction(as_data([_blank(1)], "a blank example")), run_config.settings
        self._collator = objective.prepare(handle.model, settings, run_config.world.device, has_collator=False)
        super().__init__(handle, part, objective, run_config)
        self.checkpoint_format = HalfFormat(handle, part)
        self._start_optimizer(lambda model: optimizers.from_settings(model, settings, None), self._trainable)
        bind_optimizer(self)
        self._hidden_link, self._logits = edge.links(handshake, run_config, buffered_lengths, self.timeline)
        self.squared_norm = 0.0
        """Of this side's gradient after `accumulate`. Set it to the complete model's before `update`."""

    def blanks(self, lengths: Sequence[Sequence[int]], examples: Sequence[list[int]] | None) -> list[MicroBatch]:
        """Micro-batches that give the model the right masks and positions. Their ids are never looked up."""
        numbers = examples or [list(range(len(each))) for each in lengths]
        return [
            MicroBatch(self._collator.collate(list(map(_blank, each)), own), own)
            for each, own in zip(lengths, numbers, strict=True)
        ]

    def accumulate(self, step: Step) -> list[Scored]:
        self.model.train()
        self._run(step.micro_batches, step)
        self.squared_norm = self._squared_norm(self._gradients().values())
        return []

    def update(self, divisor: float) -> float:
        return self._step(self.squared_norm, divisor)

    @torch.no_grad()
    def infer(self, micro_batches: Sequence[MicroBatch]) -> list[Scored]:
        self.model.eval()
        self._run(micro_batches, None)
        return []

    def close(self) -> None:
        self._hidden_link.close()

    def _run(self, micro_batches: Sequence[MicroBatch], step: Step | None) -> None:
        def layers(number: int, received: Tensor | None) -> Tensor:
            if step is not None:
                step.seed_dropout(self.mesh, number, CLOUD)
            return self._forward(micro_batches[number], received).predictions

        before = Boundary(self._hidden_link, self._micro_batch_infos(micro_batches, step))
        after = Boundary(self._logits, [MicroBatchInfo([1] * len(micro.examples)) for micro in micro_batches])
        with self._objective.active(self.model):
            run_schedule(
                [Stage(CLOUD, layers, before, after, self.timeline, self.world.device)], LOSS + 1, len(micro_batches)
            )


def _blank(length: int) -> tuple[dict[str, list[int]], int]:
    return {"input_ids": [0] * length}, 0
