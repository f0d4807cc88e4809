"""A made-up clock stands in for the machine: no test here depends on real time."""

from collections import defaultdict, deque
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

from dubito import Classifier
from dubito.architecture import Architecture, Layer
from dubito.config import METHODS
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import DubitoWarning, InputError
from dubito.fit.budget import Budget, ladder, multiply_adds
from dubito.fit.pipeline import untrained_model
from dubito.fit.trials import MADE_SMALLER, finalist
from dubito.methods.nas import finalists
from dubito.progress import Silent
from dubito.runtime.latency import STOPWATCH
from dubito.runtime.model import Model
from dubito_bench.internals import plan


def made_up_ms(model):
    return 1 + multiply_adds(model.architecture, (1, 1, 6), outputs=3) / 1000


@pytest.fixture
def clock(monkeypatch):
    """Sets how many times slower a trained model is than the cost model could know."""

    def set_to(surprise=1.0):
        def latency_ms(model):
            return made_up_ms(model) * (surprise if model.record.method else 1)

        monkeypatch.setattr(Model, "latency_ms", latency_ms)

    set_to()
    monkeypatch.setattr(STOPWATCH, "paces", deque([1e-4]))
    return set_to


def test_a_budget_follows_the_timings_and_filters_a_space():
    space = [Architecture(layers=(Layer(width),)) for width in (16, 24, 64, 128)]
    budget = Budget(4.0, lambda shape: shape.layers[0].width, [8, 32, 64], [1.0, 4.0, 8.0])
    assert [*map(budget.expected_ms, space)] == pytest.approx([2, 3, 8, 16])
    assert budget.filtered(space) == space[:2]
    assert budget.filtered(space[2:]) == [space[1]]  # the cheapest, made small enough
    assert budget.corrected(space[1], 4.5).filtered(space) == space[:1]
    assert Budget().filtered(space) == space


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["table", pytest.param("images", marks=pytest.mark.slow)])
def test_the_ladder_only_descends_and_its_last_rung_still_answers(make_table, method, kind):
    pixels = np.random.default_rng(0).integers(256, size=(30, 12, 12, 3), dtype=np.uint8)
    X, shape = (make_table(30, 0)[0], (1, 1, 6)) if kind == "table" else (pixels, (12, 12, 3))
    problem = plan(Classifier(method=method), X, np.arange(30) % 3)
    rungs = list(ladder(max(problem.servable, key=problem.cost)))
    costs = [multiply_adds(rung, shape) for rung in rungs]
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] < costs[0] / 5

    least = untrained_model(rungs[-1], problem)
    if method in ("auto", "dun", "ensemble", "bayes", "dropout"):
        assert len(least.network.component_weights) > 1


def test_the_cost_model_counts_repeated_values_and_the_ladder_drops_them(problem_of):
    days = np.arange(800)[:, None] % 40
    problem = problem_of(TrainingSet.prepare(days, days[:, 0] % 2, target_type=Labels))
    student = Architecture(layers=(Layer(32),), bayesian_layers=1)
    repeating = replace(student, repeats=True)
    added = problem.cost(repeating) - problem.cost(student)
    assert added == 32 * len(problem.repeated_values) > 0
    assert not [*ladder(repeating)][-1].repeats


def test_an_impossible_budget_is_refused_before_any_training(fit, labels, clock):
    class NoWork(Silent):
        def update(self, stage, done):
            raise AssertionError(stage)

    with pytest.raises(InputError, match=r"takes 1\.2 ms for one row\. Allow 1\.41"):
        fit(labels, "plain", progress=NoWork(), options={"max_latency_ms": 0.5})


def test_a_budget_that_only_slow_spells_break_gives_a_warning_and_no_refusal(
    fit, labels, clock, monkeypatch
):
    monkeypatch.setattr(STOPWATCH, "paces", deque([1e-4, 2e-4, 2e-4]))
    with pytest.warns(DubitoWarning, match="Allow 1.41 or more") as told:
        model = fit(labels, "plain", options={"max_latency_ms": 1}, epochs=1)
    assert len(told) == 2  # before the training, and after it
    assert {layer.width for layer in model.architecture.hidden} == {8}


def test_a_loose_budget_changes_nothing(fit, labels, clock):
    loose = fit(labels, "plain", options={"max_latency_ms": 100}, epochs=2)
    assert loose.network.graph == fit(labels, "plain", epochs=2).network.graph


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "nas", "ensemble"])
def test_a_tight_budget_is_met_at_the_first_attempt(fit, labels, clock, method):
    assert made_up_ms(fit(labels, method, epochs=1, widths=[1.0])) > 3
    model = fit(labels, method, options={"max_latency_ms": 3}, epochs=2)
    assert made_up_ms(model) <= 3
    assert not any("cheaper" in note for note in model.record.notes)
    assert all(finalist.latency_ms > 1 for finalist in model.record.finalists)
    assert bool(model.record.finalists) == (method != "ensemble")


