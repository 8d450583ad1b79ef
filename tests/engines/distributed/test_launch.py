"""What a rank reads from its launcher's environment."""

import pytest

from engines.distributed import launch as launching


@pytest.mark.parametrize(
    ("hostlist", "first"),
    [
        ("gpu-a", "gpu-a"),
        ("node3,node1", "node3"),
        ("gpu[07-09,12],login1", "gpu07"),
        ("login1,gpu[07,09]", "login1"),
        ("rack[2,4]-node[010-016].ib", "rack2-node010.ib"),
    ],
)
def test_rank_0_is_found_in_slurms_node_list_without_scontrol(hostlist, first, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("SLURM_STEP_NODELIST", hostlist)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert launching.rendezvous_environment(launching.RankInfo(1, 2, 1))["MASTER_ADDR"] == first


def test_ranks_share_the_cores_unless_the_user_chose_a_number(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert launching.threads_per_rank(2) == max(launching.threads_per_rank(1) // 2, 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert launching.threads_per_rank(1) is None
