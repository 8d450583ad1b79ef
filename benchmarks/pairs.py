"""Runs a job as two processes of one thread each, by its own command line, and watches it from outside."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from tests.support.hosts import ADDRESSES, DEVICE, Hosts, free_port

Flags = Mapping[str, Any]
Side = tuple[Sequence[str], Mapping[str, Any]]
"""One process: its arguments after `finetune`, and its environment variables."""

_POLL_SECONDS = 0.002
_TIMEOUT_SECONDS = 3600


@dataclass(frozen=True)
class Steps:
    """A list has a value for each step. `wire_bytes` are the interface's own count, both ways, headers included."""

    seconds: list[float]
    wire_bytes: list[int]
    records: list[dict[str, Any]]
    peak_bytes: int
    """Of the first process."""

    @property
    def mean_bytes(self) -> float:
        return statistics.mean(self.wire_bytes)


def as_words(job: str, flags: Flags) -> list[str]:
    return [job, *(f"--{name}={value}" for name, value in flags.items())]


def as_ranks(job: str, flags: Flags, hosts: Hosts | None) -> list[Side]:
    rendezvous = {"MASTER_ADDR": ADDRESSES[0] if hosts else "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    rendezvous["GLOO_SOCKET_IFNAME"] = DEVICE if hosts else "lo"
    return [(as_words(job, flags), rendezvous | {"RANK": rank, "LOCAL_RANK": rank}) for rank in range(2)]


def as_edge_and_cloud(flags: Flags, hosts: Hosts | None) -> list[Side]:
    both = {"cloud_address": f"{ADDRESSES[1] if hosts else '127.0.0.1'}:{free_port()}"}
    cloud = {"model_name_or_path": flags["model_name_or_path"], "output_dir": f"{flags['output_dir']}-cloud"}
    return [(as_words("split", {**own, **both, "role": role}), {}) for role, own in (("edge", flags), ("cloud", cloud))]


def finished(sides: Sequence[Side], folder: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, once the run has ended. A run that ended earlier is not repeated."""
    if not (folder / "all_results.json").exists():
        with _running(sides, None) as processes:
            for process in processes:
                assert process.wait(_TIMEOUT_SECONDS) == 0, "the run failed"
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def watched(sides: Sequence[Side], folder: Path, hosts: Hosts, first: int, last: int) -> Steps:
    """Measure steps `first` to `last` of a run across the hosts, then kill it. A step ends when its line appears."""
    path, give_up = folder / "metrics.jsonl", time.monotonic() + _TIMEOUT_SECONDS
    marks: list[tuple[float, int]] = []
    with _running(sides, hosts) as processes:
        while len(marks) < last:
            assert time.monotonic() < give_up, "the run is stuck"
            assert all(process.poll() is None for process in processes), "the run ended early"
            lines = path.read_text().count("\n") if path.exists() else 0
            if lines > len(marks):
                marks += [(time.perf_counter(), _wire_bytes(processes[0].pid))] * (lines - len(marks))
            time.sleep(_POLL_SECONDS)
        status = dict(line.split(":", 1) for line in Path(f"/proc/{processes[0].pid}/status").read_text().splitlines())
    spans = list(pairwise(marks[first - 2 : last]))
    return Steps(
        [end[0] - start[0] for start, end in spans],
        [end[1] - start[1] for start, end in spans],
        [json.loads(line) for line in path.read_text().splitlines()[first - 1 : last]],
        int(status["VmHWM"].split()[0]) * 1024,
    )


def _wire_bytes(pid: int) -> int:
    line = next(line for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines() if f"{DEVICE}:" in line)
    counters = line.partition(":")[2].split()
    return int(counters[0]) + int(counters[8])


@contextmanager
def _running(sides: Sequence[Side], hosts: Hosts | None) -> Iterator[list[subprocess.Popen[bytes]]]:
    with ExitStack() as stack:
        log, processes = stack.enter_context(tempfile.TemporaryFile()), []
        for host, (words, variables) in enumerate(sides):
            command = [*(hosts.prefix(host) if hosts else ()), sys.executable, "-m", "finetune.cli", *words]
            # The hosts reach no hub, so their model must be in the cache already.
            own = {"OMP_NUM_THREADS": 1, **({"HF_HUB_OFFLINE": 1} if hosts else {}), **variables}
            environment = os.environ | {name: str(value) for name, value in own.items()}
            processes.append(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env=environment)))
            stack.callback(processes[-1].kill)
        try:
            yield processes
        except AssertionError:
            log.seek(0)
            sys.stderr.buffer.write(log.read())
            raise
