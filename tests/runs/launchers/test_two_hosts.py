"""One run on two hosts: network namespaces joined by a veth pair, each with a torchrun of its own."""

import signal
import sys
import time
from contextlib import ExitStack

from tests.support.clm_job import flags_for, launched
from tests.support.hosts import ADDRESSES
from tests.support.ranks import run_command
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.runs import history, status, weights


def test_a_run_on_two_hosts_stops_together_and_resumes_on_one(hosts, tmp_path):
    flags = [*flags_for(tmp_path), "--max_steps", 40, "--resume_from_checkpoint", "auto"]
    folder = tmp_path / "two"
    with ExitStack() as running:
        launchers = []
        for number in range(2):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--node_rank", number]
            torchrun += ["--master_addr", ADDRESSES[0], "--master_port", 29500, "finetune/clm.py"]
            command = [
                *hosts.prefix(number),
                "env",
                "-u",
                "GLOO_SOCKET_IFNAME",
                *torchrun,
                *flags,
                "--deepspeed",
                "zero3",
            ]
            variables = {"OMP_NUM_THREADS": "1"}
            launchers.append(running.enter_context(launched(*command, "--output_dir", folder, env=variables)))
        deadline = time.monotonic() + 240
        while not (folder / "metrics.jsonl").exists():
            assert time.monotonic() < deadline
            assert all(launcher.poll() is None for launcher in launchers)
            time.sleep(0.005)
        launchers[1].send_signal(signal.SIGTERM)
        for launcher in launchers:
            print(launcher.communicate(timeout=60)[0])
    assert status(folder) == "stopped"
    assert history(folder)[-1]["step"] < 40

    for output in (folder, tmp_path / "one"):
        assert run_command(1, "clm", *flags, "--output_dir", output)[0] == [0]
    assert_same_curve(history(folder), history(tmp_path / "one"))
    assert_same_weights(weights(folder), weights(tmp_path / "one"))
