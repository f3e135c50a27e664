"""Every relative link of the docs leads to a file, and to a heading in it."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(text):
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


def links(page, text):
    """Each as it is written, with its file and its anchor."""
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(text))):
        name, _, anchor = link.partition("#")
        yield link, (page.parent / name).resolve() if name else page, anchor


def broken_links(page, text):
    return [
        link
        for link, file, anchor in links(page, text)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def test_every_link_resolves():
    broken = {str(x.relative_to(ROOT)): broken_links(x, x.read_text()) for x in PAGES}
    assert not {page: found for page, found in broken.items() if found}


def test_planted_links_are_found():
    text = "[a](docs/tutorial.md#next) [b](docs/none.md) [c](docs/tutorial.md#none) [d](#none)"
    assert broken_links(PAGES[0], text) == ["docs/none.md", "docs/tutorial.md#none", "#none"]


def test_the_readme_lists_every_page():
    listed = {file for _, file, _ in links(PAGES[0], PAGES[0].read_text())}
    assert not set(PAGES[1:]) - listed
