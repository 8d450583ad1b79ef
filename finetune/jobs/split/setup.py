"""What the split job works out from its flags: the division of the model, and how the two sides find each other."""

import ctypes
import functools
import ipaddress
import logging
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from engines import Pretrained, TrainingFailed, UsageError
from engines.distributed import launch, world
from engines.models import bottleneck
from engines.models.adapters.folder import AdapterFolder
from engines.split.address import Address, reserved_on_loopback
from engines.split.connection import Connection, Timeouts
from engines.split.halves import SplitPoint
from engines.split.remote import Connector
from finetune.flags.command_line import python_running
from finetune.jobs.split.flags import SplitJob
from finetune.modeling.classifier import check_architecture
from finetune.modeling.sources import pretrained

logger = logging.getLogger(__name__)

_LEAVING_SECONDS = 10
_PR_SET_PDEATHSIG = 1


def own_device() -> world.World:
    if (size := launch.rank_info().size) > 1:
        raise UsageError(f"each side of a split run is one process, but {size} were launched. Start it with python.")
    return world.one_device()


def division_of(job: SplitJob, config: Any) -> SplitPoint:
    _checked_source(job, config)
    options = job.split
    layer = options.split_layer or max(config.num_hidden_layers // 2, 1)
    division = SplitPoint(layer, options.split_rank, options.split_method)
    division.check(config)
    return division


def clouds_source(job: SplitJob, config: Any) -> Callable[[Any], Pretrained]:
    """The weights are found, and downloaded if need be, before an edge is kept waiting for them."""
    _checked_source(job, config).reference()
    return functools.partial(_source, job)


def listen(job: SplitJob) -> Connection:
    address = Address.parse(job.split.cloud_address).resolved()
    if not ipaddress.ip_address(address.host).is_loopback:
        logger.warning(
            "Whoever can reach %s can use this cloud and read its link: keep it to a trusted network.", address
        )
    return Connection.listen(address, _patience(job))


def reach_of(job: SplitJob) -> Connector:
    if job.split.role is None:
        return functools.partial(_cloud_here, job)
    address = Address.parse(job.split.cloud_address).resolved()
    return lambda _: nullcontext(lambda: Connection.connect(address, _patience(job)))


@contextmanager
def _cloud_here(job: SplitJob, folder: Path) -> Iterator[Callable[[], Connection]]:
    """A cloud in a process of its own, with half of the cores, and its checkpoints within the run's folder."""
    if (threads := launch.threads_per_rank(2)) is not None:
        torch.set_num_threads(threads)
    variables = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    dies_with_us = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
    start = functools.partial(subprocess.Popen, env=variables, preexec_fn=dies_with_us)
    with (
        reserved_on_loopback() as address,
        tempfile.TemporaryFile("w+") as output,
        start(_clouds_command(job, address, folder), stdout=output, stderr=output) as cloud,
    ):
        wires: list[Connection] = []

        def said() -> str:
            output.seek(0)
            return output.read().strip()

        def check() -> None:
            if cloud.poll() is not None:
                raise TrainingFailed(f"the cloud's process ended before the edge reached it:\n{said()}")

        def connect() -> Connection:
            wires.append(Connection.connect(address, _patience(job), check))
            return wires[0]

        try:
            yield connect
        finally:
            try:
                if (status := cloud.wait(_LEAVING_SECONDS if wires else 0)) < 0:
                    # It could not tell the edge why, and its output goes nowhere else.
                    logger.warning("The cloud's process was ended by signal %d. Its output:\n%s", -status, said())
            except subprocess.TimeoutExpired:
                cloud.kill()


def _clouds_command(job: SplitJob, address: Address, folder: Path) -> list[str]:
    model, settings = job.model, job.training
    flags = {"role": "cloud", "cloud_address": address, "link_timeout": job.split.link_timeout}
    flags |= {"output_dir": folder / "cloud", "ddp_timeout": settings.ddp_timeout}
    flags |= {"compression_memory_dir": settings.compression_memory_dir}
    flags |= {name: getattr(model, name) for name in ("model_name_or_path", "model_revision", "cache_dir")}
    flags |= {name: getattr(model, name) for name in ("attn_implementation", "trust_remote_code")}
    return [*python_running("finetune.split"), *(f"--{k}={v}" for k, v in flags.items() if v is not None)]


def _patience(job: SplitJob) -> Timeouts:
    return Timeouts(job.split.link_timeout, job.training.ddp_timeout)


def _source(job: SplitJob, config: Any) -> Pretrained:
    return pretrained(job.model, auto_class=AutoModelForSequenceClassification, config=config)


def _checked_source(job: SplitJob, config: Any) -> Any:
    """The model's blueprint, if it is one that can be split."""
    name = job.model.model_name_or_path or ""
    if AdapterFolder.at(name):
        raise UsageError(
            f"{name} is an adapter, and a split run starts from a whole model. Merge it first: "
            f"finetune export {name} --merge --output_dir OUT."
        )
    check_architecture(job.model, config)
    handle = _source(job, config).handle(seed=0)
    bottleneck.encoder_structure(handle.model)
    return handle
