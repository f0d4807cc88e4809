import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

from dubito.report.effects import effects
from dubito.report.evidence import Evidence
from dubito.report.intervals import score_intervals
from dubito.report.quality_plots import cost_curve
from dubito.report.views import view_of

ROWS = 10_000


@pytest.mark.parametrize("positive", ["no", "yes"])
def test_only_honest_probabilities_lie_on_the_diagonal(relapse_model, visits, positive):
    X = visits(ROWS, seed=1)[0]
    p, rng = relapse_model.predict_proba(X)[:, 1], np.random.default_rng(0)

    def largest_gap(chance):
        y = np.where(rng.random(ROWS) < chance, "yes", "no")
        evidence = Evidence.of_new_rows(relapse_model._model, X, y, positive_label=positive)
        points = view_of(evidence).reliability()
        return np.abs(points.observed - points.stated).max()

    assert largest_gap(p) < 0.04
    assert largest_gap(2 * p) > 0.15


def test_a_regressors_points_are_the_coverage_of_its_intervals(cost_model, visits):
    X, _, y, _ = visits(500, seed=1)
    points = view_of(Evidence.of_new_rows(cost_model._model, X, y)).reliability()
    for level, observed in zip(points.stated, points.observed, strict=True):
        covered = y.between(*cost_model.predict_interval(X, level).T)
        assert observed == pytest.approx(covered.mean())


def test_the_confusion_matrix_is_of_the_labels_that_the_costs_decide(relapse_model, visits):
    X, y, _, _ = visits(500, seed=1)
    model, costs = relapse_model._model, {"yes": 8}
    found = view_of(Evidence.of_new_rows(model, X, y, policy=model.policy(costs=costs))).confusion()
    answers = relapse_model.assess(X, costs=costs)
    assert found.counts.tolist() == confusion_matrix(y, answers["prediction"]).tolist()
    is_missed = (answers["prediction"] == "no") & (answers["decision"] == "accept") & (y == "yes")
    assert found.accepted_wrong[1] == is_missed.sum() > 0


def test_the_cost_curve_is_the_mean_cost_at_each_threshold():
    rng = np.random.default_rng(0)
    stated, costs = rng.random(300).round(1), np.array([[0.5, 1], [8, 2]])
    truth, thresholds = rng.random(300) < stated, np.array([0, 0.3, 0.55, 1])
    expected = [costs[truth.astype(int), (stated > t).astype(int)].mean() for t in thresholds]
    np.testing.assert_allclose(
        cost_curve(truth, stated, np.ones(len(truth)), costs, thresholds), expected
    )


@pytest.mark.parametrize("rows", [400, ROWS])
def test_the_interval_of_a_mean_is_the_textbooks(relapse_model, visits, rows):
    X, y, _, _ = visits(rows, seed=1)
    low, high = score_intervals(Evidence.of_new_rows(relapse_model._model, X, y))["nll"]
    losses = -relapse_model.log_likelihood(X, y)
    assert (low + high) / 2 == pytest.approx(losses.mean())
    assert (high - low) / 2 == pytest.approx(1.96 * losses.std() / np.sqrt(rows), rel=0.25)


def test_an_effect_is_the_mean_prediction_with_the_column_set(cost_model, visits):
    X, model = visits(100, seed=1)[0], cost_model._model
    table, names = model.schema.encode(X), ["dose", "ward"]
    found = effects(table, model.schema, names, lambda rows: model.predict(rows).mean(), most=2)
    assert [effect.is_curve for effect in found] == [True, False]
    for effect in found:
        expected = [model.predict(X.assign(**{effect.column: v})).mean() for v in effect.values]
        np.testing.assert_allclose(effect.answers, expected, rtol=1e-5)
