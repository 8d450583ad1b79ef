"""Runs a test's function on real ranks, each a process of its own.

The ranks are forked from a server that has already imported the libraries, so they start in a fraction of a second.
The function must stand at the top level of a module, and its arguments and result must pickle.

Only ranks with `gpu=True` see a GPU, and they are new processes, since one that has touched CUDA cannot be forked.
With FINETUNE_TEST_REHEARSAL set they run on the CPU instead, which tests the GPU tests where there is no GPU.
"""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

from tests.support.hosts import free_port

IS_REHEARSAL = bool(os.environ.get("FINETUNE_TEST_REHEARSAL"))

multiprocessing.set_forkserver_preload(["tests.support.preload"])
# The GPU kit rehearses in processes that have imported the libraries already.
_CONTEXT = multiprocessing.get_context("fork" if IS_REHEARSAL else "forkserver")
_HIDDEN_GPUS = "FINETUNE_TEST_HIDDEN_GPUS"


def hide_gpus():
    """From this process and all that it starts. pytest's workers call this again, and must not forget them."""
    os.environ.setdefault(_HIDDEN_GPUS, os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def gpu_count():
    """How many are hidden. torch counts them through NVML, which leaves CUDA untouched."""
    import torch

    with mock.patch.dict(os.environ):
        _show_gpus()
        return 0 if IS_REHEARSAL else torch.cuda.device_count()


def _show_gpus():
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get(_HIDDEN_GPUS, "all")
    if os.environ["CUDA_VISIBLE_DEVICES"] == "all":
        del os.environ["CUDA_VISIBLE_DEVICES"]


class Ranks:
    """`size` running ranks. As a context manager, it kills those that outlive the block."""

    def __init__(self, size, function, *arguments, env=None, gpu=False):
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "OMP_NUM_THREADS": 1}
        shared |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        context = _CONTEXT
        if gpu and not IS_REHEARSAL:
            context = multiprocessing.get_context("spawn")
            function, arguments = _on_a_gpu, (pickle.dumps((function, arguments)),)
        self.processes = []
        for rank in range(size):
            variables = {**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank, **(env or {})}
            process = context.Process(target=_rank, args=(variables, Path(self._folder.name), function, arguments))
            process.start()
            self.processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def outcomes(self, timeout=120):
        """What each rank returned or raised; None for a rank that died."""
        deadline = time.monotonic() + timeout
        while running := [process.sentinel for process in self.processes if process.is_alive()]:
            assert wait(running, max(deadline - time.monotonic(), 0)), f"ranks still running after {timeout} s"
        paths = [Path(self._folder.name, str(rank)) for rank in range(len(self.processes))]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]

    def output(self, rank=0):
        """All that a rank printed or logged."""
        log = Path(self._folder.name, f"{rank}.log")
        return log.read_text() if log.exists() else ""


def on_ranks(size, function, *arguments, timeout=120, env=None, gpu=False):
    """Each rank's result. If a rank raises, so does this."""
    with Ranks(size, function, *arguments, env=env, gpu=gpu) as ranks:
        try:
            outcomes = ranks.outcomes(timeout)
        finally:
            print(*map(ranks.output, range(size)), sep="\n")
        for rank, process in enumerate(ranks.processes):
            if isinstance(outcomes[rank], BaseException):
                raise outcomes[rank]
            assert process.exitcode == 0, f"rank {rank} ended with {process.exitcode}"
        return outcomes


def run_command(size, *argv, timeout=120, env=None, gpu=False):
    """`finetune ARGV` on each of `size` ranks. Gives their exit statuses, and all that they printed."""
    with Ranks(size, _command, [str(word) for word in argv], env=env, gpu=gpu) as ranks:
        statuses = ranks.outcomes(timeout)
        output = "".join(ranks.output(rank) for rank in range(size))
    print(output)
    return statuses, output


def _command(argv):
    from finetune import cli

    return cli.main(argv)


def _on_a_gpu(pickled_call):
    """Unpickling imports libraries that choose their device as they are imported, so the GPUs must be shown first."""
    import torch

    _show_gpus()
    function, arguments = pickle.loads(pickled_call)
    outcome = function(*arguments)
    assert torch.cuda.max_memory_allocated(), f"this rank put nothing on the GPU, and gave {outcome!r:.200}"
    return outcome


def _rank(variables, folder, function, arguments):
    import torch

    rank = variables["RANK"]
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    # With more ranks than cores, gloo's polling thread preempts the thread whose lock it needs, and then spins. Under
    # this policy a thread that wakes up does not preempt another.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # As in a process that a launcher started. The forkserver's method would make data workers import everything anew.
    multiprocessing.set_start_method("fork", force=True)
    with (folder / f"{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    # A rank that is forked from pytest's own process would write to pytest's capture.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    try:
        outcome = function(*arguments)
    except BaseException as error:  # noqa: BLE001 - handed to the test
        traceback.print_exc()
        outcome = error
    sys.stdout.flush()
    # The rank may be killed at any moment, and must not leave half a file.
    (folder / f"{rank}.incomplete").write_bytes(pickle.dumps(outcome))
    (folder / f"{rank}.incomplete").rename(folder / str(rank))
