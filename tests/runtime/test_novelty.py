"""Ordinary rows stay ordinary, and broken ones stay flagged."""

import numpy as np
import pandas as pd
import pytest

from dubito.errors import DubitoWarning
from dubito.runtime.calibrating import recalibrated

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*empty or unknown")


def unfamiliar(model, table):
    return (model.assess(table).decision == "unfamiliar").mean()


def dated(people, rows, start, days, seed):
    table, _, values = people(rows, seed)
    offsets = np.random.default_rng(seed).integers(days * 86_400, size=rows)
    return table.assign(when=pd.Timestamp(start) + pd.to_timedelta(offsets, "s")), values


@pytest.mark.parametrize("days", [3, 100, 334, 800])
def test_a_later_date_is_ordinary_and_an_absurd_one_is_not(fit, people, days):
    model = fit(*dated(people, 1000, "2020-01-01", days, seed=0))
    later = dated(people, 1000, "2022-06-01", 365, seed=1)[0]
    assert unfamiliar(model, later) < 0.1
    for absurd in ("1970-01-01", "2099-12-31"):
        answers = model.assess(later[:20].assign(when=pd.Timestamp(absurd)))
        assert {names[0] for names in answers.novelty_columns} == {"when"}
    assert unfamiliar(model, later[:20].assign(when=pd.NaT)) == 1


def test_a_trend_is_not_run_on_past_the_training_period(fit, people):
    table, values = dated(people, 1000, "2020-01-01", 120, seed=0)
    model = fit(table, values + (table.when - table.when.min()).dt.days.to_numpy())
    # All are Wednesdays at noon, so only the trend and the months differ.
    first, last, next_month, next_year = (
        model.predict(table[:50].assign(when=pd.Timestamp(f"{day} 12:00")))
        for day in ("2020-01-01", "2020-04-29", "2020-05-27", "2021-09-01")
    )
    assert np.mean(last - first) > 80
    assert np.array_equal(next_month, next_year)
    assert next_month == pytest.approx(last, abs=1)


@pytest.mark.parametrize(("days", "is_kept"), [(334, False), (350, True)])
def test_the_seasons_count_once_training_has_seen_every_month(fit, people, days, is_kept):
    table, values = dated(people, 1000, "2021-01-01", days, seed=0)
    model = fit(table, values + 30 * table.when.dt.month.between(5, 9).to_numpy())
    winter, summer = (
        model.predict(table[:50].assign(when=pd.Timestamp(day))).mean()
        for day in ("2022-01-05", "2022-07-06")
    )
    assert summer - winter > 20 if is_kept else summer == winter


def test_a_time_of_day_alone_keeps_its_range(fit, people):
    table, _, values = people(500, seed=0)
    model = fit(table.assign(at=[f"{9 + i % 8}:{i % 60:02}" for i in range(500)]), values)
    assert unfamiliar(model, table.assign(at="3:00")) == 1


@pytest.mark.parametrize(
    ("common", "rare"), [([0], 1), (["a", "b", "c"], "d"), ([0, 0, 0, 1, 1, 2], 3)]
)
def test_a_rare_value_that_training_had_is_ordinary(fit, people, common, rare):
    table, labels, _ = people(3000, seed=0)
    cells = np.random.default_rng(0).choice(common, 3000)
    cells[:12] = rare
    model = fit(table.assign(sign=cells), labels)
    assert unfamiliar(model, people(1000, seed=1)[0].assign(sign=rare)) < 3 * model.false_alarm
    assert unfamiliar(model, table[:9].assign(sign=rare, height=185, weight=55)) == 1


def test_a_value_in_a_wide_gap_is_named(fit, people):
    table, labels, _ = people(1000, seed=0)
    outside = (table.age - 45).abs() > 6
    answers = fit(table[outside], labels[outside]).assess(table[:50].assign(age=45))
    assert all("age" in names for names in answers.novelty_columns)
    assert np.mean([names[0] == "age" for names in answers.novelty_columns]) > 0.95


@pytest.mark.slow
def test_the_training_rows_of_a_very_wide_table_are_ordinary(fit):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(400, 600))
    model = fit(table[:200], (table[:200, 0] > 0).astype(int))
    assert unfamiliar(model, table[:200]) < 0.1
    assert unfamiliar(model, table[200:]) < 0.1


@pytest.mark.parametrize("drift", [{"city": "Quito"}, {"age": np.nan}, {"age": 200}])
def test_a_drift_in_one_column_does_not_hide_a_fault_in_another(regressor, people, drift):
    table, _, values = people(1000, seed=3)
    with pytest.warns(DubitoWarning, match=f"100% of the 1,000 rows.*in {next(iter(drift))!r}"):
        updated = recalibrated(regressor, regressor.labelled(table.assign(**drift), values)[0])
    later = people(1000, seed=4)[0].assign(**drift)
    assert unfamiliar(updated, later) < 0.09
    assert unfamiliar(updated, later.assign(height=later.height / 2.54)) == 1
    assert unfamiliar(updated, later.assign(height=np.nan)) == 1


def test_broken_rows_among_the_calibration_rows_stay_flagged(regressor, people):
    table, _, values = people(1000, seed=3)
    table.loc[:150, "height"] /= 100
    with pytest.warns(DubitoWarning, match="in 'height'"):
        updated = recalibrated(regressor, regressor.labelled(table, values)[0])
    assert unfamiliar(updated, table[:150]) == 1
    assert unfamiliar(updated, people(1000, seed=4)[0]) < 0.09


def test_calibrate_moves_the_base_rate(classifier, people):
    def with_few_yes(seed):
        table, labels, _ = people(6000, seed)
        kept = (labels == "no") | (np.arange(6000) % 10 == 0)
        return table[kept], labels[kept]

    updated, (table, labels) = (
        recalibrated(classifier, classifier.labelled(*with_few_yes(3))[0]),
        with_few_yes(4),
    )
    truth = np.mean(labels == "yes")
    assert classifier.probabilities(table)[:, 1].mean() > 2 * truth
    assert updated.probabilities(table)[:, 1].mean() == pytest.approx(truth, abs=0.015)
    assert np.diff(updated.task.shifts) == pytest.approx(np.log(0.1), abs=0.25)  # Bayes' rule
