"""Wall time and peak memory of the commands, each in a process of its own."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dubito_bench.report import cell, means_table, paragraphs, table
from dubito_bench.results import Results
from dubito_bench.suite import Figures, Run, Schedule, Suite, Workspace
from dubito_bench.timing import command_cost

# The set, its file, its target or else the last column, further flags, and minutes.
_FITS = {
    "loan": ("loan", "tables/loan.csv", None, (), 0.7),
    "loan-quick": ("loan", "tables/loan.csv", None, ("--effort", "quick"), 0.3),
    "concrete": ("concrete", "uci/concrete.csv", None, (), 0.7),
    "concrete-limit-10s": ("concrete", "uci/concrete.csv", None, ("--time-limit", "10"), 0.2),
    "protein-limit-30s": ("protein", "uci/protein.csv", None, ("--time-limit", "30"), 0.5),
    "protein": ("protein", "uci/protein.csv", None, (), 2.5),
    "adult": ("adult", "tables/adult.data", "15", (), 2.3),
}
_SYNTHETIC = {("fit", 50_000): 2.3, ("fit", 500_000): 5.0, ("predict", 5_000_000): 5.0}
_CHUNK = 50_000


def fit_public(
    workspace: Workspace, seed: int, file: str, target: str | None, flags: Sequence[str]
) -> Figures:
    path = workspace.data / file
    target = target or pd.read_csv(path, nrows=0).columns[-1]
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.dubito")
        return command_cost("fit", path, "--target", target, *flags, "--seed", seed, "-o", model)


def on_synthetic_rows(workspace: Workspace, seed: int, command: str, rows: int) -> Figures:
    """`predict` uses a model of a hundredth of the rows."""
    with tempfile.TemporaryDirectory(dir=workspace.work) as folder:
        file, model = Path(folder, "table.csv"), Path(folder, "model.dubito")
        _write_table(file, rows if command == "fit" else rows // 100)
        cost = command_cost("fit", file, "--target", "outcome", "--seed", seed, "-o", model)
        if command == "fit":
            return cost
        _write_table(file, rows)
        return command_cost("predict", model, file, "-o", Path(folder, "answers.csv"))


def _write_table(path: Path, rows: int) -> None:
    """Eight numbers, two categories and an outcome that depends on them, with a few gaps."""
    rng = np.random.default_rng(0)
    for start in range(0, rows, _CHUNK):
        chunk = min(_CHUNK, rows - start)
        x = rng.normal(size=(chunk, 8)).round(3)
        region, plan = rng.integers(20, size=chunk), rng.choice(["basic", "plus", "top"], chunk)
        score = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + (plan == "top") - region % 3 / 2
        outcome = np.where(score + rng.logistic(size=chunk) / 2 > 0, "yes", "no")
        frame = pd.DataFrame(np.where(rng.random(x.shape) < 0.01, np.nan, x)).add_prefix("x")
        frame = frame.assign(
            region=np.char.add("r", region.astype(str)), plan=plan, outcome=outcome
        )
        frame.to_csv(path, mode="a" if start else "w", header=not start, index=False)


def _runs(schedule: Schedule) -> Iterator[Run]:
    """Neither paper has these, so the two schedules are the same."""
    for case, (dataset, file, target, flags, minutes) in _FITS.items():
        settings = {"file": file, "target": target, "flags": flags}
        labels = {"part": "fits", "case": case}
        yield Run(fit_public, labels, 0, settings, (dataset,), minutes, alone=True)
    for (command, rows), minutes in _SYNTHETIC.items():
        labels = {"part": "scaling", "case": f"{command}-{rows}"}
        sizes = {"command": command, "rows": rows}
        yield Run(on_synthetic_rows, labels, 0, sizes, minutes=minutes, alone=True)


def _report(results: Results) -> str:
    figures = ("wall_seconds", "peak_mb")
    fits = {case.replace("-", " "): results.where(case=case) for case in _FITS}
    scaling = {f"{c}, {rows:,} rows": results.where(case=f"{c}-{rows}") for c, rows in _SYNTHETIC}
    return paragraphs(
        "The whole `dubito fit` process, on public tables, with one thread unless `--workers 0`.",
        means_table(fits, figures, 0),
        "On a made-up table of ten columns. `predict` streams a CSV file to another, with a model "
        "of 50,000 rows.",
        means_table(scaling, figures, 0),
    )


def _summary(results: Results) -> str:
    cases = {
        "loan": "fit, 614 rows",
        "adult": "fit, 32,561 rows",
        "fit-500000": "fit, 500,000 rows",
        "predict-5000000": "predict, 5,000,000 rows",
    }
    rows = (
        [name, *(cell(results.where(case=case), figure, 0) for case in cases)]
        for figure, name in (("wall_seconds", "seconds"), ("peak_mb", "peak MB"))
    )
    return table(["The whole command", *cases.values()], rows)


SUITE = Suite(title="Time and memory", runs=_runs, report=_report, summary=_summary)
