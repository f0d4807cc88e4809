"""The teacher, the student and its search."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import dubito
from dubito.architecture import Architecture, Layer
from dubito.config import Config
from dubito.data.targets import Labels, Quantity
from dubito.data.training import TrainingSet
from dubito.fit.run import Run
from dubito.methods.auto import teacher
from dubito.methods.auto.experts import fit_expert
from dubito.methods.auto.teacher import Expert, blended
from dubito.nn.embedding import RepeatedValues
from dubito.nn.freezing import freeze
from dubito.nn.inputs import TableTensors
from dubito.progress import Silent


@pytest.fixture
def always_a_student(monkeypatch):
    monkeypatch.setattr("dubito.methods.auto.student._SELECTION_BIAS", np.inf)


def in_folds(problem_of, X, y, kind=Labels, folds=4, **given):
    data = TrainingSet.prepare(X, y, target_type=kind, **given)
    return replace(problem_of(data, effort="quick"), members=folds)


def expert(name, outputs):
    """Every fold answers with `outputs(numbers)`."""
    return Expert(name, lambda batch: outputs(batch.numbers).expand(1, 4, -1, -1), 0)


def logits(score):
    return torch.stack([0 * score, score], dim=1)


def rules(rows, seed):
    """Either of two sharp rules, with 5% of labels flipped: the best NLL is 0.199."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 5))
    return X, ((X[:, 0] > 0.3) ^ (X[:, 1] < -0.5)) ^ (rng.random(rows) < 0.05)


def test_the_blend_finds_planted_shares(problem_of):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 3))
    X = (X - np.median(X, axis=0)) / X.std(axis=0)
    problem = in_folds(problem_of, X, rng.logistic(size=6000) < 2 * X[:, 0] + X[:, 1])
    experts = [expert(str(j), lambda x, j=j: logits(3 * x[:, j] / x[:, j].std())) for j in range(3)]
    blend = blended(experts, problem, torch.Generator().manual_seed(0))
    np.testing.assert_allclose(blend.shares.mean(0), [2 / 3, 1 / 3, 0], atol=0.07)
    assert blend.nll < blend.own_nlls.min() - 0.03


def test_choosing_among_many_useless_experts_does_not_flatter_the_blend(problem_of):
    rng = np.random.default_rng(0)
    problem = in_folds(problem_of, rng.normal(size=(120, 80)), rng.random(120) < 0.5)
    experts = [expert(str(j), lambda x, j=j: logits(x[:, j])) for j in range(80)]
    # Shares chosen on all these rows score about 0.6 on them.
    assert blended(experts, problem, torch.Generator().manual_seed(0)).nll > np.log(2) - 0.02


def test_a_mean_alone_is_blended_with_an_expert_that_knows_the_noise(problem_of):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 1))
    problem = in_folds(problem_of, x, x[:, 0] + 0.5 * rng.normal(size=2000), Quantity)
    share = 0.5 / 1.25**0.5  # of the noise in the standardised target
    exact = expert("mean", lambda x: x / x.std() / 1.25**0.5)
    vague = expert("noise", lambda x: torch.cat([0 * x, 0 * x + np.log(share)], dim=1))
    blend = blended([exact, vague], problem, torch.Generator().manual_seed(0))
    assert (blend.shares[:, 0] > 0.7).all()
    assert (blend.shares[:, 1] > 0).all()
    assert blend.nll == pytest.approx(0.5 * np.log(2 * np.pi * np.e * share**2), abs=0.08)


@pytest.mark.parametrize("name", ["linear model", "boosted trees", "pruned trees"])
def test_no_expert_has_seen_its_folds_rows_or_their_groups(problem_of, name):
    rng, patients = np.random.default_rng(0), np.arange(900) // 12
    X = pd.DataFrame({"code": 1.5 * rng.permutation(75)[patients], "noise": rng.normal(size=900)})
    y = (rng.random(75) < 0.5)[patients]  # all that can be learnt is who the patient is
    problem = in_folds(problem_of, X, y, groups=patients)
    guesses = fit_expert(problem, Run(0, Silent(), name=name))(problem.validation.inputs)[0]
    is_right = guesses.argmax(-1) == problem.validation.targets
    assert is_right[problem.validation.weights > 0].float().mean() < 0.62


@pytest.mark.parametrize("name", ["linear model", "boosted trees"])
def test_experts_follow_the_weights(problem_of, name):
    x, y = np.random.default_rng(0).normal(size=(800, 1)), np.arange(800) % 2
    problem = in_folds(problem_of, x, y, sample_weight=1 + 8 * y)
    logits = fit_expert(problem, Run(0, Silent(), name=name))(problem.training.inputs)
    assert logits.softmax(-1)[..., 1].mean() == pytest.approx(0.9, abs=0.03)


def test_boosting_learns_a_long_category_from_its_levels_means(problem_of):
    rng = np.random.default_rng(0)
    effects, codes = rng.normal(size=100), rng.integers(100, size=3000)
    X, y = pd.DataFrame({"shop": [f"shop {code}" for code in codes]}), effects[codes]
    problem = in_folds(problem_of, X, y + 0.1 * rng.normal(size=3000), Quantity)
    rows = problem.validation
    means = fit_expert(problem, Run(0, Silent(), name="boosted trees"))(rows.inputs)[0, ..., 0]
    assert (means - rows.targets)[rows.weights > 0].std() < 0.25


