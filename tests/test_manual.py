"""The manual's code runs, and its links lead somewhere. test_examples.py runs the other pages."""

import posixpath
import re

import pytest
from manual_support import FIRST_HALF, PAGES, ROOT, check_page

NOTEBOOKS = sorted(f"examples/{path.name}" for path in ROOT.glob("examples/*.ipynb"))


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text("utf-8"), flags=re.M | re.S)


def local_links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(ROOT / page))
    return [target for target in targets if "://" not in target]


def anchors(path):
    headings = re.findall(r"^#+ (.*)$", prose(path), re.M)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", FIRST_HALF)
@pytest.mark.slow
def test_a_pages_code_prints_what_its_comments_say(page, tmp_path):
    check_page(page, tmp_path)


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS)
def test_a_pages_links_lead_somewhere(page):
    for link in local_links(page):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_quick_start_links_every_page_and_notebook():
    linked = {posixpath.normpath(f"docs/{link}") for link in local_links("docs/index.md")}
    assert {*PAGES, *NOTEBOOKS} - linked == {"README.md", "CONTRIBUTING.md", "docs/index.md"}
