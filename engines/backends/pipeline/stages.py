"""A stage's forward and backward passes, in the order of DeepSpeed's one-forward-one-backward schedule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

import torch
from deepspeed.runtime.pipe.schedule import BackwardPass, ForwardPass, TrainSchedule
from torch import Tensor

from engines.links.codecs import MicroBatchInfo
from engines.links.link import Link
from engines.system.timeline import Timeline


@dataclass(frozen=True)
class Boundary:
    """A link to the next or previous stage, and what each micro-batch of a step sends over it."""

    link: Link
    infos: Sequence[MicroBatchInfo]


@dataclass
class Stage:
    """One stage's work on one step.

    `compute` takes a micro-batch's number and the rows received from `before`. It returns the rows to send to `after`,
    or, on the last stage, the loss to call `backward` on.
    """

    number: int
    compute: Callable[[int, Tensor | None], Tensor]
    before: Boundary | None
    after: Boundary | None
    timeline: Timeline
    device: torch.device
    prefix: str = ""
    """Tells its passes from those of another stage on the same timeline."""
    _awaiting_backward: dict[int, tuple[Tensor | None, Tensor]] = field(default_factory=dict)

    def forward(self, micro_batch: int) -> None:
        before, after, received = self.before, self.after, None
        # If nothing up to here trains, no gradient comes back, even if the model asks for one for its embeddings.
        needs_grad = torch.is_grad_enabled() and (after is None or after.link.gradients is not None)
        if before is not None:
            received = before.link.activations.receive(before.infos[micro_batch], micro_batch, self.device)
            received.requires_grad_(before.link.gradients is not None and torch.is_grad_enabled())
        with self.timeline.span("compute", f"{self.prefix}forward", micro_batch), torch.set_grad_enabled(needs_grad):
            output = self.compute(micro_batch, received)
        if after is not None:
            after.link.activations.send(output, after.infos[micro_batch], micro_batch)
        if torch.is_grad_enabled():
            self._awaiting_backward[micro_batch] = received, output

    def backward(self, micro_batch: int) -> None:
        before, after, gradient = self.before, self.after, None
        received, output = self._awaiting_backward.pop(micro_batch)
        if after is not None and after.link.gradients is not None:
            gradient = after.link.gradients.receive(after.infos[micro_batch], micro_batch, self.device)
        if output.requires_grad:
            with self.timeline.span("compute", f"{self.prefix}backward", micro_batch):
                output.backward(gradient)
        if before is not None and before.link.gradients is not None:
            assert received is not None
            assert received.grad is not None
            before.link.gradients.send(received.grad, before.infos[micro_batch], micro_batch)


def run_schedule(own: Sequence[Stage], stages: int, micro_batches: int) -> None:
    """Run this process's stages (`own`), of `stages` in all. With gradients off, run only their forward passes.

    DeepSpeed's schedule gives the order of the passes. Transfers are made as early as they can be: a send starts when
    its values exist, and a receive is posted ahead, so both overlap with the stage's compute.
    """
    trains = torch.is_grad_enabled()
    for stage in own:
        if stage.before is not None:
            stage.before.link.activations.expect(stage.before.infos)
        if trains and stage.after is not None and stage.after.link.gradients is not None:
            stage.after.link.gradients.expect(stage.after.infos)
    forwards, backwards = ({stage.number: count() for stage in own} for _ in range(2))
    for tick in zip(*(TrainSchedule(micro_batches, stages, stage.number).steps() for stage in own), strict=True):
        due = [(stage, {type(instruction) for instruction in each}) for stage, each in zip(own, tick, strict=True)]
        for stage, kinds in due:
            if ForwardPass in kinds:
                stage.forward(next(forwards[stage.number]))
        for stage, kinds in reversed(due):
            if BackwardPass in kinds and trains:
                stage.backward(next(backwards[stage.number]))
    for stage in own:
        for boundary in filter(None, (stage.before, stage.after)):
            with stage.timeline.span("wait", "wait for sends to end"):
                boundary.link.channel.flush()
