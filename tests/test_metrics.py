import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk

from dubito import metrics
from dubito.errors import InputError

LABELS = [0, 1, 1, 0, 1]
SECOND = np.array([0.15, 0.85, 0.35, 0.62, 0.95])
BINARY = np.column_stack([1 - SECOND, SECOND])


def test_binary_scores_worked_by_hand():
    assert metrics.accuracy(LABELS, BINARY) == pytest.approx(3 / 5)
    assert metrics.f1(LABELS, BINARY) == pytest.approx(2 / 3)
    assert metrics.f1(LABELS, BINARY, positive=0) == pytest.approx(1 / 2)
    assert metrics.auroc(LABELS, BINARY) == pytest.approx(5 / 6)
    assert metrics.brier(LABELS, BINARY) == pytest.approx(2 * sk.brier_score_loss(LABELS, SECOND))
    assert metrics.ece(LABELS, BINARY) == pytest.approx((2 * 0.15 + 0.65 + 0.62 + 0.05) / 5)


def test_multiclass_scores_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    probabilities, labels = rng.dirichlet(np.ones(4), 200), rng.integers(4, size=200)
    assert metrics.nll(labels, probabilities) == pytest.approx(sk.log_loss(labels, probabilities))
    assert metrics.auroc(labels, probabilities) == pytest.approx(
        sk.roc_auc_score(labels, probabilities, multi_class="ovr")
    )
    assert metrics.f1(labels, probabilities) == pytest.approx(
        sk.f1_score(labels, probabilities.argmax(axis=1), average="macro")
    )


def test_auroc_of_one_class_is_undefined():
    assert np.isnan(metrics.auroc([1] * 5, BINARY))


def test_sets_and_intervals():
    sets = [[True, False], [True, True], [True, False]]
    assert metrics.set_coverage([0, 1, 1], sets) == pytest.approx(2 / 3)
    assert metrics.set_size(sets) == pytest.approx(4 / 3)
    assert metrics.interval_coverage([1, 5], [[0, 1], [0, 4]]) == 0.5
    assert metrics.interval_width([[0, 1], [0, 4]]) == 2.5


def test_rmse_does_not_overflow():
    assert metrics.rmse([3e200, 0], [0, 4e200]) == pytest.approx(5e200 / np.sqrt(2))


def test_crps_of_a_gaussian_has_its_closed_form():
    y, draws = np.array([0.3, -2.0]), stats.norm.ppf((np.arange(4000) + 0.5) / 4000)
    exact = y * (2 * stats.norm.cdf(y) - 1) + 2 * stats.norm.pdf(y) - 1 / np.sqrt(np.pi)
    assert metrics.crps(y, [draws, draws[::-1]]) == pytest.approx(exact.mean(), rel=1e-4)


@pytest.mark.parametrize(
    ("counts", "rce", "tce"),
    [
        ([1] * 10, 0, 0),
        ([0] * 9 + [5], 0.9, 0.9),
        ([2, 0, 0, 0, 4, 0, 0, 0, 0, 4], 0.2 * 0.1 + 2 * 0.4 * 0.3, (2 * 0.1 + 4 * 0.3) / 6),
    ],
)
def test_regression_calibration_errors(counts, rce, tce):
    levels = np.repeat((np.arange(10) + 0.5) / 10, counts)
    mean, std = np.full(len(levels), 7.0), np.full(len(levels), 3.0)
    y = stats.norm.ppf((1 + levels) / 2, mean, std)
    assert metrics.rce(y, mean, std) == pytest.approx(rce)
    assert metrics.tce(y, mean, std) == pytest.approx(tce)


def test_risk_coverage_keeps_the_confident_first_and_shares_ties():
    assert metrics.aurc([1, 0, 0], [0.1, 0.9, 0.5]) == pytest.approx((0 + 0 + 1 / 3) / 3)
    assert metrics.aurc([1, 0], [0.5, 0.5]) == metrics.aurc([0, 1], [0.5, 0.5]) == 0.5


def test_scores_against_foreign_rows():
    ordinary, foreign = np.arange(1, 101), [50.5, 94.5, 95.5, 200]
    assert metrics.ood_auroc(ordinary, foreign) == pytest.approx((0.5 + 0.94 + 0.95 + 1) / 4)
    assert metrics.fpr_at_95(ordinary, foreign) == 0.5
    assert metrics.delta_certainty([[0.9, 0.1], [0.3, 0.7]], [[0.4, 0.6]]) == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [([0, 1], "2 rows"), ([0, 1, 2, 0, 1], "0 to 1"), (["a"] * 5, "numbers"), ([], "one or more")],
)
def test_bad_labels_are_refused(labels, cause):
    with pytest.raises(InputError, match=cause):
        metrics.accuracy(labels, BINARY)


@pytest.mark.parametrize("score", ["accuracy", "auroc", "brier", "ece", "f1", "nll"])
@pytest.mark.parametrize("rows", [[[2.0, -1.0], [0.3, 0.7]], [[0.2, 0.1], [0.3, 0.7]]])
def test_logits_are_not_taken_for_probabilities(score, rows):
    with pytest.raises(InputError, match="apply a softmax"):
        getattr(metrics, score)([0, 1], rows)
