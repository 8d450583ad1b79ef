"""The manual says what the code does."""

import os
import re
import runpy
from pathlib import Path

import pytest

from tests.ranks import on_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_page_of_flags_is_current():
    generator = runpy.run_path(ROOT / "docs/generate_flags.py")
    assert generator["PAGE"].read_text("utf-8") == generator["page"](), "run python docs/generate_flags.py"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def run_in(folder, code):
    os.chdir(folder)
    exec(code, {})


@pytest.mark.parametrize(("number", "ranks"), [(0, 2), (1, 1)])
def test_the_python_examples_run_and_learn(number, ranks, tmp_path):
    """Each ends with an assertion of its own."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.DOTALL)
    on_ranks(ranks, run_in, tmp_path, examples[number], timeout=300)
    assert len(list(tmp_path.glob("checkpoints/*/all_results.json"))) == 1
