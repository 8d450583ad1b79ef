"""The ranks of a run, their process groups, and the small collectives that keep them synchronized."""

import atexit
import json
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from engines.distributed import launch, lost_ranks, network
from engines.errors import DamagedData, RankLost, RanksNotConnected, TrainingFailed, UsageError
from engines.settings import DEFAULT_DDP_TIMEOUT
from engines.system.device import gpu_id, select_device

_SHARED_ERRORS = {kind.__name__: kind for kind in (DamagedData, UsageError, TrainingFailed)}
_groups: dict[Any, Any] = {}
"""Cached process groups. Each key includes the default group, which a caller may destroy and create again."""
_started_here: set[Any] = set()


@dataclass(frozen=True)
class World:
    """This process's rank and device, with collectives over all ranks.

    The collectives use host memory and a separate gloo group, so they never wait for a GPU, and a dead peer causes an
    error at once.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def gather(self, value: Any) -> list[Any]:
        """All-gather a value. It is sent as JSON, so nothing that is received is unpickled."""
        return [from_json_bytes(part) for part in self.gather_vectors(as_json_bytes(value))]

    def gather_on_main(self, value: Any) -> list[Any]:
        """Like `gather`, for large values: only rank 0 gets them, and the other ranks get an empty list."""
        payload = as_json_bytes(value)
        sizes = self.gather(len(payload))
        if not self.is_main:
            self.exchange([(0, payload)], [])
            return []
        others = [(rank, payload.new_empty(sizes[rank])) for rank in range(1, self.size)]
        self.exchange([], others)
        return [value, *(from_json_bytes(part) for _, part in others)]

    def gather_vectors(self, vector: torch.Tensor) -> list[torch.Tensor]:
        """All-gather one-dimensional host tensors, whose lengths may differ."""
        sizes = self.sum([len(vector) if rank == self.rank else 0 for rank in range(self.size)])
        # gloo gathers only equal lengths, and padding would multiply one rank's long vector by the number of ranks.
        # So each rank fills its own place among zeros, and the bytes are summed.
        joined = vector.new_zeros(int(sum(sizes)))
        parts = list(joined.split([int(size) for size in sizes]))
        parts[self.rank].copy_(vector)
        if self.size > 1 and len(joined):
            with peers_alive():
                dist.all_reduce(_as_bytes(joined), group=self.group)
        return parts

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        """All-gather host tensors of one shape, along a new first dimension."""
        stacked = tensor.expand(self.size, *tensor.shape).clone(memory_format=torch.contiguous_format)
        if self.size > 1 and tensor.numel():
            with peers_alive():
                dist.all_gather(list(stacked), tensor, group=self.group)
        return stacked

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> None:
        """Overwrite a contiguous host tensor with the source rank's."""
        if self.size > 1 and tensor.numel():
            with peers_alive():
                dist.broadcast(_as_bytes(tensor), source, group=self.group)

    def exchange(self, sends: Sequence[tuple[int, torch.Tensor]], receives: Sequence[tuple[int, torch.Tensor]]) -> None:
        """Send and receive (peer, tensor) pairs. Two ranks must list the tensors between them in the same order."""
        with peers_alive():
            # With every receive posted first, the sends can block, so only one of them is ever copied to the host.
            pending = [dist.irecv(_as_bytes(t), peer, self.group, tag) for tag, peer, t in _tagged(receives)]
            for tag, peer, tensor in _tagged(sends):
                dist.send(_as_bytes(tensor.cpu()), peer, self.group, tag)
            for request in pending:
                assert request is not None
                request.wait()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Collective. If the block raises on any rank, raise on all, with the cause. It must contain no collective."""
        failure: Exception | None = None
        try:
            yield
        except RankLost:
            raise
        except Exception as error:  # noqa: BLE001 - raised again below, once the other ranks know
            failure = error
        if not self.sum([failure is not None])[0]:
            return
        is_ours = isinstance(failure, UsageError | TrainingFailed)
        cause = str(failure) if is_ours else f"{type(failure).__name__}: {failure}"
        kind = next((name for name, kind in _SHARED_ERRORS.items() if isinstance(failure, kind)), "TrainingFailed")
        reports = self.gather(None if failure is None else {"kind": kind, "cause": cause})
        if failure is not None:
            raise failure
        rank, report = next((rank, report) for rank, report in enumerate(reports) if report)
        raise _SHARED_ERRORS[report["kind"]](f"on rank {rank}: {report['cause']}")

    def all_arrive(self, seconds: float) -> bool:
        """A barrier with a timeout. Return whether every rank reached it in time."""
        try:
            if self.size > 1:
                dist.monitored_barrier(self.group, timedelta(seconds=seconds))
        except RuntimeError:
            return False
        return True

    def disconnect(self) -> None:
        """Close this rank's connections for good, so that the ranks that wait for it fail at once."""
        # gloo ignores `abort`, but closes them all when a receive times out. No send has the tag 0.
        for peer in set(range(self.size)) - {self.rank}:
            with suppress(RuntimeError):
                request = dist.irecv(torch.empty(1), peer, self.group, tag=0)
                assert request is not None
                request.wait(timedelta(milliseconds=1))

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            with peers_alive():
                dist.all_reduce(totals, operation, group=self.group)
        return totals.tolist()


