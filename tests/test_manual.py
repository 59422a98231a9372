"""What the manual and the examples point to is there."""

import importlib
import re

from support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{page.name}: {link}"


def broken_imports(file):
    imports = re.findall(r"^ *from (torchrepro[\w.]*) import ([\w, ]+)$", file.read_text(), re.M)
    for module, names in imports:
        for name in names.split(", "):
            try:
                if not hasattr(importlib.import_module(module), name):
                    importlib.import_module(f"{module}.{name}")
            except ImportError:
                yield f"{file.name}: {module}.{name}"


def test_every_link_leads_somewhere():
    assert [link for page in PAGES for link in broken_links(page)] == []


def test_every_name_that_is_imported_exists():
    files = [*PAGES, *ROOT.glob("examples/**/*.py"), *ROOT.glob("tools/*.py")]
    assert [name for file in files for name in broken_imports(file)] == []


def test_a_broken_page_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# A b\n[x](#a-b) [y](#c) [z](b.md)\nfrom torchrepro import case, codec\n")
    assert list(broken_links(page)) == ["a.md: #c", "a.md: b.md"]
    assert list(broken_imports(page)) == ["a.md: torchrepro.codec"]
