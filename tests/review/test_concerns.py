import re

import numpy as np
import pandas as pd
import pytest

from dubito.data.splits import Times
from dubito.review.concerns import concerns
from dubito.review.evidence import Evidence, by_period, by_value


def said(estimator, X, y, by=None, **options):
    model = estimator._model
    return "\n".join(
        concerns(Evidence.of_new_rows(model, X, y, policy=model.policy(**options), by=by))
    )


def test_a_sound_model_raises_none(cost_model, relapse_model, visits):
    X, relapses, cost, _ = visits(1000, seed=1)
    assert said(cost_model, X, cost, by="ward") == ""
    assert said(relapse_model, X, relapses, costs={"yes": 8}, refer_cost=2) == ""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The column 'ward' is empty")
def test_the_page_opens_with_a_useless_model_and_quotes_these_rows(relapse_model, visits, tmp_path):
    X = visits(300, seed=1)[0].assign(ward="new", dose=0.0)
    y = np.where(np.arange(300) < 54, "yes", "no")
    relapse_model.report(tmp_path / "page.html", X, y, coverage=0.87)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    opening = page[page.index("<main>") : page.index('class="headlines"')]
    for words in ("for every row", "No row is accepted", "Coverage is 0.820", "drifted"):
        assert words in opening
    assert re.search("This accepts 0.0% of these 300 rows", page)
    assert page.rindex("<h2>") == page.index("<h2>Appendix")


def test_a_subgroup_that_is_covered_too_seldom_is_named(cost_model, visits):
    X, _, y, health = visits(1000, seed=1)
    covered = y.between(*cost_model.predict_interval(X).T)[health == "poor"]
    named = f"poor ({covered.mean():.0%} of {len(covered)} rows)"
    assert said(cost_model, X, y, by=health) == f"Coverage is low where 'health' is {named}."


def test_biased_totals_and_no_skill_are_named(cost_model, relapse_model, visits):
    X, relapses, cost, _ = visits(1000, seed=1)
    assert "too low" in said(cost_model, X, 1.1 * cost)
    assert "no better than" in said(cost_model, X, cost[::-1].to_numpy())
    assert "rows of 'yes', and there are" in said(
        relapse_model, X, relapses.mask(X.index < 90, "yes")
    )


def test_every_row_is_in_one_subgroup_or_is_counted_as_left_out():
    column = pd.Series(["a"] * 30 + [None] * 12 + [*"bcdefghijkl"], name="code")
    slicing = by_value(column, None)
    assert {name: len(rows) for name, rows in slicing.parts.items()} == {
        "(missing)": 12,
        "a": 30,
        "(all others)": 11,
    }
    assert by_value(column[:-3], None).left_out == 8
    ages = by_value(pd.Series(np.arange(100.0)), None).parts
    assert ages["over 19, to 39"].tolist() == list(range(20, 40))
    assert sorted(np.concatenate(list(ages.values()))) == list(range(100))


@pytest.mark.parametrize(
    ("days", "first"),
    [(5, "2024-01-01"), (60, "2024-01-01 to 2024-01-07"), (360, "2024-01"), (900, "2024Q1")],
)
def test_periods_follow_the_calendar(days, first):
    dates = pd.Series(pd.date_range("2024-01-01", periods=days).repeat(1000 // days))
    parts = by_period(Times.read(dates)).parts
    assert next(iter(parts)) == first
    assert np.concatenate(list(parts.values())).tolist() == list(range(len(dates)))
