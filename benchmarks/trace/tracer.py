"""Each trace needs a process of its own. They are forked from one that has imported the libraries."""

import ctypes
import gc
import importlib
import logging
import multiprocessing
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Self

from benchmarks.trace.cases import TraceCase
from benchmarks.trace.records import Trace
from finetune.console import logs

_PRELOADED = (
    "benchmarks.trace.planned",
    "benchmarks.trace.step",
    "bitsandbytes",
    "deepspeed.compile.backend",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "engines.backends.zero.backend",
    "finetune.commands.plan.output",
    "finetune.jobs.classify.plan",
    "finetune.jobs.clm.plan",
    "liger_kernel.ops",
    "timm.scheduler",
    "transformers.models.bert.modeling_bert",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen2.modeling_qwen2",
    "transformers.models.t5.modeling_t5",
)


def c_compiler() -> str | None:
    return shutil.which(os.environ.get("CC", "cc"))


class Tracer:
    """A context manager. It leaves the caller's own process as it is, and remembers what it has traced."""

    def __init__(self) -> None:
        if (compiler := c_compiler()) is None:
            raise RuntimeError("the tracer builds a stand-in for the CUDA driver. Install a C compiler, or set CC.")
        spawn = multiprocessing.get_context("spawn")
        self._warm = ProcessPoolExecutor(1, spawn, initializer=_warm_up, initargs=(compiler,))
        self._traces: dict[str, Trace] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._warm.shutdown(cancel_futures=True)

    def trace(self, case: TraceCase, change_model: Any = None) -> Trace:
        """`change_model(model)` is called before the run. It must stand at the top level of a module."""
        key = repr((case, change_model))
        if key not in self._traces:
            self._traces[key] = self._warm.submit(_forked, "step", "trace_step", case, change_model).result()
        return self._traces[key]

    def planned(self, case: TraceCase) -> dict[str, Any]:
        """The case's row of `finetune plan`, which runs in a process that has no GPU, real or fake."""
        return self._warm.submit(_forked, "planned", "planned_layout", case).result()


def _warm_up(compiler: str) -> None:
    os.environ.update(DS_ACCELERATOR="cuda", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    logs.set_up(verbose=False)
    # A warning, such as that a fast path is off, says that the trace is not of the usual step.
    for package in ("engines", "finetune"):
        logging.getLogger(package).setLevel(logging.WARNING)
    # These would only say that a case has few tokens, or that its checkpoint would not fit on the disk.
    for module in ("engines.trainer.microbatch_size", "engines.checkpoint.saving"):
        logging.getLogger(module).setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="trace-") as folder:
        driver, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("driver.c")
        subprocess.run([compiler, "-shared", "-fPIC", f"-Wl,-soname,{driver.name}", "-o", driver, source], check=True)
        # Before torch is imported, whose libraries then link to it.
        ctypes.CDLL(str(driver), ctypes.RTLD_GLOBAL)
    for name in _PRELOADED:
        importlib.import_module(name)
    # Otherwise each garbage collection in a fork would walk through all the libraries' objects.
    gc.freeze()


def _forked(module: str, function: str, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(_call, module, function, arguments).result()


def _call(module: str, function: str, arguments: tuple[Any, ...]) -> Any:
    """By name, so that the caller need not import torch."""
    try:
        return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments)
    except Exception as error:
        # Some of torch's errors cannot be pickled.
        raise RuntimeError(f"{type(error).__name__}: {error}") from error
