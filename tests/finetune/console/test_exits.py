import signal

import pytest

from engines.distributed import launch
from engines.errors import TrainingStopped
from finetune.console import exits


@pytest.mark.parametrize(
    "flags", ["--hub_token hf_secret", "--token=hf_secret", "--use-auth-token hf_secret", "--token"]
)
def test_the_command_that_resumes_a_run_has_no_token(flags, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(launch, "launch_command", lambda: f"finetune clm {flags} --eos_token end".split())

    def stopped(_):
        raise TrainingStopped("Stopped.", signal.SIGTERM, tmp_path, None)

    assert exits.run(stopped, []) == 128 + signal.SIGTERM
    command = capsys.readouterr().err.splitlines()[-1].strip()
    assert command == f"finetune clm --eos_token end --output_dir {tmp_path} --resume_from_checkpoint auto"
