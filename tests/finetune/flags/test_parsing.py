"""Flags and config files into dataclasses."""

import pytest

from finetune.flags import parsing
from finetune.flags.command_line import as_flags
from finetune.inputs.clm.options import ClmDataOptions
from finetune.inputs.images.options import ImageDataOptions
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.jobs.clm.flags import ClmJob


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
    for argv in (flags, config, as_flags({"resume_with_changes": expected})):
        assert ClmJob.parse(argv, "finetune clm").training.resume_with_changes == expected


@pytest.mark.parametrize(
    ("options", "alias", "name", "expected"),
    [
        (ClmDataOptions, "dataset_text_field", "text_column", "64"),
        (ClmDataOptions, "max_seq_length", "max_length", 64),
        (ClassifyDataOptions, "max_seq_length", "max_length", 64),
        (ClassifyDataOptions, "text_column_names", "text_columns", ("64",)),
        (ClassifyDataOptions, "label_column_name", "label_column", ("64",)),
        (ImageDataOptions, "image_column_name", "image_column", "64"),
        (ImageDataOptions, "label_column_name", "label_column", "64"),
        (ImageDataOptions, "train_dir", "train_file", ("64",)),
        (ImageDataOptions, "validation_dir", "validation_file", ("64",)),
        (ImageDataOptions, "test_dir", "test_file", ("64",)),
    ],
)
def test_the_name_that_other_tools_give_a_flag_sets_it(options, alias, name, expected):
    assert parsing.read(options, [f"--{alias}", "64"], prog="finetune").values == {name: expected}


def test_a_config_file_may_be_the_first_argument(tmp_path):
    (tmp_path / "run.yaml").write_text("seed: 1\nmax_steps: 2")
    flags = parsing.read(ClmJob, [str(tmp_path / "run.yaml"), "--seed", "3"], prog="finetune clm")
    assert flags.values == {"seed": 3, "max_steps": 2}


def test_a_repeated_dataset_name_overrides_and_says_so(caplog):
    from finetune.inputs.options import DataOptions

    options = parsing.parse(DataOptions, ["--dataset_name", "a", "--dataset_name", "b", "c"], prog="finetune clm")
    assert options.dataset_name == ("b", "c")
    assert "only the last counts" in caplog.text
