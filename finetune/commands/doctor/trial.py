"""Starts real ranks for two steps of training, and says what went wrong with them."""

import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from engines.split.address import reserved_on_loopback
from finetune.commands.doctor.result import CheckResult
from finetune.flags.command_line import module_command

_FIXES = {
    "shm|shared memory|Bus error|SIGBUS": "Make /dev/shm larger.",
    "No space left": "Free some space in the temporary folder, or set TMPDIR to another.",
    "out of memory|SIGKILL": "Free the memory that other programs hold; nvidia-smi and top list them.",
    "NCCL": "NCCL_DEBUG=INFO shows the cause. Often NCCL_P2P_DISABLE=1 helps, or NCCL_SOCKET_IFNAME=lo on one machine.",
    "(?i)gloo|resolve|address|connect": "Set GLOO_SOCKET_IFNAME to an interface that is up: lo, on one machine.",
    "plain PyTorch": "Reinstall torch and deepspeed in a clean environment.",
}
_WHEN_HUNG = "Raise --timeout if the machine is busy. Ranks that hang on GPUs often run with NCCL_P2P_DISABLE=1."
_OTHERWISE = (
    "FINETUNE_VERBOSE=1 torchrun --nproc_per_node 2 -m finetune.commands.doctor.trial_rank shows all of the error."
)


def layouts(gpus: int) -> list[tuple[int, bool]]:
    """Return each trial's number of ranks, and whether they use GPUs. NCCL cannot put two ranks on one GPU."""
    if gpus > 1:
        return [(2, True)]
    return [(1, True), (2, False)] if gpus else [(2, False)]


def step(ranks: int, *, is_gpu: bool, timeout: float) -> CheckResult:
    layout = f"ZeRO-2 on {ranks} {'GPU' if is_gpu else 'CPU'} {'ranks' if ranks > 1 else 'rank'}"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="finetune-doctor-")))
        host, port = stack.enter_context(reserved_on_loopback())
        shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": host, "MASTER_PORT": str(port)}
        shared |= {"TMPDIR": str(folder), "HF_HUB_OFFLINE": "1"}
        if not is_gpu:
            shared |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
        processes = []
        for rank in map(str, range(ranks)):
            log = stack.enter_context((folder / f"{rank}.log").open("w"))
            variables = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
            command = module_command("finetune.commands.doctor.trial_rank")
            processes.append(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env=variables)))
            stack.callback(processes[-1].kill)
        deadline = time.monotonic() + timeout
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            if time.monotonic() > deadline:
                return CheckResult("training step", "error", f"{layout} had not ended after {timeout:g} s", _WHEN_HUNG)
            time.sleep(0.1)
        for index, code in enumerate(codes):
            if code:
                return _failure(layout, code, (folder / f"{index}.log").read_text(errors="replace"))
    return CheckResult("training step", "ok", f"{layout} trains and saves, with the losses of plain PyTorch")


def _failure(layout: str, code: int, log: str) -> CheckResult:
    lines = [line for line in log.splitlines() if re.search(r"(?i)error|exception", line)] or log.splitlines() or [""]
    cause = f"a rank died of {signal.Signals(-code).name}" if code < 0 else lines[-1].strip()
    fix = next((fix for sign, fix in _FIXES.items() if re.search(sign, cause)), _OTHERWISE)
    return CheckResult("training step", "error", f"{layout} failed: {cause:.400}", fix)
