"""The manual's `dubito` lines: run on made-up files, or parsed where they would take hours."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer
from PIL import Image

from dubito.cli import build_app

ROOT = Path(__file__).parents[2]
TABLES = ("loans.csv", "applications.csv", "last-year.csv", "last-quarter.csv")


def commands_of(page):
    text = (ROOT / page).read_text(encoding="utf-8").replace("\\\n", " ")
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    lines = re.findall(r"(?:^|-- )dubito (.*)", blocks, re.MULTILINE)
    assert lines
    return [shlex.split(line, comments=True) for line in lines]


def write_images(folder, brightness):
    folder.mkdir(parents=True)
    noise = np.random.default_rng(brightness).integers(40, size=(40, 12, 12), dtype=np.uint8)
    for number, image in enumerate(noise + brightness):
        Image.fromarray(image).save(folder / f"{number}.png")


@pytest.fixture
def users_folder(tmp_path, monkeypatch, loans, new_loans):
    monkeypatch.chdir(tmp_path)
    for name in (*TABLES, "new-applicants.csv"):
        shutil.copy(loans if name == "loans.csv" else new_loans, name)
    pd.read_csv(loans).rename(columns={"status": "Loan_Status"}).to_csv("loan.csv", index=False)
    for name in ("photos/dark", "test/dark", "inbox"):
        write_images(tmp_path / name, 20)
    for name in ("photos/light", "test/light", "strangers"):
        write_images(tmp_path / name, 180)


@pytest.mark.slow
@pytest.mark.usefixtures("users_folder")
@pytest.mark.parametrize("page", ["README.md", "docs/commands.md", "docs/images.md"])
def test_the_commands_run_in_order(page, run, fast):
    haste = {"fit": fast, "compare": ["--methods", "plain", "--effort", "quick"]}
    haste["demo"] = ["--help"]  # it has a test of its own
    for command in commands_of(page):
        outcome = run(*command, *haste.get(command[0], []))
        assert outcome.status == 0, (command, outcome.err)


@pytest.mark.parametrize("page", ["docs/backbones.md", "docs/benchmarks.md", "docs/review.md"])
def test_the_long_commands_have_options_that_exist(page):
    commands = typer.main.get_command(build_app()).commands
    for name, *arguments in commands_of(page):
        known = {option for parameter in commands[name].params for option in parameter.opts}
        assert {word for word in arguments if word.startswith("-")} <= known
