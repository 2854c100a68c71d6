"""Links between the pages, and from them to the source."""

import re

import pytest

from tests.docs.examples import FENCED
from tests.support.peer import ROOT

README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {file for file, _ in links(README)} == set()


def test_the_pages_that_the_source_names_exist():
    patterns = ("python/**/*.py", "rust/*/src/**/*.rs", "tests/**/*.py", "benches/**/*.py")
    sources = (path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    named = {name for source in sources for name in re.findall(r"docs/[\w/-]+\.md", source)}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
