"""Every link in the manual, and every page that the code names, leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
PACKAGES = ("api", "bench_functions", "benchmarks", "checker", "examples", "tests")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


@pytest.mark.parametrize("readme", sorted(ROOT.glob("README*.md")), ids=lambda page: page.name)
def test_the_readme_leads_to_every_page(readme):
    linked = {ROOT / link.partition("#")[0] for link in links(readme)}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


def test_pages_that_the_code_names_exist():
    sources = (source for package in PACKAGES for source in (ROOT / package).rglob("*.py"))
    named = {(source, page) for source in sources for page in re.findall(r"docs/[\w/-]+\.md", source.read_text())}
    assert named
    assert [(source, page) for source, page in named if not (ROOT / page).exists()] == []
