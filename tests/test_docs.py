"""The Python blocks of each page run as they stand, in order; so do docstrings and examples/."""

import doctest
import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest
import typer

import dubito
from dubito.cli import build_app
from dubito.job import Parameters

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE = ROOT / "src"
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "file", [p for p in sorted(SOURCE.rglob("*.py")) if ">>> " in text_of(p)], ids=lambda p: p.name
)
def test_the_docstrings_examples_give_what_they_show(file):
    module = import_module(".".join(file.relative_to(SOURCE).with_suffix("").parts))
    failed, attempted = doctest.testmod(module)
    assert (failed, attempted) == (0, text_of(file).count(">>> "))


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda p: p.name)
def test_a_script_runs_to_its_end_with_short_fits(script, tmp_path, monkeypatch, capsys):
    def short(**given):
        epochs = None if given["method"] == "wrap" else 2
        return checked(**given | {"config": dubito.Config(epochs=epochs), "n_jobs": 1})

    checked = Parameters.checked
    monkeypatch.setattr(Parameters, "checked", short)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    assert "unfamiliar" in capsys.readouterr().out  # each shows an input that it must refuse


def test_every_option_of_every_command_is_documented():
    commands = typer.main.get_command(build_app()).commands.values()
    options = {name for c in commands for p in c.params for name in p.opts if name[0] == "-"}
    assert options <= set(re.findall(r"-[-\w]+", text_of(ROOT / "docs/commands.md")))


def test_every_public_name_and_parameter_is_documented():
    assert {*dubito.__all__} <= set(re.findall(r"dubito\.(\w+)", text_of(ROOT / "docs/api.md")))
    arguments = dubito.Classifier.__doc__.partition("Args:")[2].partition("Attributes:")[0]
    described = re.findall(r"^ +(\w+): ", arguments, re.MULTILINE)
    assert {*described} == {*dubito.Classifier().get_params()}
