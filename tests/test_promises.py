"""A seeded corner of `dubito bench promises`, and proof that its checks can fail."""

import json
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from dubito_bench.leaks import ends_at_targets, rows_in_file
from dubito_bench.suites.promises import PROMISES, Rate, conformal_rate, simulate

# Every route, condition and task, at least once.
CORNER = [
    ("student", "few", "classification"),
    ("members", "few", "regression"),
    ("plain", "groups", "regression"),
    ("plain", "many", "classification"),
    ("plain", "weights", "regression"),
    ("images", "few", "classification"),
    ("backbone", "time", "regression"),
    ("wrap", "few", "regression"),
    ("adapted", "few", "classification"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("route", "condition", "task"), CORNER)
def test_a_fit_keeps_its_promises(route, condition, task):
    figures = simulate(None, 0, route, condition, task)
    assert figures["leaks"] == []
    assert figures["served"] == route or route not in ("student", "members")
    for name, rate in figures.items():
        if isinstance(rate, Rate) and name != "over_limit":  # one fit in ten may be over
            # Some thirty rates of one fit each are judged here, so three standard errors.
            wider = rate._replace(variance=rate.variance * 1.5**2)
            assert not wider.is_broken(name.removeprefix("weighted_")), (name, rate)


@pytest.mark.parametrize("group_size", [1, 10])
def test_the_implied_error_is_the_spread_of_split_conformal_coverage(group_size):
    rng, rates = np.random.default_rng(0), []
    groups = np.arange(2_000) // group_size
    for _ in range(400):
        held_out, test = np.split(np.repeat(rng.random(2_990 // group_size), group_size), [990])
        covered = test <= np.quantile(held_out, 0.9)
        rates.append(conformal_rate(covered, 0.9, len(held_out), groups, np.ones(len(test))))
    values, _, variances = np.array(rates).T
    assert variances.mean() ** 0.5 == pytest.approx(values.std(), rel=0.15)


def test_fits_that_agree_by_luck_keep_their_implied_error():
    agreeing = Rate.pooled([Rate(0.88, 0.9, 0.03**2)] * 4)
    assert agreeing.variance == pytest.approx(0.015**2)
    assert not agreeing.is_broken("coverage")
    low = Rate.pooled([Rate(0.85, 0.9, 0.03**2)] * 4)
    assert [promise for promise in PROMISES if low.is_broken(promise)] == ["coverage"]


RNG = np.random.default_rng(0)
OWN, UNSEEN = ({"age": RNG.normal(40, 9, n), "y": RNG.normal(5, 2, n)} for n in (500, 200_000))
PLANTED = {
    "nothing": ({}, {}, None),
    "scores": ({"scores": RNG.random((70, 3))}, {}, "an entry for each row"),
    "a list": ({}, {"scores": RNG.random(70).tolist()}, "an entry for each row"),
    "targets": ({"some": ((OWN["y"][:5] - 5.1) / 1.7).astype("f4")}, {}, "holds 5 values"),
    "knots": ({"knots": ((OWN["age"][:20] - 40.3) / 9.5).round(4)}, {}, "values of single rows"),
    "extremes": ({}, {"range": [OWN["age"].min(), OWN["age"].max()]}, "holds 2 values"),
    "a name": ({}, {"levels": ["north", "own-1f"]}, "names 1 categories"),
}


@pytest.mark.parametrize("case", PLANTED)
def test_the_search_of_a_file_finds_what_is_planted_and_nothing_else(case, tmp_path):
    arrays, entries, expected = PLANTED[case]
    manifest = {
        "columns": [{"name": "age", "scaling": {"center": 40.3, "scale": 9.5}}],
        "transform": {"center": 5.1, "scale": 1.7},
    }
    weights = {"weights": np.random.default_rng(1).normal(size=200_000).astype("f4")}
    with zipfile.ZipFile(tmp_path / "model.dubito", "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest | entries))
        archive.writestr("calibration.safetensors", safetensors.numpy.save(weights | arrays))
    found = rows_in_file(tmp_path / "model.dubito", {70}, OWN, UNSEEN, ["own-1f"])
    assert bool(found) == bool(expected)
    assert all(expected in line for line in found)


def test_an_end_that_is_a_target_is_counted():
    y = np.array([1.5, 2.5, 3.5])
    assert ends_at_targets(np.array([[0, 1.5], [2.4, 2.6], [3.5, 9]]), y) == 2
