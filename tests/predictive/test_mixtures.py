import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from dubito.predictive.class_mixture import ClassMixture
from dubito.predictive.gaussian_mixture import GaussianMixture
from dubito.predictive.mixture import Components
from dubito.predictive.transform import TargetTransform

WEIGHTS = np.array([0.1, 0.4, 0.1, 0.4])
MEANS = np.array([[-1.0], [0.2], [0.5], [1.5]])
STDS = np.array([[0.3], [1.0], [0.6], [0.5]])
TRANSFORMS = [TargetTransform(10, 4), TargetTransform(1, 0.5, knee=3)]


def scipy_components(transform):
    center, scale = transform.center + transform.scale * MEANS[:, 0], transform.scale * STDS[:, 0]
    if transform.knee is None:
        return stats.norm(center, scale)
    return stats.johnsonsu(-center / scale, 1 / scale, scale=transform.knee)


def test_class_mixture_against_scipy():
    logits, labels = np.random.default_rng(0).normal(0, 3, (4, 5, 3)), np.array([0, 1, 2, 0, 1])
    each = special.softmax(logits, axis=2)
    mixed = np.tensordot(WEIGHTS, each, 1)
    mixture = ClassMixture(logits, WEIGHTS)
    summary = mixture.summary()
    assert_allclose(summary.probabilities, mixed)
    assert_allclose(summary.aleatoric, WEIGHTS @ stats.entropy(each, axis=2))
    assert_allclose(summary.epistemic, WEIGHTS @ stats.entropy(each, mixed, axis=2))
    assert_allclose(mixture.log_likelihood(labels), np.log(mixed[range(5), labels]))


def test_log_likelihood_is_exact_where_the_probability_underflows():
    mixture = ClassMixture(np.array([[[0.0, 5000.0]], [[0.0, 0.0]]]), np.array([1.0, 0.0]))
    assert mixture.log_likelihood(np.array([0])) == pytest.approx(-5000)
    assert mixture.summary().epistemic == 0


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_gaussian_mixture_against_scipy(transform):
    mixture, each = GaussianMixture(MEANS, STDS, WEIGHTS, transform), scipy_components(transform)
    summary, mean = mixture.summary(), WEIGHTS @ each.mean()
    assert_allclose(summary.mean, mean)
    assert_allclose(summary.aleatoric_std**2, WEIGHTS @ each.var())
    assert_allclose(summary.std**2, WEIGHTS @ each.moment(2) - mean**2)
    assert_allclose(mixture.log_likelihood(np.array([7.0])), np.log(WEIGHTS @ each.pdf(7.0)))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_crps_against_its_integral(transform):
    each, grid = scipy_components(transform), np.linspace(-100, 200, 60_001)
    exact = integrate.trapezoid((each.cdf(grid[:, None]) @ WEIGHTS - (grid >= 7)) ** 2, grid)
    losses = GaussianMixture(MEANS, STDS, WEIGHTS, transform).losses(np.array([7.0]))
    assert losses["crps"] == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_transform_inverts(transform):
    y = np.array([-1e9, -1, 0, 0.5, 1e12])
    assert_allclose(transform.inverse(transform.forward(y)), y, atol=1e-12)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("transform", [*TRANSFORMS, TargetTransform(0, 1e290)])
def test_wild_outputs_give_finite_answers(transform):
    outputs = np.random.default_rng(0).choice([-1e12, 0, 1e12], (4, 50, 2))
    mixture = GaussianMixture.of(Components(outputs, WEIGHTS), transform)
    summary, losses = mixture.summary(), mixture.losses(np.full(50, 1e150))
    assert np.isfinite([*vars(summary).values(), summary.std, *losses.values()]).all()


def test_widening_stretches_each_member_about_its_own_mean():
    wide = GaussianMixture(MEANS, STDS, WEIGHTS, TRANSFORMS[0], members=2).widened(2)
    assert_allclose(wide.means[:, 0], [-1.96, 0.44, -0.3, 1.7])  # member means: -0.04 and 1.3
    assert_allclose(wide.stds, 2 * STDS)


@pytest.mark.parametrize(("gap", "spread"), [(0.5, 1), (3, 3)])
def test_intervals_widen_only_for_more_than_ordinary_disagreement(gap, spread):
    means, halves = np.array([[-gap], [gap]]), np.full(2, 0.5)
    mixture = GaussianMixture(means, np.ones((2, 1)), halves, TRANSFORMS[0], members=2)
    assert mixture.summary().spread == pytest.approx(spread)


def test_each_row_gets_the_components_of_its_own_members():
    outputs = np.arange(6.0)[:, None, None] + np.array([0, 10])[:, None]
    components = Components(outputs, np.tile([0.25, 0.75], 3) / 3, members=3)
    chosen = components.of_members(np.array([[0, 2], [1, 0]]))
    assert_array_equal(chosen.outputs[..., 0].T, [[0, 1, 4, 5], [12, 13, 10, 11]])
    assert_allclose(chosen.weights, [0.125, 0.375, 0.125, 0.375])
    assert chosen.members == 2
