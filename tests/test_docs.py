"""The docs' links lead somewhere, and the tutorial does what it says."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from docs import make_api

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
INDEX = ROOT / "docs/README.md"
DOCS = sorted((ROOT / "docs").rglob("*.md"))


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def links_of(page):
    """The file and the anchor of each relative link and picture."""
    for token in tokens_of(page):
        for child in token.children or ():
            target = child.attrGet("href") or child.attrGet("src")
            if target and "://" not in target:
                file, _, anchor = target.partition("#")
                yield (page.parent / file).resolve() if file else page, anchor


def anchors_of(page):
    """The headings' anchors, as GitHub makes them."""
    tokens = tokens_of(page)
    headings = (tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def without_decimals(text):
    """Decimals may differ between machines, and the width of a table's columns with them."""
    return " ".join(re.sub(r"\d+\.\d+", "#", text).split())


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page.relative_to(ROOT)} -> {file}#{anchor}"
        for page in [*ROOT.glob("*.md"), *DOCS]
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert not broken


def test_the_index_lists_every_page():
    assert not set(DOCS) - {INDEX} - {file for file, _ in links_of(INDEX)}


def test_the_readme_links_to_the_index():
    assert INDEX in {file for file, _ in links_of(README)}


def test_the_readmes_table_has_the_tutorials_columns_and_the_demos_schemes():
    ((header, *rows),) = [token.content.splitlines() for token in tokens_of(README) if token.info == "text"]
    assert " ".join(header.split()) in " ".join((ROOT / "docs/tutorial.md").read_text("utf-8").split())
    schemes = ",".join(row.split()[0].removeprefix("scheme=") for row in rows)
    assert f"SCHEMES := {schemes}\n" in (ROOT / "Makefile").read_text("utf-8")


def test_pages_that_configs_name_exist():
    configs = "".join(config.read_text("utf-8") for config in (ROOT / "conf").rglob("*.yaml"))
    assert {ROOT / name for name in re.findall(r"docs/\S+\.md", configs)} <= set(DOCS)


def test_the_development_page_describes_every_package():
    described = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/development.md").read_text("utf-8"))
    assert set(described) == {path.parent.name for path in ROOT.glob("src/irmanet/*/__init__.py")}


def test_modules_that_the_development_page_names_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/development.md").read_text("utf-8"))
    missing = [
        name for name in named if not ((ROOT / name).exists() or (ROOT / "src/irmanet" / name).exists())
    ]
    assert not missing


def test_the_api_reference_is_up_to_date():
    written = make_api.PAGE.read_text("utf-8")
    assert written == make_api.page(), "A signature or a docstring has changed. Run `make api`."


def follow(page, folder, table):
    """Run each ``bash`` block. A ``text`` block is in its output, and a ``csv`` block begins ``table``."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "HF_HUB_OFFLINE": "0"}  # As a reader does, it fetches weights.
    printed = ""
    for block in (token for token in tokens_of(ROOT / page) if token.type == "fence"):
        if block.info == "bash":
            command = ["bash", "-ec", block.content]
            ended = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
            )
            printed = ended.stdout + ended.stderr
            assert ended.returncode == 0, block.content + printed
        elif block.info == "csv":
            assert (folder / table).read_text("utf-8-sig").startswith(block.content)
        else:
            for line in block.content.splitlines():
                assert without_decimals(line) in without_decimals(printed)


@pytest.mark.slow
def test_the_page_on_cross_validation_leads_to_a_papers_table_and_figure(tmp_path):
    follow("docs/how-to/cross-validation.md", tmp_path, "bones/labels.csv")
    assert all(
        text in (tmp_path / "table.tex").read_text() for text in ("for each group", "Change from", "NPV")
    )
    assert (tmp_path / "roc.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_the_tutorial_prints_and_writes_what_it_says(tmp_path):
    follow("docs/tutorial.md", tmp_path, "demo/labels.csv")
    run = tmp_path / "outputs/runs/first/scheme=irma"
    for file in (run / "confusion.png", run / "pictures/mistakes.png", tmp_path / "outputs/report.html"):
        assert file.exists()
    assert (tmp_path / "similar.html").read_text("utf-8").count("<img") == 1 + 5
