"""Wall time and peak memory of the commands, each in a process of its own."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from dubito.bench.records import Records

_FITS = {
    "loan": ("tables/loan.csv", "--target", "Loan_Status"),
    "loan, quick": ("tables/loan.csv", "--target", "Loan_Status", "--effort", "quick"),
    "concrete": ("uci/concrete.csv", "--target", "{last}"),
    "adult": ("tables/adult.data", "--target", "15"),
    "protein": ("uci/protein.csv", "--target", "{last}"),
    "protein, limit 30 s": ("uci/protein.csv", "--target", "{last}", "--time-limit", "30"),
    "concrete, limit 10 s": ("uci/concrete.csv", "--target", "{last}", "--time-limit", "10"),
}
_FITTED_ROWS = (50_000, 500_000)
_STREAMED_ROWS = 5_000_000


def run_fits(data: Path, records: Records, only: Sequence[str] = ()) -> None:
    """`dubito fit` on public tables."""
    with tempfile.TemporaryDirectory() as folder:
        for name in only or _FITS:
            file, *flags = _FITS[name]
            last = pd.read_csv(data / file, nrows=0).columns[-1]
            flags = [flag.format(last=last) for flag in flags]
            command = ("fit", data / file, *flags, "--seed", "0", "-o", Path(folder, "m.dubito"))
            records.once(partial(_peak_memory, *command), run=name)


def run_scaling(records: Records) -> None:
    """`dubito fit` on ten times the rows, then `dubito predict` on a hundred times."""
    with tempfile.TemporaryDirectory() as folder:
        table, model = Path(folder, "table.csv"), records.path.with_suffix(".dubito")
        for rows in _FITTED_ROWS:
            _write_table(table, rows)
            fit = ("fit", table, "--target", "outcome", "--seed", "0", "-o", model)
            records.once(partial(_peak_memory, *fit), run="fit", rows=rows)
        _write_table(table, _STREAMED_ROWS)
        predict = ("predict", model, table, "-o", Path(folder, "answers.csv"))
        records.once(partial(_peak_memory, *predict), run="predict", rows=_STREAMED_ROWS)


def _write_table(path: Path, rows: int) -> None:
    """Eight numbers, two categories and an outcome that depends on them, with a few gaps."""
    rng, chunk = np.random.default_rng(0), _FITTED_ROWS[0]
    for start in range(0, rows, chunk):
        x = rng.normal(size=(chunk, 8)).round(3)
        region, plan = rng.integers(20, size=chunk), rng.choice(["basic", "plus", "top"], chunk)
        score = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + (plan == "top") - region % 3 / 2
        outcome = np.where(score + rng.logistic(size=chunk) / 2 > 0, "yes", "no")
        frame = pd.DataFrame(np.where(rng.random(x.shape) < 0.01, np.nan, x)).add_prefix("x")
        frame = frame.assign(
            region=np.char.add("r", region.astype(str)), plan=plan, outcome=outcome
        )
        frame.to_csv(path, mode="a" if start else "w", header=not start, index=False)


def _peak_memory(*arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", "dubito", *map(str, arguments), "--quiet"]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    unit = 1 if sys.platform == "darwin" else 1024  # of ru_maxrss, in bytes
    return {"peak_mb": usage.ru_maxrss * unit / 1e6}
