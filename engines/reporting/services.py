"""TensorBoard, Weights & Biases and MLflow, behind one small interface."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from engines.storage.run_folder import TENSORBOARD_FOLDER

Ending = Literal["finished", "stopped", "failed"]

_PROJECT = "ds-finetune"
_WANDB_STEP = "train/global_step"


@dataclass(frozen=True)
class Opening:
    folder: Path
    name: str
    settings: Mapping[str, Any]
    id: str | None
    """The service's own name for the run that is continued; None for a new one."""
    step: int
    """Where that run goes on from."""


@dataclass(frozen=True)
class Point:
    figures: Mapping[str, float]
    step: int
    place: list[int]
    """Points are sent in this order."""
    time: float


class Service(ABC):
    id: str
    can_forget = False
    """Whether it drops the points that lie past the step that a run goes on from."""
    waits_for_server = False

    @abstractmethod
    def __init__(self, opening: Opening) -> None: ...

    @abstractmethod
    def send(self, points: Sequence[Point]) -> None: ...

    @abstractmethod
    def close(self, ending: Ending) -> None: ...


class TensorBoard(Service):
    id = TENSORBOARD_FOLDER
    can_forget = True

    def __init__(self, opening: Opening) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(opening.folder / self.id), purge_step=opening.step + 1 if opening.id else 0)

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            for name, value in point.figures.items():
                self._writer.add_scalar(name, value, point.step)
        self._writer.flush()

    def close(self, ending: Ending) -> None:
        self._writer.close()


class WeightsAndBiases(Service):
    def __init__(self, opening: Opening) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            dir=os.environ.get("WANDB_DIR", opening.folder),
            name=opening.name,
            config=dict(opening.settings),
            id=opening.id,
            resume="allow" if opening.id else None,
            reinit="create_new",
        )
        self.id = self._run.id
        # Its own step counts calls, and drops a second call for the same one.
        self._run.define_metric("*", step_metric=_WANDB_STEP)

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            self._run.log({**point.figures, _WANDB_STEP: point.step})

    def close(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending == "failed"))


class MLflow(Service):
    waits_for_server = True

    def __init__(self, opening: Opening) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = self._client = MlflowClient()
        if opening.id:
            self.id = opening.id
            client.update_run(self.id, status="RUNNING")
            return
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        experiment = client.get_experiment_by_name(title)
        number = experiment.experiment_id if experiment else client.create_experiment(title)
        self.id = client.create_run(number, run_name=opening.name).info.run_id
        client.log_batch(self.id, params=[Param(name, str(value)) for name, value in opening.settings.items()])

    def send(self, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, int(point.time * 1000), point.step)
            for point in points
            for name, value in point.figures.items()
        ]
        # MLflow's own queue neither says what has arrived, nor has a bound on its last wait.
        self._client.log_batch(self.id, metrics=metrics, synchronous=True)

    def close(self, ending: Ending) -> None:
        self._client.set_terminated(self.id, {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[ending])


SERVICES: dict[str, type[Service]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}
"""By their names in `report_to`, which are also their packages'."""
