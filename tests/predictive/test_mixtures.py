import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from dubito.predictive.gaussian import GaussianMixture, Marginal, Regression, TargetTransform
from dubito.predictive.mixture import (
    ClassMixture,
    Components,
    fit_temperature,
    fit_temperature_and_shifts,
)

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
    mixture = Regression(transform).mixture(Components(outputs, WEIGHTS))
    summary, losses = mixture.summary(), mixture.losses(np.full(50, 1e150))
    assert np.isfinite(
        np.column_stack([*vars(summary).values(), summary.std, *losses.values()])
    ).all()


def test_a_temperature_stretches_each_member_about_its_own_mean():
    wide = GaussianMixture(MEANS, STDS, WEIGHTS, TRANSFORMS[0], members=2).tempered(2)
    assert_allclose(wide.means[:, 0], [-1.96, 0.44, -0.3, 1.7])  # member means: -0.04 and 1.3
    assert_allclose(wide.stds, 2 * STDS)


@pytest.mark.parametrize(("gap", "spread"), [(0.5, 1), (3, 3)])
def test_intervals_widen_only_for_more_than_ordinary_disagreement(gap, spread):
    means, halves = np.array([[-gap], [gap]]), np.full(2, 0.5)
    mixture = GaussianMixture(means, np.ones((2, 1)), halves, TRANSFORMS[0], members=2)
    assert mixture.summary().parameters[0, 1] == pytest.approx(spread)


def test_each_row_gets_the_components_of_its_own_members():
    outputs = np.arange(6.0)[:, None, None] + np.array([0, 10])[:, None]
    components = Components(outputs, np.tile([0.25, 0.75], 3) / 3, members=3)
    chosen = components.of_members(np.array([[0, 2], [1, 0]]))
    assert_array_equal(chosen.outputs[..., 0].T, [[0, 1, 4, 5], [12, 13, 10, 11]])
    assert_allclose(chosen.weights, [0.125, 0.375, 0.125, 0.375])
    assert chosen.members == 2


@pytest.mark.parametrize("remoteness", [0.0, 0.05, 1.0, 3.0, 50.0])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_remote_rows_density_has_the_moments_and_draws_that_it_states(transform, remoteness):
    targets = transform.inverse(stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000))
    marginal = Marginal.fit(targets, np.ones(len(targets)), transform)
    grid = transform.inverse(np.linspace(-16, 16, 40_001))

    def mixture(rows):
        means, stds = (np.repeat(part, rows, axis=1) for part in (MEANS, STDS))
        return GaussianMixture(
            means, stds, WEIGHTS, transform, 1, marginal, np.full(rows, remoteness)
        )

    masses = np.exp(mixture(len(grid)).log_likelihood(grid)) * np.gradient(grid)
    summary, mean = mixture(1).summary(), masses @ grid
    assert masses.sum() == pytest.approx(1, 1e-4)
    assert summary.mean == pytest.approx(mean, 1e-2)
    assert summary.std == pytest.approx(np.sqrt(masses @ (grid - mean) ** 2), 3e-2)
    levels = np.interp(np.sort(mixture(1).draws()[0]), grid, np.cumsum(masses))
    assert levels == pytest.approx(np.linspace(0, 1, len(levels)), abs=0.03)


def test_a_remote_rows_classes_agree_with_its_likelihood():
    logits = np.tile([[4.0, 0.0, -1.0]], (1, 4, 1))
    rates, remoteness = np.array([0.2, 0.3, 0.5]), np.array([0, 0.5, 3, 100])
    mixture = ClassMixture(logits, np.ones(1), base_rates=rates, remoteness=remoteness)
    summary = mixture.summary()
    assert summary.probabilities[0] == pytest.approx(special.softmax(logits[0, 0]))
    assert summary.probabilities[3] == pytest.approx(rates)
    assert np.exp(mixture.log_likelihood(np.full(4, 2))) == pytest.approx(
        summary.probabilities[:, 2]
    )
    entropy = stats.entropy(summary.probabilities, axis=1)
    assert summary.aleatoric + summary.epistemic == pytest.approx(entropy)
    assert summary.epistemic[[0, 3]] == pytest.approx([0, stats.entropy(rates)])


def standard_normal(rows):
    return GaussianMixture(
        np.zeros((1, rows)), np.ones((1, rows)), np.ones(1), TargetTransform(0, 1)
    )


@pytest.mark.parametrize("temperature", [0.5, 3])
def test_finds_a_planted_temperature(temperature):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (8000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    mixture = ClassMixture(temperature * logits[None], np.ones(1))
    assert fit_temperature(mixture, labels, np.ones(8000)) == pytest.approx(temperature, rel=0.04)


def test_the_scale_is_the_weighted_root_mean_square():
    targets, weights = np.tile([1.0, 4.0], 2000), np.tile([1.5, 0.5], 2000)
    exact = np.sqrt(np.average(targets**2, weights=weights))
    assert fit_temperature(standard_normal(4000), targets, weights) == pytest.approx(
        exact, rel=0.01
    )


def test_few_rows_change_little():
    few, many = (
        fit_temperature(standard_normal(n), np.full(n, 0.5), np.ones(n)) for n in (2, 2000)
    )
    assert 0.8 < few < 1
    assert many == pytest.approx(0.5, rel=0.01)


def test_separated_classes_do_not_become_certain():
    mixture = ClassMixture(np.tile([2.0, 0.0], (1, 30, 1)), np.ones(1))
    factor = fit_temperature(mixture, np.zeros(30, int), np.ones(30))
    assert 0.9 < mixture.tempered(factor).probabilities[0, 0] < 0.99


def test_finds_planted_shifts_though_the_components_disagree():
    rng, shifts = np.random.default_rng(0), np.array([1.0, 0.0, -1.0])
    logits = rng.normal(0, 2, (6000, 3)) + rng.normal(0, 2, (4, 6000, 3))
    drawn = logits[rng.integers(4, size=6000), np.arange(6000)] + shifts
    labels = (drawn + rng.gumbel(size=drawn.shape)).argmax(axis=1)
    raw = ClassMixture(2 * logits, np.full(4, 0.25))
    temperature, found = fit_temperature_and_shifts(raw, labels, np.ones(6000))
    assert temperature == pytest.approx(2, rel=0.15)
    assert found == pytest.approx(shifts, abs=0.15)
