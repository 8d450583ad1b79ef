"""Flags and config files into dataclasses."""

import pytest

from finetune.flags.command_line import spelled
from finetune.jobs.clm.flags import parse_clm_job


@pytest.mark.parametrize(
    ("words", "yaml", "expected"),
    [
        ([], "true", True),
        (["true"], "yes", True),
        (["False"], "no", False),
        (["data"], "data", ("data",)),
        (["max_steps", "data"], "[max_steps, data]", ("max_steps", "data")),
    ],
)
def test_resume_with_changes_is_a_switch_or_a_list(words, yaml, expected, tmp_path):
    (tmp_path / "run.yaml").write_text(f"resume_with_changes: {yaml}")
    flags, config = ["--resume_with_changes", *words, "--seed", "1"], ["--config", str(tmp_path / "run.yaml")]
    for argv in (flags, config, spelled({"resume_with_changes": expected})):
        assert parse_clm_job(argv, "finetune clm").training.resume_with_changes == expected
