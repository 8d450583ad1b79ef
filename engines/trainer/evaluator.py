"""Evaluates every example exactly once, with the same result on any number of ranks."""

import bisect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engines.backends.base import Backend, Scored
from engines.data.loader import Loader, MicroBatch
from engines.data.parts import parts_of
from engines.data.sampler import Position
from engines.distributed.world import World
from engines.errors import MetricsFailed, UsageError
from engines.objectives.base import Objective
from engines.objectives.custom_metrics import padded
from engines.storage.metrics_file import finite
from engines.system.memory import memory_info
from engines.system.seeds import seed_all
from engines.trainer.generating import generation_metrics

# The rows, their padded table, the gathered parts, and those joined and put in order.
_COPIES_OF_OUTPUTS = 5

Predictions = Tensor | list[Tensor]
"""A row for each example; or, if the objective gives `prediction_counts`, a tensor of rows for each."""


@dataclass(frozen=True)
class Evaluator:
    backend: Backend
    objective: Objective

    def run(self, loaders: Mapping[str, Loader], between_steps: Callable[[], object] = lambda: None) -> dict[str, Any]:
        """Collective. Each loader's metrics are prefixed with its name. `between_steps` may raise to end it early."""
        self.backend.sync_buffers()
        return {
            f"{prefix}_{name}": value
            for prefix, loader in loaders.items()
            for name, value in finite(self._metrics(loader, between_steps)).items()
        }

    def predictions(self, loader: Loader) -> Predictions | None:
        """Collective. What the objective keeps of each example, in the dataset's order."""
        return self._infer(loader, lambda: None)[1]

    def infer(self, micro_batches: Sequence[MicroBatch]) -> list[Scored]:
        """Collective. Run these micro-batches in evaluation mode, without gradients."""
        self.backend.model.eval()
        with self.objective.active(self.backend.model):
            return self.backend.infer(micro_batches)

    def _metrics(self, loader: Loader, between_steps: Callable[[], object]) -> dict[str, Any]:
        totals, predictions, outputs = self._infer(loader, between_steps)
        sums = self.backend.world.sum([value for part in totals for value in part.read()])
        losses, counts, _, samples = (sums[column::4] for column in range(4))
        rows = predictions if isinstance(predictions, Tensor) else None
        metrics = self._loss_and_metrics(sum(losses), sum(counts), rows) | self._custom_metrics(outputs)
        if isinstance(predictions, list):
            metrics |= self.objective.dataset_metrics(predictions, loader.data.dataset)
        for number, (name, examples) in enumerate(parts_of(loader.data.dataset).items()):
            own = None if rows is None else rows[examples.start : examples.stop]
            metrics[f"{name}_loss"] = self._loss_and_metrics(losses[number], counts[number], own)["loss"]
        metrics |= generation_metrics(self.objective.generation, self.backend, loader.data, between_steps)
        return metrics | {"samples": int(sum(samples))}

    def _loss_and_metrics(self, loss_sum: float, count: float, predictions: Tensor | None) -> dict[str, Any]:
        """An objective whose loss needs means over the whole set gives that loss among its metrics."""
        loss = loss_sum / count if count else math.nan
        return {"loss": loss, **self.objective.metrics(loss, predictions)}

    def _infer(
        self, loader: Loader, between_steps: Callable[[], object]
    ) -> tuple[list["Totals"], Predictions | None, dict[int, tuple[Tensor, Tensor]]]:
        """There are totals for each of the dataset's parts. A dataset with no named parts is one."""
        world = self.backend.world
        starts = [part.start for part in parts_of(loader.data.dataset).values()] or [0]
        totals = [Totals() for _ in starts]
        predictions = _LocalPredictions()
        outputs: dict[int, tuple[Tensor, Tensor]] = {}
        with closing(loader.steps(Position(), loader.sampler.steps_per_epoch)) as steps:
            for number in range(loader.sampler.steps_per_epoch):
                with world.together():
                    step = next(steps)
                seed_all(world.device, loader.sampler.seed, "evaluation", number)
                scored = self.infer(step)
                first = loader.sampler.advanced(Position(), number).offset
                totals[bisect.bisect_right(starts, first) - 1].add(scored)
                predictions.add(scored)
                outputs |= _outputs_by_example(scored)
                if number == 0 and self.objective.custom_metrics is not None:
                    _check_host_memory(outputs, loader.sampler.size, world)
                between_steps()
        return totals, predictions.gathered(world), outputs

    def _custom_metrics(self, outputs: Mapping[int, tuple[Tensor, Tensor]]) -> dict[str, Any]:
        """Collective. Every rank calls `compute_metrics`, which may call a collective, and all take rank 0's values."""
        metrics, world = self.objective.custom_metrics, self.backend.world
        if metrics is None:
            return {}
        logits, labels = (_gathered({n: pair[part] for n, pair in outputs.items()}, world) for part in (0, 1))
        try:
            with world.together():
                values = metrics.metrics(logits, labels)
        except UsageError as error:
            raise MetricsFailed(str(error)) from error
        return world.gather(values)[0]


