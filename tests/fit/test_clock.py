"""Long work under a time limit, on a clock that only that work moves."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.ensemble._hist_gradient_boosting.grower import TreeGrower
from sklearn.linear_model import LogisticRegression
from sklearn.tree import ExtraTreeClassifier

from dubito.architecture import Architecture
from dubito.data.targets import Labels, Quantity
from dubito.data.training import TrainingSet
from dubito.fit import pipeline, workers
from dubito.fit import run as runner
from dubito.fit.checkpoints import Checkpoints
from dubito.fit.run import Run
from dubito.methods import starts
from dubito.methods.auto import trees
from dubito.progress import Silent


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    def charge(kind, name, seconds=lambda *given: 1.0):
        def charged(*given, work=getattr(kind, name), **named):  # noqa: B008
            clock.now += seconds(*given)
            return work(*given, **named)

        monkeypatch.setattr(kind, name, charged)

    clock.charge = charge
    for module in runner, workers, pipeline:
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def folds(problem_of, make_table):
    X, y = make_table(2_000, 0)
    data = TrainingSet.prepare(X, y > 0, target_type=Labels)
    return replace(problem_of(data, time_limit=60), members=4, by_folds=True)


@pytest.mark.parametrize("name", ["boosted trees", "extra trees"])
def test_a_forest_that_falls_behind_gives_up_within_its_first_fold(folds, clock, name):
    clock.charge(TreeGrower, "grow")
    clock.charge(ExtraTreeClassifier, "_fit")
    run = Run(0, Silent(), deadline=40)
    assert trees.grow(folds, run, name, 0.5) is None
    assert 0 < clock.now <= 10
    assert run.is_shortened


def test_a_time_limit_that_is_not_reached_changes_no_tree(folds, clock):
    unlimited = replace(folds, options=replace(folds.options, time_limit=None))
    first, second = (
        trees.grow(problem, Run(0, Silent(), deadline=end), "extra trees", 1)(folds.training.inputs)
        for problem, end in ((folds, 60), (unlimited, np.inf))
    )
    assert first.equal(second)


@pytest.mark.parametrize(("first_limit", "second_limit", "result"), [(3, 9, None), (9, 3, "done")])
def test_a_resumed_fit_has_the_work_that_it_first_had(
    clock, tmp_path, first_limit, second_limit, result
):
    def work():
        clock.now += 5
        runner.check_clock()
        return "done"

    for limit in first_limit, second_limit:
        run = Run(0, Silent(), Checkpoints(tmp_path, 0), deadline=clock.now + limit)
        assert run.if_in_time("trees", work, 1.0) == result
        assert run.is_shortened == (result is None)


@pytest.mark.parametrize("start", [starts.linear, starts.screened])
def test_a_late_head_start_takes_few_rows(folds, clock, start):
    for kind in LogisticRegression, ExtraTreesRegressor:
        clock.charge(kind, "fit", lambda model, X, *_: len(X) / 1_000)
    run, shape = Run(0, Silent()), Architecture(family="joint", stream_width=1, members=4)
    start(folds, shape, run.generator("start"))
    whole, clock.now = clock.now, 0.0
    with run.allowing(1.0):
        start(folds, shape, run.generator("start"))
    assert clock.now < whole / 2
    assert run.is_shortened


def test_parts_make_up_for_the_time_that_an_earlier_one_overspent(folds, clock):
    def part(problem, run, name, time_share):
        clock.now = 30 if name == "slow" else run.deadline_of(time_share)
        return clock.now

    parts = dict.fromkeys(["slow", "second", "third"], part)
    ends = workers.run_each(folds, Run(0, Silent(), deadline=100), parts, 0.5)
    assert ends == pytest.approx([30, 40, 50])


@pytest.mark.parametrize(("time_limit", "is_tried"), [(2, False), (100, True)])
def test_the_choice_of_a_likelihood_gives_way_to_the_clock(
    fit, make_table, clock, monkeypatch, time_limit, is_tried
):
    monkeypatch.setattr(pipeline, "_set_deadline", lambda *_: None)
    clock.charge(ExtraTreesRegressor, "fit")
    X, y = make_table(400, 0)
    data = TrainingSet.prepare(X, np.maximum(y, 0) ** 2, target_type=Quantity)
    model = fit(data, "plain", options={"time_limit": time_limit}, epochs=1)
    assert clock.now == (3 if is_tried else 1)
    assert ("histogram" in model.task.likelihood) == is_tried


def test_a_busy_core_keeps_more_time_for_calibration(folds, clock):
    def kept(slowdown):
        clock.now, clock.thread_time = 0.0, lambda: clock.now / slowdown
        clock.charge(clock, "thread_time", lambda: 0.001)
        pipeline._set_deadline(run := Run(0, Silent()), folds, 0.0, 60)
        return 60 - run.deadline

    assert kept(3) == pytest.approx(3 * kept(1), rel=0.05)
