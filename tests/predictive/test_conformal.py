import numpy as np
import pytest
from scipy import special

from dubito.errors import DubitoWarning
from dubito.predictive.classification import is_close_call, plausibility
from dubito.predictive.conformal import RISK, Design, Thresholds, binomial_cdf, least_confidence
from dubito.predictive.gaussian import Regression, TargetTransform
from dubito.predictive.value_task import HeldOutValues


def unrounded(scores):
    return Thresholds(len(scores), 1 + np.arange(len(scores)), np.sort(scores)[::-1])


def simple(scores, share=0.1):
    return Thresholds.of(scores, Design.simple(len(scores)), share)


@pytest.mark.parametrize(("rows", "covered"), [(10, 9), (20, 18), (25, 23), (100, 90)])
def test_leaving_each_row_out_covers_exactly_the_promised_share(rows, covered):
    scores = np.linspace(0.01, 0.99, rows)
    bars = [unrounded(np.delete(scores, i)).bar(0.1) for i in range(rows)]
    assert (scores <= bars).sum() == covered


@pytest.mark.parametrize("rows", [30, 400, 5000])
@pytest.mark.parametrize("share", [0.1, 0.07, 0.37])
def test_rounding_errs_on_the_safe_side_by_a_few_rows_at_most(rows, share):
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(100, rows))
    kept, exact = (np.array([make(s).bar(share) for s in samples]) for make in (simple, unrounded))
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
    residuals = unrounded(np.log([0.2, 0.5, 0.9]))
    assert residuals.bar(0.1) == np.inf
    task = Regression(TargetTransform(0, 1), held_out=HeldOutValues(3, (residuals,)))
    with pytest.warns(DubitoWarning, match="assume the likelihood's own tails"):
        (widths,) = task.quantiles(np.array([[0.0, 1.0]]), [0.875, 0.95, 0.9999995])
    assert widths == pytest.approx([0.9, 1.645, 4.892], abs=1e-3)


def test_the_likeliest_label_meets_any_threshold():
    assert plausibility(np.array([[0.4, 0.4, 0.2]])).tolist() == [[1, 0.4, 0.2]]


def test_a_close_call_is_about_the_second_label_alone():
    probabilities = np.array([[0.4, 0.4, 0.2, 0], [0.6, 0.3, 0.1, 0], [0.43, 0.19, 0.19, 0.19]])
    assert is_close_call(probabilities).tolist() == [True, True, False]


def of_rows(confidence, wrong, max_error):
    return least_confidence(confidence, np.ones(len(wrong)), wrong, max_error)


@pytest.mark.parametrize("case", [(0, 9, 0.1), (9, 9, 0.5), (3, 200, 0.05), (4900, 10**5, 0.05)])
def test_the_binomial_tail_is_scipys(case):
    assert binomial_cdf(*case) == pytest.approx(special.bdtr(*case), rel=1e-8)


def test_the_limit_holds_on_the_population_without_giving_up_much():
    rng, true_errors = np.random.default_rng(0), []
    for _ in range(200):
        confidence = rng.uniform(0.6, 1, 3000)
        least = of_rows(confidence, rng.random(3000) > confidence, 0.1)
        true_errors.append((1 - least) / 2)  # calibrated rows, uniform above the threshold
    assert np.mean(np.array(true_errors) > 0.1) <= RISK  # the plain rate would fail half the time
    assert np.median(true_errors) > 0.07


def test_a_few_faultless_rows_prove_nothing():
    assert of_rows(np.ones(50), np.zeros(50, bool), 0.02) == np.inf
    assert of_rows(np.ones(500), np.zeros(500, bool), 0.02) == 1


def test_tied_rows_are_not_split():
    assert of_rows(np.full(1000, 0.9), np.arange(1000) >= 800, 0.05) == np.inf


def test_confident_errors_do_not_end_the_search():
    assert of_rows(np.linspace(1, 0.5, 2000), np.arange(2000) < 10, 0.05) == 0.5
