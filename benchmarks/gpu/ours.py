"""ds-finetune, set up by its own flags, on rows that are tokenised already."""

import logging
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import engines
from benchmarks.gpu.meter import Measured
from benchmarks.gpu.runner import Note
from benchmarks.gpu.workload import Rows, Workload, is_pair
from benchmarks.pairs import as_words
from benchmarks.planning import planned
from engines.kernels import trials
from finetune.commands.plan.estimate import CUDA_RUNTIME
from finetune.jobs.clm.flags import ClmJob
from finetune.modeling.adapters import with_adapters

_TRIALS = trials.__name__

AfterStep = Callable[[Mapping[str, Any], Any], None]


class _LogToRecord(logging.Handler):
    """Records which kernels are in use, and every warning."""

    def __init__(self, note: Note) -> None:
        super().__init__()
        self._note = note
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage())
        # A failed trial logs only its error's first line, and that of Triton's compiler says nothing.
        if record.name == _TRIALS and sys.exception() is not None:
            traceback.print_exc()
        if record.name == _TRIALS or record.levelno >= logging.WARNING:
            self.lines = list(dict.fromkeys([*self.lines, record.getMessage()]))
            self._note(log=self.lines)


def train(work: Workload, flags: Mapping[str, Any], rows: Rows, after_step: AfterStep, note: Note) -> list[str]:
    """Train until `after_step` raises `Measured`. Returns the log lines of the kernels' trials, and the warnings.

    Pairs are trained by DPO with its defaults, so clm's flags are all that it needs.
    """

    class Listener(engines.Callback):
        def on_step(self, record: Mapping[str, Any], model: Any) -> None:
            after_step(record, model)

    logger, handler = logging.getLogger("engines"), _LogToRecord(note)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    more = {"train_file": work.kit.dolly, "output_dir": tempfile.mkdtemp(), "shuffle": False, "save_steps": 0}
    job = ClmJob.parse(as_words("clm", {**flags, **more})[1:], "clm")
    model = with_adapters(engines.Pretrained(flags["model_name_or_path"]), job.adapters)
    engine = engines.train_clm_ds if job.training.deepspeed else engines.train_clm_dist
    with suppress(Measured):
        (engines.train_dpo if is_pair(rows[0]) else engine)(model, rows, job.training, callbacks=[Listener()])
    return handler.lines


def planned_peak(work: Workload, flags: Mapping[str, Any]) -> int:
    """The peak that `finetune plan` estimates for this layout, less the memory that torch's allocator does not see."""
    peak = planned(1, {**flags, "device_type": work.device})["peak"]
    return peak if work.tiny else round(peak - CUDA_RUNTIME)
