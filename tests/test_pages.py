"""The manual's links lead somewhere, and its page of flags is current."""

import re
import runpy

import pytest

from tests.support.clm_job import ROOT
from tests.support.manual import PAGES, name_of


def test_the_page_of_flags_is_current():
    generator = runpy.run_path(ROOT / "docs/generate_flags.py")
    assert generator["PAGE"].read_text("utf-8") == generator["page"](), "run python docs/generate_flags.py"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
