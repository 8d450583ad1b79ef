"""This product, set up by its own flags, on rows that are tokenised already."""

import logging
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import engines
from benchmarks.gpu.meter import Measured
from benchmarks.gpu.runner import Note
from benchmarks.gpu.workload import Rows, Workload
from benchmarks.pairs import as_words
from benchmarks.planning import planned
from finetune.jobs.clm import parse_clm_job
from finetune.modeling.adapters import with_adapters

AfterStep = Callable[[Mapping[str, Any], Any], None]


class _LogToRecord(logging.Handler):
    """Which kernels are on, and every warning."""

    def __init__(self, note: Note) -> None:
        super().__init__()
        self._note, self._lines = note, dict[str, None]()

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage())
        if record.name == "engines.layers.trials" or record.levelno >= logging.WARNING:
            self._lines[record.getMessage()] = None
            self._note(log=list(self._lines))


def train(work: Workload, flags: Mapping[str, Any], rows: Rows, after_step: AfterStep, note: Note) -> None:
    """Until `after_step` raises `Measured`."""

    class Listener(engines.Callback):
        def on_step(self, record: Mapping[str, Any], model: Any) -> None:
            after_step(record, model)

    logger = logging.getLogger("engines")
    logger.setLevel(logging.INFO)
    logger.addHandler(_LogToRecord(note))
    more = {"train_file": work.kit.dolly, "output_dir": tempfile.mkdtemp(), "shuffle": False, "save_steps": 0}
    job = parse_clm_job(as_words("clm", {**flags, **more})[1:], "clm")
    model = with_adapters(engines.Pretrained(flags["model_name_or_path"]), job.adapters)
    engine = engines.train_clm_ds if job.training.deepspeed else engines.train_clm_dist
    with suppress(Measured):
        engine(model, rows, job.training, callbacks=[Listener()])


def planned_peak(work: Workload, flags: Mapping[str, Any]) -> int:
    """What `finetune plan` says of this very layout, on this machine."""
    return planned(1, {**flags, "device_type": work.device})["peak"]
