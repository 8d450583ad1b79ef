"""Scores every example exactly once, with the same result on any number of ranks."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engines.backends.base import Backend
from engines.backends.step import Scored
from engines.batching.feed import Feed
from engines.batching.order import Position
from engines.objectives.base import Objective
from engines.reporting.metrics_file import finite
from engines.seeds import seed_all
from engines.world import World


@dataclass(frozen=True)
class Evaluator:
    backend: Backend
    objective: Objective

    def run(self, feeds: Mapping[str, Feed], between_steps: Callable[[], object] = lambda: None) -> dict[str, Any]:
        """Collective. Each feed's figures are prefixed with its name. `between_steps` may raise to end it early."""
        self.backend.agree_on_buffers()
        self.backend.model.eval()
        return {
            f"{prefix}_{name}": value
            for prefix, feed in feeds.items()
            for name, value in finite(self._figures(feed, between_steps)).items()
        }

    def predictions(self, feed: Feed) -> Tensor | None:
        """Collective. What the objective keeps of each example, in the dataset's order."""
        self.backend.model.eval()
        return self._pass(feed, lambda: None)[1]

    def _figures(self, feed: Feed, between_steps: Callable[[], object]) -> dict[str, Any]:
        totals, predictions = self._pass(feed, between_steps)
        loss_sum, count, _, samples = self.backend.world.sum(totals.read())
        loss = loss_sum / count if count else math.nan
        return {"loss": loss, **self.objective.metrics(loss, predictions), "samples": int(samples)}

    def _pass(self, feed: Feed, between_steps: Callable[[], object]) -> tuple["Totals", Tensor | None]:
        world = self.backend.world
        totals = Totals()
        examples: list[int] = []
        predictions: list[Tensor] = []
        with closing(feed.steps(Position(), feed.order.steps_per_epoch)) as steps:
            for number in range(feed.order.steps_per_epoch):
                with world.together():
                    step = next(steps)
                seed_all(world.device, feed.order.seed, "evaluation", number)
                with self.objective.active(self.backend.model):
                    scored = self.backend.infer(step)
                totals.add(scored)
                for micro, outcome in scored:
                    if outcome.predictions is not None:
                        examples += micro.examples
                        predictions.append(outcome.predictions[: len(micro.examples)])
                between_steps()
        return totals, _in_order(predictions, examples, world)


class Totals:
    """Sums over micro-batches. They stay on the device until `read` asks for them, so no micro-batch waits."""

    def __init__(self, scored: Iterable[Scored] = ()) -> None:
        self._loss: Tensor | float = 0.0
        self._count: Tensor | float = 0.0
        self._tokens = self._examples = 0
        self.add(scored)

    def add(self, scored: Iterable[Scored]) -> None:
        for micro, (loss, count, _) in scored:
            if micro.examples:
                self._loss = self._loss + loss.double()
                self._count = self._count + (count.double() if isinstance(count, Tensor) else count)
                self._tokens += micro.batch.tokens
                self._examples += len(micro.examples)

    def read(self) -> list[float]:
        """This rank's loss, its count, the tokens and the examples. It waits for the device once."""
        loss, count = self._loss, self._count
        if isinstance(loss, Tensor) and isinstance(count, Tensor) and count.device == loss.device:
            loss, count = torch.stack([loss.reshape(()), count.reshape(())]).tolist()
        return [float(loss), float(count), self._tokens, self._examples]


def _in_order(predictions: list[Tensor], examples: list[int], world: World) -> Tensor | None:
    """Collective. Of the ranks that share a model, only one has predictions; the others learn their form from it."""
    forms = world.gather([predictions[0].shape[1:], str(predictions[0].dtype)] if predictions else None)
    if not any(forms):
        return None
    shape, dtype = next(filter(None, forms))
    rows = torch.cat(predictions) if predictions else torch.empty(0, dtype=getattr(torch, dtype.removeprefix("torch.")))
    places = torch.cat(world.gather_vectors(torch.tensor(examples, dtype=torch.int64)))
    everyones = torch.cat(world.gather_vectors(rows.cpu().flatten())).view(-1, *shape)
    return everyones[places.argsort()]