def test_only_common_inner_values_of_a_varied_column_are_categories():
    days = np.r_[np.arange(40).repeat(10), 40.5, 41, 41.5]
    X = pd.DataFrame({"day": days, "few": np.arange(403) % 7, "smooth": np.arange(403) ** 0.5})
    table = TrainingSet.prepare(X, np.arange(403) % 2, target_type=Labels).inputs
    codes = RepeatedValues(table).codes(TableTensors.of(table))
    assert codes.shape == (403, 1)
    np.testing.assert_array_equal(codes[:, 0] > 0, (days > 0) & (days < 39))
    assert len(codes.unique()) == 39
    rounded = TableTensors.of(replace(table, numbers=table.numbers + np.float32(2e-6)))
    assert RepeatedValues(table).codes(rounded).equal(codes)


@pytest.mark.parametrize(("bins", "repeats"), [(4, False), (4, True), (48, True), (0, True)])
def test_a_frozen_student_is_the_same_function(problem_of, bins, repeats):
    rng, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    X = pd.DataFrame({"day": rng.integers(40, size=600), "x": rng.normal(size=600)})
    problem = in_folds(problem_of, X.assign(kind=rng.choice([*"abcdefghij"], 600)), X["x"] > 0)
    network = problem.network(
        Architecture(layers=(Layer(8),), bins=bins, repeats=repeats), generator
    )
    for parameter in network.parameters():
        parameter.data.normal_(std=0.3, generator=generator)
    served = freeze(network, 1, generator, problem.table).run(problem.table)[0].outputs
    expected = network(TableTensors.of(problem.table))[0, 0].detach()
    np.testing.assert_allclose(served, expected, atol=1e-4)


@pytest.fixture(scope="module")
def taught():
    return dubito.Classifier(effort="quick", random_state=0).fit(*rules(1500, 0))


def test_one_small_network_follows_sharp_rules_and_is_honest_about_it(taught):
    X, y = rules(8000, 1)
    nll, answers = -taught.log_likelihood(X, y).mean(), taught.assess(X, coverage=0.97)
    assert taught.architecture_.members == 1
    assert nll < 0.25
    assert taught.held_out_scores_["nll"] == pytest.approx(nll, abs=0.035)
    covered = [label in labels for label, labels in zip(y, answers["prediction_set"], strict=True)]
    assert np.mean(covered) == pytest.approx(0.97, abs=0.015)
    assert answers["epistemic"].mean() > 1e-4


def test_a_student_of_noise_is_not_calibrated_on_what_it_has_memorised(
    monkeypatch, always_a_student
):
    # Only a forest teaches. Unpruned, its trees know their own training rows by heart.
    def only_trees(experts, problem, generator):
        shares = torch.tensor([float(e.name == "pruned trees") for e in experts]).expand(5, -1)
        return blended(experts, problem, generator)._replace(shares=shares)

    monkeypatch.setattr(teacher, "blended", only_trees)
    monkeypatch.setattr("dubito.methods.auto.experts._BITS_FOR_A_LEAF", 0.0)
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 6)), rng.random(200) < 0.5
    config = Config(widths=[1], max_depth=1)
    model = dubito.Classifier(effort="quick", config=config, random_state=0).fit(X, y)
    assert model.score(X, y) > 0.75
    assert model.held_out_scores_["accuracy"] < 0.6


def test_a_student_far_behind_its_teacher_is_not_given_the_teachers_scores(always_a_student):
    config = Config(widths=[1 / 64], epochs=10, members=2)
    model = dubito.Classifier(effort="quick", config=config, random_state=0).fit(*rules(800, 0))
    X, y = rules(4000, 1)
    assert model.held_out_scores_["accuracy"] == pytest.approx(model.score(X, y), abs=0.05)
    sets = model.assess(X)["prediction_set"]
    assert np.mean([label in labels for label, labels in zip(y, sets, strict=True)]) > 0.86


def test_the_results_of_the_search_are_kept_in_the_model_file(taught, tmp_path):
    results = taught.search_results_
    assert results["chosen"].tolist() == [True] + [False] * (len(results) - 1)
    assert results["architecture"][0] == taught.architecture_.summary()
    assert results["share"].sum() == pytest.approx(1)
    assert results.loc[results["share"].idxmax(), "architecture"].endswith("trees")
    taught.save(tmp_path / "model.dubito")
    pd.testing.assert_frame_equal(dubito.load(tmp_path / "model.dubito").search_results_, results)


def test_where_no_student_is_good_enough_the_networks_are_served(fit, values, monkeypatch):
    monkeypatch.setattr("dubito.methods.auto.student._SELECTION_BIAS", -np.inf)
    model = fit(values, "auto", epochs=2, members=3)
    assert model.architecture.members == 3
    assert "No student came close" in model.record.notes[-1]
    assert model.record.finalists[0].architecture.endswith("3 members")


def test_a_setting_of_the_controller_asks_for_the_papers_search(fit, labels):
    record = fit(labels, "auto", epochs=2, members=2, controller="score").record
    assert record.search
    assert not record.teacher
    assert "the controller of 'nas' searches" in record.notes[-1]


@pytest.mark.parametrize(
    "given",
    [{"config": Config(members=1, epochs=2)}, {"config": Config(bayesian_layers=0, epochs=2)}],
)
def test_no_setting_turns_it_into_another_algorithm(given, always_a_student):
    model = dubito.Classifier(random_state=0, **given).fit(*rules(300, 0))
    assert set(model.search_results_["role"]) == {"student", "teacher"}
    assert len(model.assess(rules(5, 1)[0])) == 5


def test_a_useless_width_is_not_chosen_for_being_cheap():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 6))
    y, config = np.abs(X).sum(1) > 4.7, Config(widths=[1 / 64, 1], members=2, epochs=10)
    model = dubito.Classifier(config=config, random_state=0).fit(X[:1000], y[:1000])
    assert model.architecture_.hidden[0].width == 64
    assert model.score(X[1000:], y[1000:]) > 0.85
