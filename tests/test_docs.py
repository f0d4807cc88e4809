"""The Python blocks of the README and of each page under docs/ run as they stand, in order."""

import re
from pathlib import Path

import pytest
import typer

import dubito
from dubito.cli.app import build_app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(text_of(p))], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = text_of(page), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # tracebacks give the page's lines
        exec(compile(padding + block[1], str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)", BLOCK.sub("", text_of(page)))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_option_of_every_command_is_documented():
    commands = typer.main.get_command(build_app()).commands.values()
    options = {name for c in commands for p in c.params for name in p.opts if name[0] == "-"}
    assert options <= set(re.findall(r"-[-\w]+", text_of(ROOT / "docs/commands.md")))


def test_every_public_name_and_parameter_is_documented():
    names = {*dubito.__all__, *dubito.Classifier().get_params()}
    assert names <= set(re.findall(r"\w+", text_of(ROOT / "docs/api.md")))
