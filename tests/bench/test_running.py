import json
import os
import sys
import types
from dataclasses import replace

import numpy as np
import pytest

from dubito.cli import main
from dubito.errors import DubitoWarning, InputError
from dubito.review.plots import new_axes
from dubito_bench import command, suites
from dubito_bench.executors import SerialExecutor
from dubito_bench.page import figures_page
from dubito_bench.report import means_table
from dubito_bench.results import Results
from dubito_bench.running import run_suite, select_runs
from dubito_bench.suite import Claim, Run, Suite, above_zero


def power(workspace, seed, exponent):
    with (workspace.work / "calls").open("a") as calls:
        calls.write(f"{seed}^{exponent} ")
    if (workspace.work / f"break-{seed}").exists():
        raise ZeroDivisionError("made to fail")
    return {"value": np.float32(seed**exponent), "curve": np.array([seed, np.nan])}


def runs(schedule):
    yield Run(power, {"kind": "timed"}, 0, {"exponent": 1}, alone=True)
    for kind, exponent in (("square", 2), ("cube", 3)):
        for seed in range(3 if schedule == "reduced" else 4):
            yield Run(power, {"kind": kind}, seed, {"exponent": exponent}, minutes=1)


def cubes_are_small(results):
    cubes = results.by_seed("value", kind="cube")
    return above_zero((9 if results.schedule == "reduced" else -9) - cubes, f"{cubes.mean():g}")


def plot(results):
    axes = new_axes()
    axes.plot(results.values("value", kind="cube"))
    return axes.figure


POWERS = Suite(
    title="Powers",
    runs=runs,
    report=lambda results: means_table(
        {k: results.where(kind=k) for k in ("square", "cube")}, ["value"]
    ),
    plots={"cubes": plot},
    claims=[Claim("Nobody", "Cubes are small", cubes_are_small, "they grow")],
)


@pytest.fixture(autouse=True)
def module(monkeypatch, tmp_path):
    module = types.SimpleNamespace(SUITE=POWERS)
    monkeypatch.setitem(sys.modules, "dubito_bench.suites.powers", module)
    for holder in (suites, command):
        monkeypatch.setattr(holder, "NAMES", ["powers"])
    monkeypatch.setenv("DUBITO_WORK", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return module


def run(**options):
    return run_suite("powers", executor=SerialExecutor(), **options)


def calls(folder):
    return (folder / "calls").read_text().split()


def test_a_suite_resumes_and_times_last(tmp_path):
    assert "| cube | not run |" in run(only=["square"], seeds=2)
    assert "| square | 1.667 |\n| cube | 3.000 |" in run()
    assert calls(tmp_path) == ["0^2", "1^2", "0^3", "1^3", "2^2", "2^3", "0^1"]
    assert "Reduced schedule: 7 of 7" in (tmp_path / "results/powers-reduced.md").read_text()
    assert (tmp_path / "results/plots/powers-reduced-cubes.png").read_bytes()[1:4] == b"PNG"


def test_a_record_says_where_it_comes_from(tmp_path):
    run(only=["cube/2"], schedule="paper")
    record = json.loads((tmp_path / "results/powers.jsonl").read_text())
    assert (record["schedule"], record["seed"], record["settings"]) == ("paper", 2, {"exponent": 3})
    assert record["figures"] == {"value": 8, "curve": [2, None]}
    assert "cores" in record["hardware"]
    assert "commit" in record


@pytest.mark.slow
def test_other_settings_another_schedule_or_again_run_afresh(tmp_path, module):
    run(only=["cube/2"])
    run(only=["cube/2"], again=True)
    run(only=["cube/2"], schedule="paper")
    module.SUITE = replace(
        POWERS, runs=lambda _: [Run(power, {"kind": "cube"}, 2, {"exponent": 4})]
    )
    assert "| cube | 16.000 |" in run()
    assert calls(tmp_path) == ["2^3", "2^3", "2^3", "2^4"]


@pytest.mark.slow
def test_a_failed_run_loses_no_other(tmp_path, capsys):
    (tmp_path / "break-1").touch()
    assert main(["bench", "powers", "--workers", "0"]) == 1
    assert "made to fail" in capsys.readouterr().err
    (tmp_path / "break-1").unlink()
    assert main(["bench", "powers", "--list"]) == 0
    assert "2 of 7 runs to do, roughly 2 minutes" in capsys.readouterr().out
    assert main(["bench", "powers", "--workers", "0"]) == 0
    assert calls(tmp_path)[7:] == ["1^2", "1^3"]


@pytest.mark.slow
def test_figures_that_were_not_measured_now_are_called_so():
    first, second = [], []
    run(tell=first.append)
    run(tell=second.append)
    assert "--again" not in "".join(first)
    assert "--again" in second[-1]


@pytest.mark.slow
def test_a_torn_line_costs_only_its_run(tmp_path):
    run(only=["cube"])
    path = tmp_path / "results/powers.jsonl"
    os.truncate(path, path.stat().st_size - 20)
    with pytest.warns(DubitoWarning, match="Line 3"):
        assert "| cube | 3.000 |" in run(only=["cube"])
    assert calls(tmp_path)[3:] == ["2^3"]


@pytest.mark.slow
def test_claims_are_decided_by_the_results(tmp_path):
    def page():
        return figures_page(tmp_path / "results", {"powers": POWERS}, tmp_path / "docs")

    assert "| Cubes are small | not run |" in page()
    run(seeds=1)
    assert "| [undecided: 1 of 3 seeds](../results/powers-reduced.md#claims) |" in page()
    tables = run()
    assert "| Cubes are small | [held](../results/powers-reduced.md#claims) |" in page()
    assert "| Cubes are small | held | 3 |" in tables
    assert "![cubes](plots/powers-reduced-cubes.png)" in tables
    assert "| Cubes are small | **failed**: they grow | 9 |" in run(schedule="paper")
    assert "[All the tables](../results/powers-paper.md)" in page()
    assert len(Results.read(tmp_path / "results/powers.jsonl", "reduced")) == 7


def test_an_optional_run_waits_for_its_variable(module, monkeypatch, tmp_path):
    optional = Run(power, {"kind": "square"}, 0, {"exponent": 2}, variable="DUBITO_TEST_PEER")
    module.SUITE, told = replace(POWERS, runs=lambda schedule: [optional]), []
    run(tell=told.append)
    assert "DUBITO_TEST_PEER" in told[0]
    assert not (tmp_path / "calls").exists()
    monkeypatch.setenv("DUBITO_TEST_PEER", "set")
    run()
    assert (tmp_path / "calls").read_text() == "0^2 "


def test_patterns_match_whole_labels():
    assert [r.name for r in select_runs("powers", "reduced", ["c*/1", "timed"])] == [
        "timed/0",
        "cube/1",
    ]
    with pytest.raises(InputError, match="No run of powers matches 'cub'"):
        select_runs("powers", "reduced", ["cub"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "no suite 'nothing'. Choose from powers"),
        (["powers", "--schedule", "full"], "Choose from reduced, paper"),
        (["powers", "--workers", "2", "--scheduler", "x"], "Leave it out"),
        (["all", "--only", "cube"], "Name that suite"),
        (["figures"], "There are no results in results"),
        (["figures", "--out", "."], "There are no results in ."),
        (["figures", "--list"], "no runs to list"),
    ],
)
def test_a_fault_in_the_options_names_its_remedy(arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err
