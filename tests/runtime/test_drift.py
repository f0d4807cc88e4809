from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dubito.errors import InputError
from dubito.predictive.profile import AnswerProfile
from dubito.review import drift as comparing


def drift(model, *parts, **options):
    return comparing.drift(model, [model.schema.encode(X) for X in parts], **options)


def named(model, X):
    table = drift(model, X)
    return set(table.index[table["drifted"]])


@pytest.fixture(scope="module")
def flights():
    """Columns that trouble a naive test: ties, a skew, many rare levels, and dates that move on."""

    def draw(rows, seed, year=2023):
        rng = np.random.default_rng(seed)
        X = pd.DataFrame(
            {
                "day": pd.Timestamp(str(year)) + pd.to_timedelta(rng.integers(365, size=rows), "D"),
                "miles": rng.lognormal(6, 1.5, rows).round(),
                "wind": rng.normal(size=rows),
                "stops": rng.poisson(0.2, rows),
                "plane": np.char.add("N", np.minimum(rng.zipf(1.3, rows), 2000).astype(str)),
                "origin": rng.choice(["EWR", "JFK", "LGA"], rows),
            }
        )
        return X, X["wind"] + X["stops"] + rng.normal(size=rows)

    return draw


@pytest.fixture(scope="module")
def delays(fit, flights):
    return fit(*flights(3000, seed=0))


@pytest.mark.slow
def test_ordinary_batches_seldom_alarm(delays, flights):
    assert sum(bool(named(delays, flights(1000, seed)[0])) for seed in range(1, 61)) <= 3


@pytest.mark.parametrize("column", ["miles", "wind", "stops"])
def test_a_scaled_column_is_named(delays, flights, column):
    X = flights(1000, seed=1)[0]
    assert named(delays, X.assign(**{column: 1.2 * X[column]})) - {*comparing.ANSWERS} == {column}


@pytest.mark.parametrize("column", ["day", "miles", "plane", "origin"])
def test_a_column_that_lost_values_is_named(delays, flights, column):
    X = flights(1000, seed=1)[0]
    X[column] = X[column].mask(X.index % 5 == 0)
    assert named(delays, X) - {*comparing.ANSWERS} == {column}


def test_later_dates_are_no_drift_of_their_column(delays, flights):
    assert "day" not in named(delays, flights(1000, seed=1, year=2024)[0])


def test_a_broken_relation_shows_in_novelty_and_a_shift_in_the_prediction(model, people):
    X = people(500, seed=3)[0]
    assert named(model, X) == set()
    assert named(model, X.assign(weight=X["weight"][::-1].to_numpy())) - {"prediction"} == {
        "novelty"
    }
    assert {"age", "prediction"} <= named(model, X.assign(age=X["age"] + 10))


def test_people_who_come_back_do_not_count_as_fresh_evidence(fit, people):
    def visits(seed):
        X, _, y = people(300, seed)
        X = X.loc[X.index.repeat(5)].assign(visit=np.tile(np.arange(5), 300))
        return X, y.repeat(5), X.index

    X, y, persons = visits(0)
    grouped, naive = fit(X, y, groups=persons), fit(X, y)
    np.testing.assert_allclose(grouped.profile.table.design_effects, [5, 5, 5, 1, 5])
    batches = [visits(seed)[0] for seed in (1, 2, 3)]
    assert not any(named(grouped, batch) for batch in batches)
    assert all(named(naive, batch) for batch in batches)


def test_parts_give_what_the_whole_does_and_psi_is_the_textbooks(delays, flights):
    X = flights(2000, seed=1)[0].replace({"origin": {"LGA": "JFK"}})
    X.loc[:199, "origin"] = "LGA"
    whole = drift(delays, X)
    assert whole.equals(drift(delays, X[:7], X[7:7], X[7:]))
    assert list(whole.index) == [*X.columns, "prediction", "novelty"]
    before, after = (
        rows["origin"].value_counts(normalize=True) for rows in (flights(3000, 0)[0], X)
    )
    psi = ((after - before) * np.log(after / before)).sum()
    assert whole.loc["origin", "psi"] == pytest.approx(psi, rel=0.01)


def test_the_tests_agree_with_scipys():
    counts = np.array([[300.0, 200, 100], [80, 75, 45]])
    assert comparing._chi_squared(counts) == pytest.approx(stats.chi2_contingency(counts).pvalue)
    one_sided = stats.fisher_exact([[3, 997], [9, 291]], alternative="less").pvalue
    assert comparing._fisher(np.array([[3.0, 997], [9, 291]])) == pytest.approx(2 * one_sided)
    np.testing.assert_allclose(comparing._holm(np.array([0.04, 0.01, 0.03])), [0.06, 0.03, 0.06])


def test_what_cannot_be_judged_is_refused(classifier, people):
    X = people(40, seed=2)[0]
    with pytest.raises(InputError, match="29 rows is too small"):
        drift(classifier, X[:29])
    with pytest.raises(InputError, match="false_alarm"):
        drift(classifier, X, false_alarm=5)
    with pytest.raises(InputError, match=r"format 1.*histograms"):
        drift(replace(classifier, profile=None), X)


def test_many_labels_are_counted_by_their_probabilities():
    """Two parts of a model may break the same tie in opposite ways."""
    one, other = (np.tile([0.35 + tilt, 0.35 - tilt, 0.3], (200, 1)) for tilt in (1e-3, -1e-3))
    profile = AnswerProfile.fit(one)
    assert profile.counts[profile.counts > 0].tolist() == [70, 70, 60]
    assert profile.count(other) == pytest.approx(profile.counts, abs=0.5)
