"""Every link in the manual leads to a file, and to a heading in it."""

import re

from tests.deploy.shipped import ROOT


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_no_link_is_broken_and_every_page_is_linked():
    pages, broken, reached = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")], [], set()
    for page in pages:
        for link in re.findall(r"\]\((?!https?:)(.+?)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            reached.add(target)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []
    assert set(pages[1:]) - reached == set()
