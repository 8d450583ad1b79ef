"""`finetune doctor` imports the libraries and trains, in processes of its own."""

import os
import re
import sys
from pathlib import Path

from finetune.commands.doctor import trial
from tests.support.clm_job import launch


def test_a_machine_with_no_compiler_can_train_and_is_told_what_it_lacks(tmp_path):
    """It is run from a folder with a finetune.py of the user's own, which none of its processes may take for ours."""
    (work := tmp_path / "work").mkdir()
    (work / "finetune.py").write_text("open('ran', 'w')")
    bare = {"PATH": str(tmp_path), "CXX": "", "COLUMNS": "1000"}
    finetune = Path(sys.executable).with_name("finetune")
    code, output = launch(finetune, "doctor", "--output_dir", tmp_path / "new", env=bare, cwd=work)
    verdicts = {subject: verdict for verdict, subject in re.findall(r"^(\w+) {2,}(\w+)", output, re.MULTILINE)}
    assert (code, verdicts["compiler"], verdicts["ninja"], verdicts["bitsandbytes"]) == (0, "warning", "warning", "ok")
    assert "ZeRO-2 on 2 CPU ranks trains and saves" in output
    assert output.count("Fix: ") == list(verdicts.values()).count("warning")
    assert sorted(tmp_path.rglob("*")) == [work, work / "finetune.py"]


def test_ranks_that_cannot_meet_or_that_hang_get_a_fix(monkeypatch):
    assert "had not ended after 0.1 s" in trial.step(2, is_gpu=False, timeout=0.1).detail
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "absent0")
    found = trial.step(2, is_gpu=False, timeout=120)
    assert (found.status, "GLOO_SOCKET_IFNAME" in found.fix) == ("error", True)
