"""TensorBoard, Weights & Biases and MLflow, behind one small interface."""

import json
import os
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from engines.storage.run_folder import TENSORBOARD_FOLDER

EndStatus = Literal["finished", "stopped", "failed"]

_PROJECT = "ds-finetune"
_WANDB_STEP = "train/global_step"


@dataclass(frozen=True)
class TrackedRun:
    folder: Path
    name: str
    settings: Mapping[str, Any]
    """With all other flags of the job."""
    id: str | None
    """The service's id of the run to resume, or None for a new run."""
    step: int
    """The step that the run resumes from."""


@dataclass(frozen=True)
class MetricPoint:
    metrics: Mapping[str, float]
    step: int
    key: list[int]
    """The sort key: points are sent in this order."""
    time: float


class Service(ABC):
    id: str
    can_rewind = False
    """Whether it discards the points after the step that a run resumes from."""
    waits_for_server = False

    @abstractmethod
    def __init__(self, run: TrackedRun) -> None: ...

    @abstractmethod
    def send(self, points: Sequence[MetricPoint]) -> None: ...

    @abstractmethod
    def close(self, status: EndStatus) -> None: ...


class TensorBoard(Service):
    id = TENSORBOARD_FOLDER
    can_rewind = True

    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run.folder / self.id), purge_step=run.step + 1 if run.id else 0)
        # TensorBoard renders Markdown, in which an indented block stays as it is.
        flags = textwrap.indent(json.dumps(dict(run.settings), indent=2, ensure_ascii=False), "    ")
        self._writer.add_text("flags", flags, run.step + 1)

    def send(self, points: Sequence[MetricPoint]) -> None:
        for point in points:
            for name, value in point.metrics.items():
                self._writer.add_scalar(name, value, point.step)
        self._writer.flush()

    def close(self, status: EndStatus) -> None:
        self._writer.close()


class WeightsAndBiases(Service):
    def __init__(self, run: TrackedRun) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            dir=os.environ.get("WANDB_DIR", run.folder),
            name=run.name,
            config=dict(run.settings),
            id=run.id,
            resume="allow" if run.id else None,
            reinit="create_new",
        )
        self.id = self._run.id
        # wandb's built-in step counts calls to `log`, and ignores a second call for the same step.
        self._run.define_metric("*", step_metric=_WANDB_STEP)

    def send(self, points: Sequence[MetricPoint]) -> None:
        for point in points:
            self._run.log({**point.metrics, _WANDB_STEP: point.step})

    def close(self, status: EndStatus) -> None:
        self._run.finish(exit_code=int(status == "failed"))


class MLflow(Service):
    waits_for_server = True

    def __init__(self, run: TrackedRun) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = self._client = MlflowClient()
        if run.id:
            self.id = run.id
            client.update_run(self.id, status="RUNNING")
            return
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        experiment = client.get_experiment_by_name(title)
        number = experiment.experiment_id if experiment else client.create_experiment(title)
        self.id = client.create_run(number, run_name=run.name).info.run_id
        client.log_batch(self.id, params=[Param(name, str(value)) for name, value in run.settings.items()])

    def send(self, points: Sequence[MetricPoint]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, int(point.time * 1000), point.step)
            for point in points
            for name, value in point.metrics.items()
        ]
        # MLflow's asynchronous queue does not report what has arrived, and its final flush has no timeout.
        self._client.log_batch(self.id, metrics=metrics, synchronous=True)

    def close(self, status: EndStatus) -> None:
        self._client.set_terminated(self.id, {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[status])


SERVICES: dict[str, type[Service]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}
"""By their names in `report_to`, which are also the names of their packages."""
