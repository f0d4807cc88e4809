from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import sem

import dubito
from dubito.architecture import Architecture, Layer
from dubito.config import FitOptions
from dubito.data.targets import Labels, Quantity
from dubito.data.training import TrainingSet
from dubito.fit.budget import Budget
from dubito.fit.partition import partition
from dubito.fit.pipeline import pose
from dubito.fit.run import Run
from dubito.methods.nas import finalists
from dubito.methods.nas.bilevel import Search, Terms, measure
from dubito.methods.nas.finalists import Scores, balance
from dubito.methods.nas.space import Controller, HalfNormalNoise, Space, UniformMixture
from dubito.nn.inputs import TableTensors
from dubito.nn.network import Sampling
from dubito.nn.objectives import TEMPERATURES, TrainingLoss
from dubito.predictive.conformal import Design
from dubito.progress import Silent

TEMPLATE = Architecture(layers=(Layer(16),), noise="constant")


def space_of(base, widths, activations, tails, **others):
    return Space(base, [*len(base.hidden) * [widths, activations], tails], **others)


def run_search(space, seed, steps=150, **settings):
    """On a bowl in six dimensions, which takes about twelve kinks to follow."""
    X = np.random.default_rng(seed).normal(size=(1200, 6))
    data = TrainingSet.prepare(X, np.abs(X).sum(1), target_type=Quantity)
    trains = np.arange(1200) < 900
    problem = pose(data, FitOptions(method="nas"), Run(0, Silent())).divided(trains, ~trains)
    usual = {"search_steps": steps, "search_rate": 0.02, "search_draws": 4, "cost_weight": 0.0}
    problem = replace(problem, recipe=replace(problem.recipe, beta_nll=0.0, **usual | settings))
    numbers, codes, _ = problem.validation.inputs
    outliers = TableTensors(3 * numbers, codes)
    return Run(seed, Silent()).stage(lambda noise: Search(problem, space, outliers, noise), steps)


@pytest.mark.slow
def test_the_search_finds_a_planted_choice():
    # One of six paths can follow the bowl: the others are too narrow, or too flat.
    space = space_of(TEMPLATE, (0.125, 2.0, 0.25), ("sigmoid", "relu"), (0,))
    assert run_search(space, 0).best().layers == (Layer(32, "relu"),)


def test_random_search_finds_a_planted_choice_with_no_controller():
    space = space_of(TEMPLATE, (0.125, 2.0, 0.25), ("sigmoid", "relu"), (0,))
    search = run_search(space, 0, controller="random")
    assert search.best().layers == (Layer(32, "relu"),)
    torch.testing.assert_close(search.controller(), search.controller.uniform)


@pytest.mark.slow
def test_of_two_equally_good_paths_the_search_takes_the_cheaper():
    # No unit here reaches 6, so the two are one function. A tie would go to the first.
    space = space_of(
        TEMPLATE,
        (1.0,),
        ("relu", "relu6"),
        (0,),
        cost=lambda path: 1 + (path.layers[0].activation == "relu"),
    )
    assert run_search(space, 0, 60, cost_weight=0.005).best().layers[0].activation == "relu6"


