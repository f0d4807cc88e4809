import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

from dubito.data.encoded import EncodedImages
from dubito.review.evidence import Evidence
from dubito.review.plots import cost_curve, reliability_plot, tiles_shuffled
from dubito.review.report import confusion

ROWS = 10_000


def reliability(evidence):
    """The stated probabilities and the shares that came true, as they are drawn."""
    return reliability_plot(evidence).axes.lines[-1].get_data()


@pytest.mark.parametrize("positive", ["no", "yes"])
def test_only_honest_probabilities_lie_on_the_diagonal(relapse_model, visits, positive):
    X = visits(ROWS, seed=1)[0]
    p, rng = relapse_model.predict_proba(X)[:, 1], np.random.default_rng(0)

    def largest_gap(chance):
        y = np.where(rng.random(ROWS) < chance, "yes", "no")
        evidence = Evidence.of_new_rows(relapse_model._model, X, y, positive_label=positive)
        stated, observed = reliability(evidence)
        return np.abs(observed - stated).max()

    assert largest_gap(p) < 0.04
    assert largest_gap(2 * p) > 0.15


def test_a_regressors_points_are_the_coverage_of_its_intervals(cost_model, visits):
    X, _, y, _ = visits(500, seed=1)
    points = reliability(Evidence.of_new_rows(cost_model._model, X, y))
    for level, observed in zip(*points, strict=True):
        covered = y.between(*cost_model.predict_interval(X, level).T)
        assert observed == pytest.approx(covered.mean())


def test_the_confusion_matrix_is_of_the_labels_that_the_costs_decide(relapse_model, visits):
    X, y, _, _ = visits(500, seed=1)
    model, costs = relapse_model._model, {"yes": 8}
    found = confusion(Evidence.of_new_rows(model, X, y, policy=model.policy(costs=costs)))
    answers = relapse_model.assess(X, costs=costs)
    assert (
        np.array([*found["counts"]]).tolist() == confusion_matrix(y, answers["prediction"]).tolist()
    )
    is_missed = (answers["prediction"] == "no") & (answers["decision"] == "accept") & (y == "yes")
    assert found.loc["yes", "accepted_wrong"] == is_missed.sum() > 0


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
    low, high = Evidence.of_new_rows(relapse_model._model, X, y).intervals["nll"]
    losses = -relapse_model.log_likelihood(X, y)
    assert (low + high) / 2 == pytest.approx(losses.mean())
    assert (high - low) / 2 == pytest.approx(1.96 * losses.std() / np.sqrt(rows), rel=0.25)


def test_shuffling_moves_whole_tiles():
    def tiles(image):
        return [
            image[y : y + 4, x : x + 6].tobytes() for y in (0, 4, 8, 12) for x in (0, 6, 12, 18)
        ]

    pixels = np.random.default_rng(0).integers(256, size=(5, 16, 24, 3), dtype=np.uint8)
    shuffled = tiles_shuffled(EncodedImages(pixels), np.random.default_rng(0)).load()
    for before, after in zip(pixels, shuffled, strict=True):
        assert tiles(after) != tiles(before)
        assert sorted(tiles(after)) == sorted(tiles(before))
