"""Every command in the manual and in the recipes runs: with a tiny model, a little data and two steps.

Ranks are forked in place of a launcher, which tests/runs/launchers covers.
"""

import re
import shlex
from contextlib import ExitStack

import pytest

from finetune import cli
from tests.support import stand_ins
from tests.support.clm_job import ROOT
from tests.support.hosts import free_port
from tests.support.manual import LAUNCHERS, PAGES, RECIPES, commands_in, name_of
from tests.support.ranks import Ranks, run_command


def commands_to_run(path):
    # The doctor takes a minute, and has its own tests.
    return [words for words in commands_in(path) if not any("doctor" in word for word in words)]


SOURCES = [path for path in (*PAGES, *RECIPES) if commands_to_run(path)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    stand_ins.save_models(folder := tmp_path_factory.mktemp("models"))
    return folder


def without_launcher(words):
    """The number of ranks, and the words after `finetune`."""
    place = next(place for place, word in enumerate(words) if word.startswith("finetune"))
    job = [part for part in re.split("[./]", words[place]) if part in stand_ins.JOBS]
    return 2 if words[0] in LAUNCHERS else 1, [*job, *words[place + 1 :]]


def test_every_recipe_and_every_job_has_a_command_that_is_run():
    commands = {without_launcher(words)[1][0] for source in SOURCES for words in commands_to_run(source)}
    assert commands >= set(stand_ins.JOBS)
    assert set(SOURCES) >= set(RECIPES)


@pytest.mark.parametrize("source", SOURCES, ids=name_of)
def test_the_commands_run(source, models, tmp_path, monkeypatch):
    for path in (*models.iterdir(), ROOT / "recipes", ROOT / "ds_configs", ROOT / "data"):
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    address = f"127.0.0.1:{free_port()}"
    with ExitStack() as background:
        for typed in commands_to_run(source):
            ranks, words = without_launcher(typed)
            words = stand_ins.runnable(words)
            if "--role" in words:
                words += ["--cloud_address", address]
            if "cloud" in words:
                background.enter_context(Ranks(1, cli.main, words))
                continue
            # argparse ends `--help` by raising SystemExit.
            statuses = [getattr(status, "code", status) for status in run_command(ranks, *words)[0]]
            assert statuses == [0] * ranks, shlex.join(typed)
