"""The `speed` suite on synthetic data. No time is judged here."""

from dataclasses import replace
from functools import partial

import pytest
from sklearn.metrics import log_loss

from dubito_bench import peers
from dubito_bench.datasets import load_split
from dubito_bench.models import cached_model
from dubito_bench.results import Record, Results
from dubito_bench.running import execute
from dubito_bench.suites import load_suite, speed
from dubito_bench.timing import interleaved

pytestmark = pytest.mark.filterwarnings("ignore::dubito.errors.DubitoWarning")  # of the few rows

# Each stands for all the runs that measure as it does.
SAMPLES = ("catboost/adult/0", "process/adult/0", "budget/mnist-dropout/0")


def tiny_model(workspace, dataset, method, seed, config=None):
    return cached_model(workspace, dataset, method, seed, "quick", {"epochs": 1, "members": 2})


@pytest.mark.slow
@pytest.mark.usefixtures("short_turns")
def test_every_kind_of_run_fills_its_part_of_the_report(workspace, monkeypatch):
    monkeypatch.setattr(speed, "cached_model", tiny_model)
    monkeypatch.setattr(speed, "interleaved", lambda calls, **_: interleaved(calls, rounds=1))
    monkeypatch.setattr(
        peers, "catboost", partial(peers.catboost, iterations=30, learning_rate=0.3)
    )
    suite = load_suite("speed")
    runs = {run.name: run for run in suite.runs("reduced")}
    done = {run.measure: execute(run, "reduced", workspace) for run in map(runs.get, SAMPLES)}
    records = [
        replace(done[run.measure], name=run.name, labels=dict(run.labels)) for run in runs.values()
    ]
    report = suite.report(Results("reduced", tuple(records)))
    assert "not run" not in report

    figures = done[speed.against_catboost].figures
    assert figures["one_ratio"] == pytest.approx(
        figures["one_c_ms"] / figures["one_catboost_c_ms"], rel=1e-3
    )
    figures = done[speed.start_up].figures
    assert figures["ratio"] == pytest.approx(
        figures["predict_ms"] / figures["imports_ms"], rel=1e-3
    )
    split, model = load_split(workspace.data, "adult", 0), tiny_model(workspace, "adult", "auto", 0)
    nll = log_loss(split.y_test, model.estimator.predict_proba(split.X_test))
    assert done[speed.against_catboost].figures["all_dubito_nll"] == pytest.approx(nll, rel=1e-3)
    assert done[speed.against_catboost].figures["all_catboost_nll"] < 0.4


def test_a_refused_budget_is_a_miss():
    suite = load_suite("speed")
    origin = {"schedule": "reduced", "seed": 0, "commit": None, "hardware": "", "seconds": 0}
    first, *others = (
        Record(name=r.name, labels=dict(r.labels), settings={}, figures={"is_within": 1}, **origin)
        for r in suite.runs("reduced")
        if r.labels["part"] == "budget"
    )
    refused = replace(first, figures={"is_within": 0, "refusal": "too slow"})
    report = suite.report(Results("reduced", (refused, *others)))
    assert "Of 10 fits under `max_latency_ms`, 9 kept within it." in report
