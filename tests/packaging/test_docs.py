"""The examples and the relative links of README.md and of every page under docs/."""

import os
import re
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def examples_of(page):
    """The blocks fenced as `python`. A fragment that cannot run alone is fenced as `py` instead."""
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def prose_of(page):
    """The page without its code blocks, in which a C++ lambda looks like a link and a comment like a heading."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """The anchor that GitHub gives each heading: lower case, with hyphens for spaces and no other punctuation."""
    headings = re.findall(r"^#+ +(.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    def is_broken(link):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors_of(target))

    without_inline_code = re.sub(r"`[^`]*`", "", prose_of(page))
    return [link for link in re.findall(r"\]\((?!https?:)([^)]+)\)", without_inline_code) if is_broken(link)]


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=name_of)
def test_the_examples_run(page):
    """A page's examples run in order as one program, so a later one may use the names of an earlier one."""
    program = "\n".join(examples_of(page))
    assert "assert " in program
    with mock.patch.dict(os.environ):
        exec(program, {})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_counts_as_a_broken_link(tmp_path):
    (tmp_path / "other.md").write_text("## The `cpu-ops` command\n```sh\n# Comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n[a](#top) [b](other.md#the-cpu-ops-command) `[&](int x)` [`c`](gone.md) [d](other.md#comment) [e](#end)"
    )
    assert broken_links(page) == ["gone.md", "other.md#comment", "#end"]
