import numpy as np
import pytest

from dubito.predictive.class_mixture import ClassSummary
from dubito.predictive.gaussian_mixture import ValueSummary
from dubito.report.views import LabelView, ValueView

ROWS = 20_000


@pytest.mark.parametrize("positive", [None, 0, 1])
def test_only_honest_probabilities_lie_on_the_diagonal(positive):
    rng = np.random.default_rng(0)
    p = rng.random(ROWS)
    summary = ClassSummary(np.column_stack([1 - p, p]), p, p)

    def largest_gap(chance):
        labels = (rng.random(ROWS) < chance).astype(int)
        points = LabelView(positive, "yes").reliability(summary, labels)
        return np.abs(points.observed - points.stated).max()

    assert largest_gap(p) < 0.04
    assert largest_gap(0.25 + p / 2) > 0.15


def test_too_small_a_spread_lies_below_the_diagonal():
    zeros, noise = np.zeros(ROWS), np.random.default_rng(0).normal(size=ROWS)
    summary = ValueSummary(zeros, zeros + 3, zeros + 4, zeros, zeros)
    honest, too_sure = (ValueView().reliability(summary, std * noise) for std in (5, 10))
    np.testing.assert_allclose(honest.observed, honest.stated, atol=0.02)
    assert (too_sure.observed < too_sure.stated - 0.04).all()