class Totals:
    """Sums over micro-batches. They stay on the device until `read` asks for them, so no micro-batch waits."""

    def __init__(self, scored: Iterable[Scored] = ()) -> None:
        self._loss: Tensor | float = 0.0
        self._count: Tensor | float = 0.0
        self._tokens = self._examples = 0
        self.add(scored)

    def add(self, scored: Iterable[Scored]) -> None:
        for micro, (loss, count, *_) in scored:
            if micro.examples:
                self._loss = self._loss + loss.double()
                self._count = self._count + (count.double() if isinstance(count, Tensor) else count)
                self._tokens += micro.batch.tokens
                self._examples += micro.example_count

    def read(self) -> list[float]:
        """This rank's loss, its count, the tokens and the examples. It waits for the device once."""
        loss, count = self._loss, self._count
        if isinstance(loss, Tensor) and isinstance(count, Tensor) and count.device == loss.device:
            loss, count = torch.stack([loss.reshape(()), count.reshape(())]).tolist()
        return [float(loss), float(count), self._tokens, self._examples]


class _LocalPredictions:
    """This rank's predictions. They stay on the device until they are gathered."""

    def __init__(self) -> None:
        self._examples: list[int] = []
        self._rows: list[Tensor] = []
        self._counts: list[int] = []

    def add(self, scored: Iterable[Scored]) -> None:
        for micro, output in scored:
            if output.predictions is None:
                continue
            # A dummy batch has no examples, and keeps no rows.
            rows = len(micro.examples)
            if output.prediction_counts is not None:
                self._counts += output.prediction_counts[:rows]
                rows = sum(output.prediction_counts[:rows])
            self._examples += micro.examples
            self._rows.append(output.predictions[:rows])

    def gathered(self, world: World) -> Predictions | None:
        """Collective. All ranks' predictions, in the dataset's order."""
        counts = _joined_integers(self._counts, world)
        if not len(counts):
            return _in_order(self._rows, self._examples, world)
        rows = _joined(self._rows, world)
        assert rows is not None
        by_example = rows.split(counts.tolist())
        return [by_example[index] for index in _joined_integers(self._examples, world).argsort().tolist()]


def in_step_order(scored: Iterable[Scored], examples: int, columns: int) -> list[float]:
    """Return a flat table with a row for each of a step's examples. Summed over the ranks, it has all predictions."""
    table = torch.zeros(examples, columns, dtype=torch.float64)
    own = [(micro, output.predictions) for micro, output in scored if micro.examples and output.predictions is not None]
    if own:
        indices = [draw.slot for micro, _ in own for draw in micro.draws]
        table[indices] = torch.cat([rows for _, rows in own]).cpu().double()
    return table.flatten().tolist()


def _outputs_by_example(scored: Iterable[Scored]) -> dict[int, tuple[Tensor, Tensor]]:
    """Each example's logits and labels. Its documents may have run in different micro-batches of the step."""
    drawn = [pair for micro, output in scored for pair in zip(micro.draws, output.outputs, strict=False)]
    outputs: dict[int, tuple[Tensor, Tensor]] = {}
    for draw, (logits, labels) in sorted(drawn, key=lambda pair: pair[0]):
        if draw.document:
            earlier_logits, earlier_labels = outputs[draw.example]
            outputs[draw.example] = torch.cat([earlier_logits, logits]), torch.cat([earlier_labels, labels])
        else:
            outputs[draw.example] = logits, labels
    return outputs


def _in_order(predictions: list[Tensor], examples: list[int], world: World) -> Tensor | None:
    """Collective. All ranks' predictions, a row for each example, in the dataset's order."""
    rows = _joined(predictions, world)
    return None if rows is None else rows[_joined_integers(examples, world).argsort()]


def _joined_integers(values: list[int], world: World) -> Tensor:
    return torch.cat(world.gather_vectors(torch.tensor(values, dtype=torch.int64)))


def _joined(predictions: list[Tensor], world: World) -> Tensor | None:
    """Collective. All ranks' rows, rank after rank.

    Only one rank of a replica has predictions; the others learn their shape and dtype from it.
    """
    formats = world.gather([predictions[0].shape[1:], str(predictions[0].dtype)] if predictions else None)
    if not any(formats):
        return None
    shape, dtype = next(filter(None, formats))
    rows = torch.cat(predictions) if predictions else torch.empty(0, dtype=getattr(torch, dtype.removeprefix("torch.")))
    return torch.cat(world.gather_vectors(rows.cpu().flatten())).view(-1, *shape)


def _gathered(rows: Mapping[int, Tensor], world: World) -> Tensor:
    """Collective. Every example's row, in order, padded to the largest."""
    shapes = [shape for own in world.gather(list({row.shape for row in rows.values()})) for shape in own]
    shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
    table = _in_order([padded(list(rows.values()), shape)] if rows else [], list(rows), world)
    assert table is not None
    return table


def _check_host_memory(first: Mapping[int, tuple[Tensor, Tensor]], examples: int, world: World) -> None:
    """Collective. Fail early if the logits will not fit: a language model's take gigabytes for a few examples."""
    largest = max(world.gather(max((logits.nbytes for logits, _ in first.values()), default=0)))
    needed = largest * examples * _COPIES_OF_OUTPUTS
    if any(world.gather(needed > memory_info(torch.device("cpu")).total)):
        raise MetricsFailed(
            f"compute_metrics is given the logits of all {examples:,} examples at once, for which each rank would need "
            f"{needed / 1e9:,.0f} GB. Keep less of them, as with preprocess_logits_for_metrics=lambda logits, labels: "
            "logits.argmax(-1)."
        )
