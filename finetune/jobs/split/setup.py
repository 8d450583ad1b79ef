"""The split job's setup: where the model is split, and how the two sides connect."""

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
from finetune.flags.command_line import module_command
from finetune.jobs.split.flags import SplitJob
from finetune.modeling.sources import pretrained
from finetune.modeling.task_heads import SEQUENCE_CLASSIFICATION

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 10
_PR_SET_PDEATHSIG = 1


def own_device() -> world.World:
    if (size := launch.rank_info().size) > 1:
        raise UsageError(f"each side of a split run is one process, but {size} were launched. Start it with python.")
    return world.one_device()


def split_point_for(job: SplitJob, config: Any) -> SplitPoint:
    _checked_handle(job, config)
    options = job.split
    layer = options.split_layer or max(config.num_hidden_layers // 2, 1)
    split_point = SplitPoint(layer, options.split_rank, options.split_method)
    split_point.check(config)
    return split_point


def cloud_source(job: SplitJob, config: Any) -> Callable[[Any], Pretrained]:
    """Find or download the weights now, so that the edge does not have to wait for them."""
    _checked_handle(job, config).reference()
    return functools.partial(_source, job)


def listen(job: SplitJob) -> Connection:
    address = Address.parse(job.split.cloud_address).resolved()
    if not ipaddress.ip_address(address.host).is_loopback:
        logger.warning(
            "Whoever can reach %s can use this cloud and read its link: keep it to a trusted network.", address
        )
    return Connection.listen(address, _timeouts(job))


def connector_for(job: SplitJob) -> Connector:
    if job.split.role is None:
        return functools.partial(_local_cloud, job)
    address = Address.parse(job.split.cloud_address).resolved()
    return lambda _: nullcontext(lambda: Connection.connect(address, _timeouts(job)))


@contextmanager
def _local_cloud(job: SplitJob, folder: Path) -> Iterator[Callable[[], Connection]]:
    """Run the cloud in a child process, on half of the cores, with its checkpoints inside the run's folder."""
    if (threads := launch.threads_per_rank(2)) is not None:
        torch.set_num_threads(threads)
    variables = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    die_with_parent = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
    start = functools.partial(subprocess.Popen, env=variables, preexec_fn=die_with_parent)
    with (
        reserved_on_loopback() as address,
        tempfile.TemporaryFile("w+") as output,
        start(_cloud_command(job, address, folder), stdout=output, stderr=output) as cloud,
    ):
        connections: list[Connection] = []

        def read_output() -> str:
            output.seek(0)
            return output.read().strip()

        def check() -> None:
            if cloud.poll() is not None:
                raise TrainingFailed(f"the cloud's process ended before the edge reached it:\n{read_output()}")

        def connect() -> Connection:
            connections.append(Connection.connect(address, _timeouts(job), check))
            return connections[0]

        try:
            yield connect
        finally:
            try:
                if (status := cloud.wait(_EXIT_SECONDS if connections else 0)) < 0:
                    # It could not tell the edge why, and its output goes nowhere else.
                    logger.warning(
                        "The cloud's process was ended by signal %d. Its output:\n%s", -status, read_output()
                    )
            except subprocess.TimeoutExpired:
                cloud.kill()


def _cloud_command(job: SplitJob, address: Address, folder: Path) -> list[str]:
    model, settings = job.model, job.training
    flags = {"role": "cloud", "cloud_address": address, "link_timeout": job.split.link_timeout}
    flags |= {"output_dir": folder / "cloud", "ddp_timeout": settings.ddp_timeout}
    flags |= {"compression_memory_dir": settings.compression_memory_dir}
    flags |= {name: getattr(model, name) for name in ("model_name_or_path", "model_revision", "cache_dir")}
    flags |= {name: getattr(model, name) for name in ("attn_implementation", "trust_remote_code")}
    return [*module_command("finetune.split"), *(f"--{k}={v}" for k, v in flags.items() if v is not None)]


def _timeouts(job: SplitJob) -> Timeouts:
    return Timeouts(job.split.link_timeout, job.training.ddp_timeout)


def _source(job: SplitJob, config: Any) -> Pretrained:
    return pretrained(job.model, auto_class=AutoModelForSequenceClassification, config=config)


def _checked_handle(job: SplitJob, config: Any) -> Any:
    """Return the model's handle, or raise if the model cannot be split."""
    name = job.model.model_name_or_path or ""
    if AdapterFolder.at(name):
        raise UsageError(
            f"{name} is an adapter, and a split run starts from a full model. Merge it first: "
            f"finetune export {name} --merge --output_dir OUT."
        )
    SEQUENCE_CLASSIFICATION.check_architecture(job.model, config)
    handle = _source(job, config).handle(seed=0)
    bottleneck.encoder_structure(handle.model)
    return handle
