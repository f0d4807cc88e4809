"""Work under a time limit, on a clock that only that work moves."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier

from dubito.data.targets import Quantity
from dubito.data.training import TrainingSet
from dubito.fit import pipeline, workers
from dubito.fit import run as runner
from dubito.fit.checkpoints import Checkpoints
from dubito.fit.run import Run
from dubito.fit.trials import train
from dubito.methods.auto.experts import fit_expert
from dubito.progress import Silent


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    def charge(kind, name, seconds=1.0):
        def charged(*given, work=getattr(kind, name), **named):  # noqa: B008
            clock.now += seconds
            return work(*given, **named)

        monkeypatch.setattr(kind, name, charged)

    clock.charge = charge
    for module in runner, workers, pipeline:
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_an_expert_that_runs_out_of_time_is_given_up(problem_of, labels, clock):
    clock.charge(RandomForestClassifier, "fit")
    run = Run(0, Silent(), name="pruned trees", deadline=1.5)
    assert fit_expert(replace(problem_of(labels), members=5), run) is None
    assert clock.now == 2
    assert "time_limit" in run.notes[0]


@pytest.mark.parametrize(("first_limit", "second_limit", "done"), [(2, 99, 2), (99, 2, 5)])
def test_unsaved_work_goes_as_far_in_a_resumed_fit_as_it_first_did(
    clock, tmp_path, first_limit, second_limit, done
):
    def work():
        for piece in itertools.count():
            clock.now += 1
            yield piece

    for limit in first_limit, second_limit:
        run = Run(0, Silent(), Checkpoints(tmp_path, 0), deadline=clock.now + limit - 0.5)
        assert run.in_time(work(), 5) == list(range(done))
        assert bool(run.notes) == (done < 5)


def test_parts_make_up_for_the_time_that_an_earlier_one_overspent(clock):
    def part(run):
        clock.now = 30 if run.name == "slow" else run.deadline
        return clock.now

    parts = dict.fromkeys(["slow", "second", "third"], part)
    assert workers.run_each(Run(0, Silent(), deadline=50), parts) == pytest.approx([30, 40, 50])


@pytest.mark.parametrize(("time_limit", "is_tried"), [(2, False), (100, True)])
def test_the_choice_of_a_likelihood_gives_way_to_the_clock(
    fit, make_table, clock, monkeypatch, time_limit, is_tried
):
    monkeypatch.setattr(pipeline, "_finishing_seconds", lambda _: 0.0)
    clock.charge(ExtraTreesRegressor, "fit")
    X, y = make_table(400, 0)
    data = TrainingSet.prepare(X, np.maximum(y, 0) ** 2, target_type=Quantity)
    model = fit(data, "plain", options={"time_limit": time_limit}, epochs=1)
    assert ("histogram" in model.task.likelihood) == is_tried


def test_a_busy_core_keeps_more_time_for_calibration(problem_of, labels, clock):
    def kept(slowdown):
        clock.now, clock.thread_time = 0.0, lambda: clock.now / slowdown
        clock.charge(clock, "thread_time", 0.001)
        return pipeline._finishing_seconds(problem_of(labels, time_limit=60))

    assert kept(3) == pytest.approx(3 * kept(1), rel=0.05)


@pytest.fixture
def ticks(monkeypatch):
    """Each reading, so each step, takes a tenth of a second."""
    clock = itertools.count(step=0.1)
    monkeypatch.setattr(runner.time, "monotonic", lambda: next(clock))
    return clock


@pytest.mark.parametrize(("method", "limit"), [("plain", 15), ("auto", 19), ("auto", 80)])
def test_less_time_makes_the_same_method_smaller(fit, values, make_table, ticks, method, limit):
    model = fit(values, method, options={"time_limit": limit, "effort": "thorough"})
    assert 0.5 * limit < next(ticks) < limit + 1
    assert any("time_limit" in note for note in model.record.notes)
    assert bool(model.record.teacher) == (method == "auto")
    X, y = make_table(500, 1)
    lower, upper = model.interval(X).T
    assert np.mean((lower < y) & (y < upper)) > 0.8
    assert -model.log_likelihood(X, y).mean() < 1.5


@pytest.mark.parametrize("method", ["auto", "nas"])
def test_a_limit_that_has_passed_still_gives_a_model(fit, values, make_table, ticks, method):
    model = fit(values, method, options={"time_limit": 0.01})
    assert any("time_limit" in note for note in model.record.notes)
    assert (model.assess(make_table(5, 1)[0])["epistemic_std"] > 0).all()


def test_a_stage_that_the_clock_cuts_short_has_not_overfitted(problem_of, values, ticks):
    problem = problem_of(values, method="plain")
    trial = train(problem, problem.candidate(problem.template), Run(0, Silent(), deadline=4))
    assert trial.useful_steps == np.inf
