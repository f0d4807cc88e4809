import io
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from dubito.cli import main


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    def table(self):
        assert self.status == 0, self.err
        return pd.read_csv(io.BytesIO(self.out.encode()), engine="pyarrow")  # reads floats exactly

    def assert_refused(self, *words):
        """One line that has these words, exit status 2, and no result."""
        assert (self.status, self.out) == (2, "")
        assert self.err.startswith("Error: ")
        assert self.err.count("\n") == 1
        assert all(word in self.err for word in words), self.err


@pytest.fixture(scope="session")
def run():
    """Runs a command in this process."""

    def run(*arguments):
        out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
        with redirect_stdout(out), redirect_stderr(err):
            status = main([str(argument) for argument in arguments])
        return Outcome(status, out.buffer.getvalue().decode(), err.getvalue())

    return run


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cli")


@pytest.fixture(scope="session")
def fast(folder):
    """Options for a fit that takes a moment."""
    (folder / "fast.toml").write_text("epochs = 15\nlearning_rate = 0.02\n")
    return ["--method", "plain", "--effort", "quick", "--seed", 0, "--config", folder / "fast.toml"]


@pytest.fixture
def training_raises(monkeypatch):
    def arrange(error):
        def fit_model(*_, **__):
            raise error

        monkeypatch.setattr("dubito.fit.pipeline.fit_model", fit_model)

    return arrange


def _loans(rows, seed):
    rng = np.random.default_rng(seed)
    income, region = rng.normal(50, 10, rows).round(2), rng.choice(["north", "south"], rows)
    merit = (income - 50) / 4 + (region == "north") + rng.normal(0, 1, rows)
    return pd.DataFrame(
        {
            "loan_id": [f"L{row:05}" for row in range(rows)],
            "income": income,
            "age": rng.integers(20, 70, rows),
            "region": region,
            "status": np.where(merit > 0, "repaid", "default"),
        }
    )


@pytest.fixture(scope="session")
def loans(folder):
    _loans(400, seed=0).to_csv(folder / "loans.csv", index=False)
    return folder / "loans.csv"


@pytest.fixture(scope="session")
def new_loans(folder):
    _loans(300, seed=1).to_csv(folder / "new.csv", index=False)
    return folder / "new.csv"


@pytest.fixture(scope="session")
def classifier(run, folder, loans, fast):
    assert (
        run("fit", loans, "--target", "status", "-o", folder / "status.dubito", *fast).status == 0
    )
    return folder / "status.dubito"


@pytest.fixture(scope="session")
def regressor(run, folder, loans, fast):
    assert (
        run("fit", loans, "--target", "income", "-o", folder / "income.dubito", *fast).status == 0
    )
    return folder / "income.dubito"