def one_device() -> World:
    """Return a world of this process alone, even if other ranks were launched."""
    return World(select_device(launch.rank_info().local_rank))


def launched(timeout_seconds: int) -> World:
    """Return the world of all the ranks that the launcher started, or of the process group that the caller created."""
    info, timeout = launch.rank_info(), timedelta(seconds=timeout_seconds)
    device = select_device(info.local_rank)
    if not dist.is_initialized() and info.size > 1:
        _join_launched_ranks(info, device, timeout)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return World(device)
    default_group, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    assert default_group is not None
    # A caller that made the group chose a timeout for it, which a mere default must not replace.
    if default_group in _started_here or timeout_seconds != DEFAULT_DDP_TIMEOUT:
        default_group.set_timeout(timeout)
    if default_group in _groups:
        _groups[default_group].set_timeout(timeout)
        return World(device, rank, size, _groups[default_group])
    # If the default group uses gloo, its network interface is already known to work.
    uses_nccl = "nccl" in dist.get_backend_config()
    with _connecting_gloo():
        if uses_nccl:
            network.choose_gloo_interface(default_group.get_group_store(), rank, size)
        _groups[default_group] = dist.new_group(backend="gloo", timeout=timeout)
    world = World(device, rank, size, _groups[default_group])
    if uses_nccl:
        _refuse_shared_gpu(world)
    return world


def second_group(world: World, timeout_seconds: int) -> World:
    """Collective. Return the same ranks on another gloo group, whose collectives a second thread can call."""
    if world.size == 1:
        return world
    key = world.group, "second", timeout_seconds
    if key not in _groups:
        with _connecting_gloo():
            _groups[key] = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds))
    return replace(world, group=_groups[key])


def ensure_process_group(world: World) -> None:
    """Create the process group that DeepSpeed needs even for one rank. It uses no port, so runs cannot collide."""
    if not dist.is_initialized():
        _start_process_group(world.device, store=dist.HashStore(), rank=0, world_size=1)


def device_group(partition: list[list[int]], timeout_seconds: int) -> Any:
    """Collective. Create a group for device tensors from each set of ranks, and return this rank's, if any."""
    key = dist.group.WORLD, str(partition), timeout_seconds
    if key not in _groups:
        _groups[key], _ = dist.new_subgroups_by_enumeration(partition, timedelta(seconds=timeout_seconds))
    return _groups[key]


