"""Finds the pages of the manual, and the commands and scripts in them."""

from tests.support.clm_job import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
