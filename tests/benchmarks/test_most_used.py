"""The most used families, from a user's folder and flags to the saved model, against plain PyTorch."""

import json

import pytest

from benchmarks.models import checks
from benchmarks.models.case import Case
from benchmarks.models.classes import MOST_USED
from benchmarks.models.findings import Finding, WrongResult, findings_of
from benchmarks.models.reference import LEARNING_RATE
from tests.support.layouts import deepspeed_config
from tests.support.ranks import on_ranks


def train_each(folder, config):
    for name in MOST_USED:
        Case(name, folder / name).fine_tune("zero3", deepspeed=config)


def test_zero3_on_two_ranks_matches_plain_pytorch_and_saves_the_class_that_came_in(tmp_path):
    """One launch trains them all, since starting ranks costs more than training a tiny model."""
    cases = [Case(name, tmp_path / name) for name in MOST_USED]
    for case in cases:
        case.write_files()
    config = tmp_path / "zero3.json"
    config.write_text(json.dumps(deepspeed_config("zero3")))

    on_ranks(2, train_each, tmp_path, config, timeout=400)

    found = {}
    for case in cases:
        found |= findings_of(case.class_name, lambda case=case: checks.compare_run(case, case.folder / "zero3"))
    assert found == dict.fromkeys(MOST_USED, Finding("yes"))


def test_the_comparison_notices_a_learning_rate_that_is_off_by_a_thousandth(tmp_path):
    case = Case("LlamaForCausalLM", tmp_path)
    case.write_files()
    with pytest.raises(WrongResult):
        checks.compare_run(case, case.fine_tune("run", learning_rate=1.001 * LEARNING_RATE))
