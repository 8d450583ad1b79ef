"""`finetune doctor` imports the libraries and trains, in processes of its own."""

import os
import re
import sys

import pytest

from finetune.commands.doctor import libraries, trial
from tests.support.clm_job import flags_for, launch, tool
from tests.support.ranks import run_command


def test_a_machine_with_no_compiler_can_train_and_is_told_what_it_lacks(tmp_path):
    bare = {"PATH": str(tmp_path), "CXX": "", "COLUMNS": "1000"}
    code, output = launch(sys.executable, "-m", "finetune.cli", "doctor", "--output_dir", tmp_path / "new", env=bare)
    verdicts = {subject: verdict for verdict, subject in re.findall(r"^(\w+) {2,}(\w+)", output, re.MULTILINE)}
    assert (code, verdicts["compiler"], verdicts["ninja"], verdicts["bitsandbytes"]) == (0, "warning", "warning", "ok")
    assert "ZeRO-2 on 2 CPU ranks trains and saves" in output
    assert output.count("Fix: ") == list(verdicts.values()).count("warning")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("config", ["zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"])
def test_no_bundled_config_calls_a_compiler(config, tmp_path):
    for name in ("c++", "g++", "gcc", "cc", "clang++", "nvcc", "ninja"):
        tool(tmp_path / "bin", name, f"echo $0 >> {tmp_path}/called; exit 1")
    traps = {"PATH": tmp_path / "bin", "CXX": "c++", "TORCH_EXTENSIONS_DIR": tmp_path / "built"}
    flags = [*flags_for(tmp_path), "--max_steps", 1, "--sample_answers", 0, "--output_dir", tmp_path / "run"]
    assert run_command(2, "clm", *flags, "--deepspeed", config, env=traps)[0] == [0, 0]
    assert not (tmp_path / "called").exists()
    assert not (tmp_path / "built").exists()


def test_a_users_own_finetune_py_is_not_run(tmp_path, monkeypatch):
    (tmp_path / "finetune.py").write_text("open('ran', 'w')")
    monkeypatch.chdir(tmp_path)
    assert libraries.load(timeout=300).can_train
    assert not (tmp_path / "ran").exists()


def test_ranks_that_cannot_meet_or_that_hang_get_a_fix(monkeypatch):
    assert "had not ended after 0.1 s" in trial.step(2, is_gpu=False, timeout=0.1).detail
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "absent0")
    found = trial.step(2, is_gpu=False, timeout=120)
    assert (found.status, "GLOO_SOCKET_IFNAME" in found.fix) == ("error", True)
