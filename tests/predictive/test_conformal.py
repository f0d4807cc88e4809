import numpy as np
import pytest
from scipy import special

from dubito.predictive.conformal import Thresholds
from dubito.predictive.design import Design
from dubito.predictive.held_out_labels import is_close_call, plausibility
from dubito.predictive.regression import HeldOutValues


def simple(scores, share=0.1):
    return Thresholds.of(scores, Design.simple(len(scores)), share)


@pytest.mark.parametrize(("rows", "covered"), [(10, 9), (20, 18), (25, 23), (100, 90)])
def test_leaving_each_row_out_covers_exactly_the_promised_share(rows, covered):
    scores = np.linspace(0.01, 0.99, rows)
    bars = [Thresholds.exact(np.delete(scores, i)).bar(0.1) for i in range(rows)]
    assert (scores <= bars).sum() == covered


@pytest.mark.parametrize("rows", [30, 400, 5000])
@pytest.mark.parametrize("share", [0.1, 0.07, 0.37])
def test_rounding_errs_on_the_safe_side_by_a_few_rows_at_most(rows, share):
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(100, rows))
    kept, exact = (
        np.array([make(s).bar(share) for s in samples]) for make in (simple, Thresholds.exact)
    )
    assert (kept >= exact).all()
    lost = (special.ndtr(kept) - special.ndtr(exact)).mean()
    assert lost < (1 / rows if share == 0.1 else max(4 / rows, 0.005))


def test_no_threshold_is_a_row_s_score_and_few_are_kept():
    scores = np.random.default_rng(0).normal(size=200)
    bars = simple(scores).bars
    assert len(bars) < 70
    assert np.median(abs(bars[:, None] - scores).min(axis=1)) > 1e-3


def test_a_shared_score_stays_under_its_threshold_and_the_next_one_over_it():
    assert 1 < simple(np.repeat([0.3, 1.0, 1.1], [50, 45, 5])).bar(0.1) < 1.0001


def test_groups_count_as_one_row_each():
    rng, groups, covered = np.random.default_rng(0), np.arange(120) // 10, {True: [], False: []}
    for _ in range(2000):
        scores = rng.normal(size=12)[groups] + 0.01 * rng.normal(size=120)
        for is_told, found in covered.items():
            design = Design(np.ones(120), groups if is_told else np.arange(120), np.arange(120))
            found.append(special.ndtr(Thresholds.of(scores, design, 0.1).bar(0.1)))
    assert np.mean(covered[False]) < 0.89 < 0.9 < np.mean(covered[True])


@pytest.mark.parametrize("heavy", [0, 1])
def test_a_threshold_holds_with_the_weights_and_without(heavy):
    rng = np.random.default_rng(0)
    kind = rng.integers(2, size=20_000)
    scores, weights = rng.normal(size=20_000) + 2 * kind, np.where(kind == heavy, 9.0, 1.0)
    design = Design(weights, np.arange(20_000), np.arange(20_000))
    assert design.effective_rows == int(weights.sum() ** 2 / (weights @ weights))
    is_above = scores > Thresholds.of(scores, design, 0.1).bar(0.1)
    misses = [np.average(is_above, weights=w) for w in (None, weights)]
    assert 0.098 < max(misses) <= 0.1


def test_too_few_rows_give_no_threshold_and_a_finite_growing_interval():
    residuals = Thresholds.exact(np.log([0.2, 0.5, 0.9]))
    assert residuals.bar(0.1) == np.inf
    widths = [HeldOutValues(3, residuals).half_width(level) for level in (0.75, 0.9, 0.999999)]
    assert widths == pytest.approx([0.9, 1.645, 4.892], abs=1e-3)


def test_the_likeliest_label_meets_any_threshold():
    assert plausibility(np.array([[0.4, 0.4, 0.2]])).tolist() == [[1, 0.4, 0.2]]


def test_a_close_call_is_about_the_second_label_alone():
    probabilities = np.array([[0.4, 0.4, 0.2, 0], [0.6, 0.3, 0.1, 0], [0.43, 0.19, 0.19, 0.19]])
    assert is_close_call(probabilities).tolist() == [True, True, False]
