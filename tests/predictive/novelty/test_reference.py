import numpy as np
import pytest

from dubito.predictive.design import Design
from dubito.predictive.novelty.detector import Detector, measure
from dubito.predictive.novelty.reference import cross_measure, fit_signals
from dubito.predictive.novelty.signal import Evidence


def without_a_table(features):
    return Evidence(features, np.zeros(len(features)), np.ones(len(features)))


@pytest.mark.parametrize("copies", [1, 5])
def test_cross_fitting_keeps_false_alarms_down_where_statistics_overfit(copies):
    rng = np.random.default_rng(0)
    reference = without_a_table(np.repeat(rng.normal(size=(200, 50)), copies, axis=0))
    signals = fit_signals(reference, rng)
    fresh = measure(signals, without_a_table(rng.normal(size=(2000, 50))))

    def false_alarms(ordinary):
        detector = Detector.ranked_against(signals, ordinary)
        return np.mean(detector.ranks(detector.scores(fresh)) > 0.95)

    assert false_alarms(measure(signals, reference)) > 0.3
    assert 0.01 < false_alarms(cross_measure(reference, np.repeat(range(200), copies), rng)) < 0.08


@pytest.mark.parametrize(("rows", "rate"), [(21, 0.05), (43, 0.05), (101, 0.01), (300, 0.01)])
def test_on_few_rows_hardly_any_fit_has_twice_the_false_alarms(rows, rate):
    rng = np.random.default_rng(0)
    scaled = Detector.ranked_against([], rng.normal(size=(500, 4)))
    fresh = scaled.scores(rng.normal(size=(20_000, 4)))
    ranked = [scaled.reranked(rng.normal(size=(rows, 4)), Design.simple(rows)) for _ in range(400)]
    found = np.array([np.mean(detector.ranks(fresh) > 1 - rate) for detector in ranked])
    assert (found > 2 * rate).mean() <= 0.03
    assert found.mean() < rate
    assert (found.mean() > rate / 4) == ranked[0].allows(rate) == (rows * rate > 2)
