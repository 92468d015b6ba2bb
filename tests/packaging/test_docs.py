"""The manual's links lead somewhere, and its index leads to every page."""

import re

from product import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    targets = (each.partition("#") for each in re.findall(r"\]\((\S+?)\)", prose(page)) if "://" not in each)
    return [((page.parent / file).resolve() if file else page, anchor) for file, _, anchor in targets]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_link_has_its_file_and_its_heading():
    broken = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_each_page_is_in_an_index():
    listed = {target for index in ("README.md", "reference/findings.md") for target, _ in links(DOCS / index)}
    assert set(DOCS.glob("*/**/*.md")) - listed == set()
