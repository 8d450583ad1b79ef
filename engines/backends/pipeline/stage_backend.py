"""Base of the backends whose rank holds only some consecutive layers of the model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from engines.backends.autocast import AutocastBackend
from engines.backends.base import Step
from engines.backends.pipeline.parts import ModelPart
from engines.config.run_config import RunConfig
from engines.data.loader import MicroBatch
from engines.data.tokens import TokenPositions
from engines.links.codecs import MicroBatchInfo
from engines.models.overriding import overriding
from engines.models.source import ModelHandle
from engines.objectives.base import Objective


class StageBackend(AutocastBackend):
    """Where its methods take a `step`, None means evaluation."""

    def __init__(self, handle: ModelHandle, part: ModelPart, objective: Objective, run_config: RunConfig) -> None:
        self._part, self._objective = part, objective
        elsewhere = part.leave_out_the_rest(handle)
        super().__init__(handle, run_config.mesh, run_config.dtype, run_config.settings.max_grad_norm, elsewhere)

    def _micro_batch_infos(self, micro_batches: Sequence[MicroBatch], step: Step | None) -> list[MicroBatchInfo]:
        epoch, infos = step.epoch if step else None, []
        earlier: set[int] = set()
        for micro in micro_batches:
            lengths = TokenPositions.of(micro.batch).lengths
            infos.append(MicroBatchInfo(lengths, micro.examples, epoch, earlier.intersection(micro.examples)))
            earlier.update(micro.examples)
        return infos

    def _forward(self, micro: MicroBatch, received: Tensor | None, part: ModelPart | None = None) -> Any:
        """Run the part on `received`, the hidden states with a row for each real token.

        Returns the same at the part's end, or the `LossOutput` if the part ends the model.
        """
        part, tokens, batch = part or self._part, TokenPositions.of(micro.batch), micro.batch.to(self.world.device)
        # A link decodes to fp32, and the model must compute as it would with no link in it.
        is_bf16 = self._dtype == torch.bfloat16 and self._objective.layers.keeps_bf16
        hidden = None if received is None else tokens.hidden_of(received.bfloat16() if is_bf16 else received)
        # A dense gradient of the embedding table for each of many small micro-batches would cost more than a layer.
        with self._autocast(), overriding(part.structure.model.get_input_embeddings(), sparse=True):
            output = part.run(lambda: self._objective.compute_loss(self.model, batch), hidden)
        return output if part.end is None else tokens.rows_of(output)