def test_the_margin_is_a_share_of_the_whole_limit_even_where_most_of_it_is_fixed(
    fit, labels, monkeypatch
):
    monkeypatch.setattr(Model, "latency_ms", lambda model: 9 + made_up_ms(model))
    assert fit(labels, "plain", epochs=1).latency_ms() > 0.85 * 13.5
    model = fit(labels, "plain", options={"max_latency_ms": 13.5}, epochs=1)
    assert model.latency_ms() <= 0.85 * 13.5


def test_the_limit_holds_in_the_slow_spells_of_a_machine(fit, labels, monkeypatch):
    paces = defaultdict(lambda: cycle([1, 1, 2]))
    monkeypatch.setattr(Model, "latency_ms", lambda m: made_up_ms(m) * next(paces[m.architecture]))
    model = fit(labels, "plain", options={"max_latency_ms": 5}, epochs=1)
    assert 2 * made_up_ms(model) <= 5


def test_a_model_that_proves_slow_is_replaced_and_a_resumed_fit_decides_alike(
    fit, labels, clock, tmp_path
):
    clock(surprise=2)
    options = {"max_latency_ms": 5, "checkpoint_dir": tmp_path}
    model = fit(labels, "plain", options=options, epochs=2)
    assert model.latency_ms() <= 5
    assert any("so a cheaper one was trained" in note for note in model.record.notes)
    clock(surprise=1)
    assert fit(labels, "plain", options=options, epochs=2).network.graph == model.network.graph


def test_a_budget_that_stays_unmet_gives_a_warning_and_still_a_model(fit, labels, clock):
    clock(surprise=100)
    with pytest.warns(DubitoWarning, match="over max_latency_ms=5"):
        model = fit(labels, "plain", options={"max_latency_ms": 5}, epochs=2)
    assert {layer.width for layer in model.architecture.hidden} == {8}
    assert "over max_latency_ms" in model.record.notes[-1]


def test_the_timed_row_passes_through_the_whole_of_assess(fit, make_table, monkeypatch):
    X, y = make_table(200, 0)
    X["day"] = np.datetime64("2020-01-01") + np.arange(200) % 40
    model = fit(TrainingSet.prepare(X, y > 0, target_type=Labels), "plain", epochs=1)
    answers, assess = [], Model.assess
    monkeypatch.setattr(Model, "assess", lambda *a, **k: answers.append(assess(*a, **k)))
    model.latency_ms()
    assert len(answers) > 3
    assert answers[-1]["decision"].tolist() != ["unfamiliar"]
    assert len(answers[-1]) == 1


def test_a_column_of_small_percentages_can_be_timed(fit, make_table):
    X, y = make_table(200, 0)
    X["rate"] = [f"{value:.1f}%" for value in 0.5 + 4 * np.linspace(-1, 1, 200)]
    assert (
        fit(TrainingSet.prepare(X, y > 0, target_type=Labels), "plain", epochs=1).latency_ms() > 0
    )


def test_a_large_fixed_cost_does_not_shrink_a_network_that_fits(fit, labels, monkeypatch):
    monkeypatch.setattr(Model, "latency_ms", lambda model: 100 + made_up_ms(model))
    model = fit(labels, "plain", options={"max_latency_ms": 110}, epochs=1)
    assert {layer.width for layer in model.architecture.hidden} == {32}


@pytest.mark.slow
@pytest.mark.parametrize("kept", [True, False])
def test_a_search_says_made_smaller_only_of_its_winner(fit, labels, monkeypatch, kept):
    def largest_allowed(budget, top):
        is_cut = top.bayesian_layers > 1 or not kept
        return list(ladder(top))[-1] if is_cut else top

    def by_tail(problem, run, shapes, scores):
        objectives = (shape.bayesian_layers for shape in shapes)
        return [replace(finalist(problem, run, shapes[0], 0.0), objective=x) for x in objectives]

    monkeypatch.setattr(Budget, "largest_allowed", largest_allowed)
    monkeypatch.setattr(finalists, "_rows", by_tail)
    assert (MADE_SMALLER in fit(labels, "nas", epochs=1).record.notes) != kept


def test_the_advice_of_a_refusal_can_be_followed_in_the_same_folder(fit, labels, clock, tmp_path):
    with pytest.raises(InputError, match="Allow"):
        fit(labels, "plain", options={"max_latency_ms": 0.5, "checkpoint_dir": tmp_path})
    model = fit(
        labels, "plain", options={"max_latency_ms": 2, "checkpoint_dir": tmp_path}, epochs=1
    )
    assert "made smaller" in model.record.notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "dun"])
def test_a_network_may_have_no_blocks(fit, labels, method):
    assert fit(labels, method, max_depth=0, epochs=1).architecture.depth == 0


def test_auto_serves_a_student_when_its_teacher_proves_slow(fit, labels, monkeypatch):
    monkeypatch.setattr("dubito.methods.auto.student._SELECTION_BIAS", -np.inf)  # teacher wins
    monkeypatch.setattr(Model, "latency_ms", lambda m: made_up_ms(m) * m.architecture.members**3)
    model = fit(labels, "auto", options={"max_latency_ms": 20}, epochs=1, members=2, widths=[0.5])
    assert any("so a cheaper one was trained" in note for note in model.record.notes)
    assert model.architecture.members == 1