@contextmanager
def sharing_cores(world: World) -> Iterator[None]:
    """Divide a machine's CPU cores among its ranks, for the duration of the block."""
    hosts = world.gather(socket.gethostname())
    before = torch.get_num_threads()
    threads = launch.threads_per_rank(hosts.count(socket.gethostname()))
    if threads is not None:
        # A process that no launcher started keeps a lower number that its caller chose.
        torch.set_num_threads(threads if world.size > 1 or "OMP_NUM_THREADS" in os.environ else min(threads, before))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _join_launched_ranks(info: launch.RankInfo, device: torch.device, timeout: timedelta) -> None:
    os.environ.update(launch.rendezvous_environment(info))
    if device.type == "cuda":
        _disable_broken_nccl_transports()
    try:
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    except RuntimeError as error:
        raise RanksNotConnected(
            f"the {info.size} ranks did not all meet at {os.environ['MASTER_ADDR']}, port "
            f"{os.environ['MASTER_PORT']}: {_first_line(error)}. Check that every rank started, that MASTER_ADDR names "
            "rank 0's machine, and that MASTER_PORT is free there and open to the others."
        ) from error
    store.set_timeout(timeout)
    # The launcher keeps its own keys in the same store.
    store = dist.PrefixStore("default_pg", store)
    with _connecting_gloo():
        if device.type == "cpu":
            network.choose_gloo_interface(store, info.rank, info.size)
        _start_process_group(device, store=store, rank=info.rank, world_size=info.size, timeout=timeout)


def _disable_broken_nccl_transports() -> None:
    """NCCL can hang on RTX 40 cards with a driver before 550.40.07. Of the launchers, only accelerate prevents that."""
    from accelerate.utils import check_cuda_p2p_ib_support

    if not check_cuda_p2p_ib_support():
        for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"):
            os.environ.setdefault(name, "1")


@contextmanager
def _connecting_gloo() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RanksNotConnected(
            f"cannot connect to the other ranks: {_first_line(error)}. {network.connection_advice()}"
        ) from error


def _refuse_shared_gpu(world: World) -> None:
    """Collective. NCCL connects at its first collective, and would fail there with "Duplicate GPU detected"."""
    first_user: dict[tuple[str, str], int] = {}
    for rank, (host, gpu) in enumerate(world.gather([socket.gethostname(), gpu_id(world.device)])):
        other = first_user.setdefault((host, gpu), rank)
        if gpu is not None and other != rank:
            raise UsageError(
                f"ranks {other} and {rank} would share one GPU of {host}, and NCCL needs a GPU for each rank. Launch "
                "no more ranks on a machine than it has GPUs, or pass --use_cpu to try the layout on CPU ranks."
            )


def _start_process_group(device: torch.device, **arguments: Any) -> None:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **arguments)
    _started_here.add(dist.group.WORLD)
    atexit.register(_end_process_group)


def abandon_peers() -> None:
    """Skip NCCL's shutdown before this rank exits on its own error: it would wait for peers that wait for this rank."""
    if dist.is_initialized() and dist.get_backend() == "nccl":
        atexit.unregister(_end_process_group)


def _end_process_group() -> None:
    _groups.clear()
    _started_here.clear()
    # An uncaught error abandons the peers too.
    if dist.is_initialized() and not (hasattr(sys, "last_value") and dist.get_backend() == "nccl"):
        dist.destroy_process_group()


def as_json_bytes(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(value, separators=(",", ":")).encode()), dtype=torch.uint8)


def from_json_bytes(payload: torch.Tensor) -> Any:
    return json.loads(payload.numpy().tobytes())


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(-1).view(torch.uint8)


def _tagged(transfers: Sequence[tuple[int, torch.Tensor]]) -> Iterator[tuple[int, int, torch.Tensor]]:
    counts: dict[int, int] = {}
    for peer, tensor in transfers:
        counts[peer] = counts.get(peer, 0) + 1
        yield counts[peer], peer, tensor


@contextmanager
def peers_alive() -> Iterator[None]:
    """Turn the failure of a collective into `RankLost`."""
    try:
        yield
    except (RankLost, torch.OutOfMemoryError):
        raise
    except RuntimeError as error:
        raise lost_ranks.from_error(error) from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(". ")
