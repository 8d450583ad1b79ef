"""`--help` of the commands and the job scripts."""

import sys

import pytest

from finetune import cli
from tests.support.clm_job import launch


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_command_has_help(command, capsys):
    try:
        assert cli.main([command, "--help"]) == 0
    except SystemExit as end:
        assert end.code == 0
    assert capsys.readouterr().out.startswith(f"usage: finetune {command}")


def test_help_needs_no_torch():
    code, output = launch(sys.executable, "-X", "importtime", "finetune/clm.py", "--help")
    assert code == 0
    assert "--global_batch_size" in output
    assert "| torch\n" not in output.replace("  ", "")
