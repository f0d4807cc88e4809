"""Far from the training rows, answers widen and fall back on the target's own distribution."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dubito.data.targets import Quantity
from dubito.data.training import TrainingSet
from dubito.predictive.gaussian import Regression
from dubito.predictive.mixture import Components
from dubito.runtime.calibrating import assemble
from dubito.runtime.labelled import HeldOut

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*empty or unknown")


def remoteness(model, table):
    return model.network.domain.region.remoteness(model.schema.encode(table))


def test_a_wrong_unit_gives_the_base_rates(classifier, people):
    table, labels, _ = people(3000, seed=1)
    answers = classifier.assess(table[:50].assign(age=table.age * 1000), probabilities=True)
    share = np.mean(labels == "yes")
    assert answers.p_yes.to_numpy() == pytest.approx(share, abs=1e-3)
    assert answers.epistemic.to_numpy() == pytest.approx(stats.bernoulli(share).entropy(), 1e-3)


def test_a_wrong_unit_gives_the_targets_own_moments(regressor, skewed_regressor, people):
    skewed = np.exp(people(1000, seed=1)[2] / 15)
    for model, values in ((regressor, people(3000, seed=1)[2]), (skewed_regressor, skewed)):
        answer = model.assess(people(1, seed=2)[0].assign(height=1.7)).iloc[0]
        one_row = np.ptp(values) / len(values)  # by which a long tail's moments are blurred
        assert answer.prediction == pytest.approx(values.mean(), abs=one_row)
        assert answer.epistemic_std == pytest.approx(values.std(), rel=0.15)
        assert np.mean((answer.lower < values) & (values < answer.upper)) == pytest.approx(
            0.9, 0.05
        )


def test_extrapolated_noise_does_not_carry_a_long_tailed_mean_away(skewed_regressor):
    task = skewed_regressor.task.with_temperature(1.0)
    outputs = np.array([[[0.0, np.log(50)]]])  # a median row, whose noise has run away
    mean = task.mixture(Components(outputs, np.ones(1))).summary().mean
    bent = stats.norm(task.transform.center, task.transform.scale * 1.5 * task.marginal.spread)
    assert mean == pytest.approx(bent.expect(np.sinh, lb=-30, ub=30), rel=1e-4)


def test_ordinary_rows_keep_the_networks_own_answers(model, people):
    table = people(2000, seed=2)[0]
    domain = replace(model.network.domain, region=None)
    bare = replace(model, network=replace(model.network, domain=domain))
    is_near = remoteness(model, table) == 0
    assert is_near.mean() > 0.95
    pd.testing.assert_frame_equal(model.assess(table)[is_near], bare.assess(table)[is_near])


def test_remoteness_follows_a_columns_effect(regressor):
    row = {"height": 170, "weight": 70, "age": 45, "city": "Lyon"}
    rows = [row | {"age": age} for age in (45, 90, 100, 120)] + [row | {"city": "Quito"}]
    *by_age, new_city = remoteness(regressor, pd.DataFrame(rows))
    assert 0 == by_age[0] < by_age[1] < by_age[2] < by_age[3]
    # The city explains 2/9 of a variance of 3.7, and the age 1 for every ten years.
    assert new_city == pytest.approx(2 / 9 / 3.7, rel=0.4)
    slope = regressor.network.domain.region.slopes[2] / regressor.schema.measured[2].scaling.scale
    assert slope == pytest.approx(0.1 / np.sqrt(3.7), rel=0.2)


def test_intervals_cover_what_training_never_saw_between_two_clusters(fit, evaluate):
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 1500)
    y = x + np.exp(-2 * x**2) + rng.normal(0, 0.05, 1500)
    is_between = np.abs(x) < 1.3
    model = fit(x[~is_between, None], y[~is_between])
    assert evaluate(model, x[is_between, None], y[is_between])["coverage"] > 0.85
    assert evaluate(model, x[~is_between, None], y[~is_between])["width"] < 0.3


def test_ordinary_values_that_never_went_together_are_remote(fit):
    rng = np.random.default_rng(0)
    first = rng.uniform(-1, 1, 600)
    table = pd.DataFrame({"first": first, "second": first + rng.normal(0, 0.1, 600)})
    model = fit(table, table.sum(axis=1).to_numpy() + rng.normal(0, 0.05, 600))
    together, apart = model.mean_and_std(pd.DataFrame({"first": 0.8, "second": [0.8, -0.8]}))[1]
    assert apart > 10 * together


@pytest.mark.parametrize("effort", ["quick", "paper"])
def test_a_cross_validated_row_is_not_near_to_itself(fit, people, effort):
    table, _, values = people(200, seed=0)
    table.loc[:3, "age"] = 300  # these four are in one fold
    first = fit(table, values)
    model = assemble(
        TrainingSet.prepare(table, values, target_type=Quantity),
        first.network,
        architecture=first.architecture,
        task=Regression(first.task.transform),
        held_out=HeldOut(np.arange(200), np.arange(200)[:, None] // 50),
        record=replace(first.record, effort=effort),
        coverage=0.9,
        false_alarm=0.05,
    )
    if effort == "paper":  # the published methods have no fallback
        assert model.network.domain.region is None
    else:
        assert not remoteness(model, table[:4]).any()
        # The widest band has those four at the target's own spread of 1, and others at about 0.3.
        spreads, rows = model.task.held_out.parameters[:, 1], model.task.held_out.rows[-1]
        assert rows * spreads[-1] - (rows - 4) * spreads[-2] > 3.5
