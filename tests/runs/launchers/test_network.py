"""Ranks on two hosts find each other with no GLOO_SOCKET_IFNAME. The hosts are network namespaces."""

import os
import subprocess
from multiprocessing.connection import wait

import pytest
import torch.distributed as dist

from engines import TrainingFailed
from engines.distributed import world
from tests.support.clm_job import flags_for
from tests.support.hosts import ADDRESSES, DEVICE
from tests.support.ranks import Ranks, on_ranks, run_command


def meet(hosts, host_of_rank, masters, is_like_nccl=False):
    rank = int(os.environ["RANK"])
    hosts.enter(host_of_rank[rank])
    os.environ["MASTER_ADDR"] = masters[host_of_rank[rank]]
    if is_like_nccl:
        os.environ["GLOO_SOCKET_IFNAME"] = DEVICE
        dist.init_process_group("gloo")
        dist.get_backend_config = lambda: "cuda:nccl"
    del os.environ["GLOO_SOCKET_IFNAME"]
    return world.launched(30).gather(os.environ["GLOO_SOCKET_IFNAME"])


@pytest.mark.parametrize("is_like_nccl", [False, True])
def test_rank_0s_host_may_know_its_own_name_as_a_loopback_address(is_like_nccl, hosts):
    assert on_ranks(3, meet, hosts, (0, 0, 1), ("127.0.1.1", ADDRESSES[0]), is_like_nccl)[0] == [DEVICE] * 3


def test_ranks_on_one_host_stay_off_the_network(hosts):
    assert on_ranks(2, meet, hosts, (0, 0), ["localhost"], env={"NCCL_SOCKET_IFNAME": DEVICE})[0] == ["lo"] * 2


@pytest.mark.parametrize(
    ("setting", "interface"), [("fast", "fast0"), ("=fast", DEVICE), ("^lo,wi", "fast0"), ("^docker", DEVICE)]
)
def test_gloo_keeps_to_the_interfaces_that_nccl_may_use(setting, interface, hosts):
    commands = [f"link add fast0 netns {hosts.names[0]} type veth peer name fast0 netns {hosts.names[1]}"]
    for number, name in enumerate(hosts.names, start=1):
        commands += [f"-n {name} address add 198.18.1.{number}/24 dev fast0", f"-n {name} link set fast0 up"]
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)
    chosen = on_ranks(2, meet, hosts, (0, 1), [ADDRESSES[0]] * 2, env={"NCCL_SOCKET_IFNAME": setting})
    assert chosen[0] == [interface] * 2


def meet_on_loopback(hosts):
    hosts.enter(int(os.environ["RANK"]))
    world.launched(30)


def test_hosts_that_cannot_connect_say_what_to_set(hosts):
    with Ranks(2, meet_on_loopback, hosts, env={"MASTER_ADDR": ADDRESSES[0]}) as ranks:
        # The rank that is refused says so at once. Its peer only waits, until the launcher ends it.
        assert wait([process.sentinel for process in ranks.processes], timeout=60)
        ranks.kill()
        (error,) = filter(None, ranks.outcomes())
    assert isinstance(error, TrainingFailed)
    assert "uses the interface lo. On each machine, set GLOO_SOCKET_IFNAME" in str(error)
    assert f"(it has lo, {DEVICE})" in str(error)


def test_a_job_whose_peer_never_starts_ends_with_one_message(tmp_path):
    flags = [*flags_for(tmp_path), "--ddp_timeout", 1, "--output_dir", tmp_path / "run"]
    statuses, output = run_command(1, "clm", *flags, env={"WORLD_SIZE": 2}, timeout=60)
    assert statuses == [1]
    assert output.count("error: the 2 ranks did not all meet at 127.0.0.1") == 1