@pytest.mark.slow
def test_the_default_gamma_buys_uncertainty_on_outliers():
    space = space_of(TEMPLATE, (1.0, 2.0), ("relu",), (0, 1, 2))

    def variance_on_outliers(seed, gamma):
        search = run_search(space, seed, gamma=gamma)
        sampling = Sampling(search.generator, 20)
        rows = search.validation_rows
        terms = measure(search.network, search.best(), rows, search.outliers, sampling)
        return terms.outlier_variance.item()

    assert variance_on_outliers(0, None) > 2 * variance_on_outliers(0, 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("controller", ["score", "gate"])
def test_the_controller_rests_in_the_warm_up_and_then_makes_up_its_mind(controller):
    space = space_of(TEMPLATE, (0.125, 2.0), ("sigmoid", "relu"), (0, 1))
    course = run_search(space, 0, controller=controller).course()
    assert course[0].progress > 0.2
    assert course[0].entropy > 0.95
    assert course[-1].entropy < 0.8


def test_the_score_function_is_unbiased_for_the_distribution_that_it_samples():
    logits = torch.tensor([[0.3, -0.2, 1.0]], requires_grad=True)
    losses, uniform = torch.tensor([1.0, -2.0, 0.5]), torch.full((1, 3), 1 / 3)
    exploration, state = UniformMixture(0.4, 0.4), (logits.softmax(1), uniform, 0.5)
    choices = exploration.sample(*state, 200_000, torch.Generator().manual_seed(0))
    log_probs = exploration.score(*state, choices)
    (estimate,) = torch.autograd.grad((losses[choices[:, 0]] * log_probs).mean(), logits)
    (exact,) = torch.autograd.grad((0.6 * logits.softmax(1) + 0.4 * uniform)[0] @ losses, logits)
    torch.testing.assert_close(estimate, exact, atol=0.004, rtol=0)


@pytest.mark.parametrize("exploration", [UniformMixture(1.0, 0.0), HalfNormalNoise(epochs=80)])
def test_exploration_fades_and_stays_inside_the_space(exploration):
    generator = torch.Generator().manual_seed(0)
    uniform = Controller([2, 4], generator).uniform
    sure = torch.tensor([[0.0, 1, 0, 0], [0, 0, 1, 0]])
    early, late = (exploration.sample(sure, uniform, left, 500, generator) for left in (1, 0))
    assert [column.unique().tolist() for column in early.T] == [[0, 1], [0, 1, 2, 3]]
    assert late.unique(dim=0).tolist() == [[1, 2]]


def test_the_objective_is_equation_4():
    terms = Terms(torch.tensor([1.0, 3.0]), torch.tensor([0.1, 0.2]), torch.tensor([0.5, 0.1]))
    assert terms.loss(2, 10).tolist() == pytest.approx([1 + 0.2 - 5, 3 + 0.4 - 1])
    assert terms.balance() == pytest.approx(1 / (0.05 + 0.2))
    assert terms.balance(gamma=False) == pytest.approx(1 / 0.05)


def test_choices_spell_an_architecture():
    template = replace(TEMPLATE, family="joint", stream_width=8, tail=Layer(10))
    space = space_of(template, (0.5, 2.0, 1.0), ("relu", "elu"), (1, 2))
    assert space.option_counts == [3, 2, 3, 2, 2]
    assert space.architecture([0, 1, 2, 0, 0]) == replace(
        template, layers=(Layer(8, "elu"),), tail=Layer(10, "relu"), bayesian_layers=1
    )
    assert (space.widest.tail.width, space.widest.bayesian_layers) == (20, 2)


@pytest.mark.slow
def test_equal_paths_meet_the_same_noise():
    space = space_of(TEMPLATE, (1.0,), ("relu",), (1,))
    variances = run_search(space, 0, steps=5).judge([space.widest] * 2).outlier_variance
    assert variances[0] == variances[1] > 0


def test_the_cap_on_cost_counts_the_draws(problem_of):
    images = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
    data = TrainingSet.prepare(images, np.arange(20) % 2, target_type=Labels)
    problem = problem_of(data, method="nas")
    space = Space.of(problem, Budget())
    assert space.allows(problem.template)
    assert not space.allows(
        replace(problem.template, bayesian_layers=7)
    )  # half would run ten times


@pytest.mark.parametrize("effort", ["standard", "paper"])
def test_the_controller_starts_at_the_template_unless_as_published(problem_of, values, effort):
    problem = problem_of(values, method="nas", effort=effort)
    space = Space.of(problem, Budget())
    controller = Controller(space.option_counts, torch.Generator(), space.start)
    probs = controller()
    if effort == "paper":
        torch.testing.assert_close(probs, controller.uniform)
    else:
        assert space.architecture(probs.argmax(1).tolist()) == problem.template
        torch.testing.assert_close(probs[-1], controller.uniform[-1])  # the length of the tail


@pytest.mark.parametrize(("excess", "winner"), [(1.9, 1), (2.1, 0)])
def test_variance_buys_two_standard_errors_of_nll_and_no_more(excess, winner):
    rng = np.random.default_rng(0)
    best, noise = rng.exponential(size=400), rng.normal(size=400)
    worse = best + noise - noise.mean() + excess * sem(noise)
    # Each row comes four times, which tells no more about the difference.
    rows, none = np.arange(1600) % 400, np.zeros(1600)
    design = Design(np.ones(1600), rows, rows)
    scores = [Scores(best[rows], none, none, design), Scores(worse[rows], none, none + 1e6, design)]
    totals = [each.nll.mean() - balance(scores) * each.outlier_variance.mean() for each in scores]
    assert np.argmin(totals) == winner


@pytest.mark.parametrize("given", ["alpha", "gamma"])
def test_one_weight_alone_buys_no_clearly_worse_nll(problem_of, given):
    rng = np.random.default_rng(0)
    data = TrainingSet.prepare(rng.normal(size=(60, 2)), np.arange(60) % 2, target_type=Labels)
    problem = problem_of(data, method="nas")
    problem = replace(problem, recipe=replace(problem.recipe, **{given: 0.0}))
    best, noise, ones = rng.exponential(size=400), rng.normal(size=400), np.ones(400)
    worse = best + noise - noise.mean() + 2.1 * sem(noise)
    # The two variances nearly cancel, so a weight that suits their difference is far too large.
    low, high = (0 * ones, 0 * ones), (ones, 1.01 * ones)
    variances = (low, high) if given == "alpha" else (high, low)
    scores = [
        Scores(nll, *each, Design.simple(400))
        for nll, each in zip((best, worse), variances, strict=True)
    ]
    rows = finalists._rows(problem, Run(0, Silent()), [problem.template] * 2, scores)
    assert rows[1].objective - rows[0].objective == pytest.approx(0.1 * sem(noise), rel=0.1)


def test_a_row_is_scored_by_the_member_that_left_it_out(problem_of):
    rng = np.random.default_rng(0)
    y, weights = rng.integers(2, size=300), rng.uniform(1, 3, 300)
    data = TrainingSet.prepare(rng.normal(size=(300, 2)), y, target_type=Labels)
    division = partition(data.groups, y, 3, True, rng)
    problem = problem_of(replace(data, weights=weights), method="nas")
    problem = replace(problem, members=3, division=division)
    path = replace(problem.template, members=3, bayesian_layers=0)
    network, log_odds = problem.network(path, torch.Generator()), np.array([-1.0, 0.0, 2.0])
    network.head.output_layer.weight.data.zero_()
    network.head.output_layer.bias.data[:, 0, 1] = torch.tensor(log_odds)
    scores = finalists.score(problem, Run(0, Silent()), network, path, problem.training.inputs)
    margins = (2 * y - 1) * log_odds[division.validates.argmax(0)]
    expected = np.log1p(np.exp(-margins / max(TEMPERATURES)))  # the labels are noise
    np.testing.assert_allclose(scores.nll, expected, rtol=1e-5)
    assert scores.means()[0] == pytest.approx(np.average(expected, weights=weights), rel=0.02)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dubito.errors.DubitoWarning")  # of what noise can teach
@pytest.mark.parametrize(
    ("method", "is_in_time", "judges"),
    [("nas", False, 200), ("auto", False, 200), ("nas", True, 29)],
)
def test_finalists_that_overfit_are_judged_on_every_row(method, is_in_time, judges, monkeypatch):
    rng, seen, score = np.random.default_rng(0), [], finalists.score
    X, y = pd.DataFrame(rng.normal(size=(200, 20))).add_prefix("x"), rng.integers(2, size=200)
    monkeypatch.setattr(finalists, "score", lambda *a: seen.append(score(*a)) or seen[-1])
    config = dubito.Config(epochs=15, widths=[1], bayesian_layers=1, warm_up=0.8)
    model = dubito.Classifier(method=method, config=config, random_state=0)
    model.fit(X, y, time=np.arange(200) if is_in_time else None)
    assert {len(each.nll) for each in seen} == {judges}
    assert model.architecture_.members == {"nas": 1, "auto": 5}[method]


def test_training_on_equation_4_makes_the_draws_disagree_on_outliers_alone(problem_of, labels):
    problem = problem_of(labels, method="nas")
    rows, path = problem.training, replace(problem.template, bayesian_layers=2)

    def far(batch, generator):
        return TableTensors(batch.numbers + 4, batch.codes)

    generator = torch.Generator().manual_seed(0)
    network, variances = problem.network(path, generator), []
    loss = TrainingLoss(kl_weight=0.1, outliers=far, outlier_weight=0.05, draws=4)
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(100):
        optimiser.zero_grad()
        loss(network, path, rows, len(rows), generator).backward()
        optimiser.step()
    for inputs in (rows.inputs, far(rows.inputs, generator)):
        draws = network(inputs, Sampling(generator, 50))[0, 0].softmax(-1)  # [draw, row, class]
        variances.append(draws.var(0).sum(1).mean().item())
    assert variances[0] < 0.1
    assert variances[1] > 0.3  # of at most 2/3


@pytest.mark.slow
def test_the_finalist_with_the_least_objective_is_served(make_table, monkeypatch):
    feeble = Architecture(layers=(Layer(16, "sigmoid"),) * 3, bayesian_layers=1)
    monkeypatch.setattr(Search, "best", lambda search: feeble)
    model = dubito.Regressor(method="nas", config=dubito.Config(epochs=10), random_state=0)
    results = model.fit(*make_table(300, 0)).search_results_
    tails = (Architecture(layers=(Layer(32),) * 3, bayesian_layers=n) for n in (1, 2, 3, 4))
    assert set(results["architecture"]) == {shape.summary() for shape in (feeble, *tails)}
    terms = results[["nll", "ordinary_term", "outlier_term", "cost_term"]]
    np.testing.assert_allclose(terms.sum(axis=1), results["objective"])
    assert (results["outlier_term"] < 0).all()
    assert (results["standard_error"] > 0).all()
    winner = results.loc[results["objective"].idxmin()]
    assert winner["chosen"]
    assert winner["architecture"] == model.architecture_.summary() != feeble.summary()
    assert not hasattr(model, "depth_posterior_")


@pytest.mark.slow
def test_of_a_useless_width_and_a_sufficient_one_the_search_takes_the_second(fit):
    X = np.random.default_rng(1).normal(size=(1000, 6))
    data = TrainingSet.prepare(X, np.abs(X).sum(1) > 4.7, target_type=Labels)
    settings = {"widths": [1 / 32, 2], "bayesian_layers": 1, "epochs": 15}
    assert fit(data, "nas", options={"seed": 1}, **settings).held_out_scores["accuracy"] > 0.8
