import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from dubito_bench.datasets import ARENA, Split, load_arena
from dubito_bench.peers import cross_fitted
from dubito_bench.results import Record, Results
from dubito_bench.suites import arena, promises


def test_the_tables_are_those_of_the_data_folder(data_dir):
    assert list(ARENA) == list(json.loads((data_dir / "arena/tables.json").read_text()))
    split, is_labels = load_arena(data_dir, "german", 0)
    assert (len(split.X_train), len(split.X_test), is_labels) == (700, 300, True)


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["catboost", "linear"])
@pytest.mark.parametrize("is_labels", [False, True])
def test_a_peer_comes_near_the_truth_and_covers(peer, is_labels):
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=4_000), rng.logistic(size=4_000)
    table = pd.DataFrame({"x": x, "y": 2 * x + noise > 0 if is_labels else 2 * x + noise})
    answers = cross_fitted(peer, Split.of(table, np.arange(3_000)), 0, is_labels, 0.9)
    truth = np.logaddexp(0, np.where(table["y"], -2, 2) * x) if is_labels else noise**2
    assert answers.losses.mean() == pytest.approx(truth[:3_000].mean(), rel=0.05)
    assert answers.covered.mean() == pytest.approx(0.9, abs=0.03)


def test_a_pair_of_levels_with_many_alarms_is_found_and_chance_is_not():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(4, size=(2_000, 12))).add_prefix("c").assign(x=rng.random(2_000))
    flagged = rng.random(len(X)) < 0.03
    assert not arena.worst_subgroup(X, flagged, 0.01)["has_unfair_subgroup"]
    flagged |= ((X["c1"] == 0) & (X["c5"] == 3)).to_numpy() & (rng.random(len(X)) < 0.2)
    found = arena.worst_subgroup(X, flagged, 0.01)
    assert (found["has_unfair_subgroup"], found["worst_levels"]) == (1, ["c1=0", "c5=3"])
    assert arena.worst_subgroup(X[["x"]], flagged, 0.01) == {}


def results_of(suite, figures):
    origin = {"schedule": "reduced", "commit": None, "hardware": "", "seconds": 0, "settings": {}}
    blank = Record(name="", labels={}, seed=0, figures={}, **origin)
    records = (
        replace(blank, name=run.name, labels=dict(run.labels), seed=run.seed, figures=figures(run))
        for run in suite.runs("reduced")
    )
    return Results("reduced", tuple(records))


def test_pairing_cancels_what_the_rows_share():
    def figures(run):
        factor = {"dubito": 0.81, "linear": 3.24}.get(run.labels["method"], 1.0)
        return {"rmse": 1, "block_losses": list(factor * np.arange(1, 21) * (1 + run.seed))}

    assert "| yeast | 0.900 ± 0.000 | 0.900 ± 0.000 | 0.500 ± 0.000 |" in arena.SUITE.report(
        results_of(arena.SUITE, figures)
    )


def test_the_table_of_promises_marks_a_broken_cell_and_a_leak():
    def figures(run):
        is_low = run.name.startswith("wrap/few/regression")
        leaks = ["a row"] * (run.name == "plain/time/regression/0")
        return {"served": "student", "leaks": leaks, "coverage": [0.9 - 0.05 * is_low, 0.9, 1e-4]}

    report = promises.SUITE.report(results_of(promises.SUITE, figures))
    assert "2 cells are worse" in report
    assert "- plain/time/regression/0: a row." in report
