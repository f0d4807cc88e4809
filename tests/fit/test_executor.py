from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from multiprocessing import get_context
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.datasets import load_digits

from dubito.config import Config, FitOptions
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import DubitoWarning
from dubito.fit.pipeline import fit_model
from dubito.fit.run import Run
from dubito.fit.workers import run_each
from dubito.progress import Silent


@pytest.fixture(scope="module")
def digits():
    bunch = load_digits()
    return TrainingSet.prepare(bunch.images[:300] / 16, bunch.target[:300], target_type=Labels)


def ensemble(members):
    config = Config(members=members, epochs=3, widths=[0.25])
    return FitOptions(method="ensemble", config=config, seed=0, n_jobs=1)


@pytest.mark.slow
def test_another_process_trains_the_same_members_and_trials(digits, labels):
    trials = FitOptions(config=Config(epochs=2), seed=0, n_jobs=1)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        for data, options in ((digits, ensemble(2)), (labels, trials)):
            apart = fit_model(data, options, Silent(), executor=executor).model
            assert apart.network.graph == fit_model(data, options, Silent()).model.network.graph


@pytest.mark.slow
def test_a_member_answers_the_same_whatever_its_company(digits):
    two, three = (
        fit_model(digits, ensemble(members), Silent()).model.network.run(digits.inputs)[0].outputs
        for members in (2, 3)
    )
    np.testing.assert_allclose(three[:2], two, atol=1e-5)
    assert np.abs(two[0] - two[1]).max() > 0.01


def test_the_parts_of_a_helper_that_has_died_are_done_here(problem_of, labels):
    is_taken, is_ready = Event(), Future()
    is_ready.set_result(None)

    def submit(*_):
        is_taken.set()
        raise BrokenExecutor

    def part(problem, run, name, time_share):
        assert is_taken.wait(60)
        return name

    run = Run(0, Silent(), helpers=[(SimpleNamespace(submit=submit), is_ready)])
    assert run_each(problem_of(labels), run, dict.fromkeys("abc", part), 1.0) == [*"abc"]


def test_a_scheduler_that_is_given_no_work_gives_a_warning(fit, labels):
    client = SimpleNamespace(get_executor=lambda pure: object(), nthreads=lambda: {"worker": 1})
    with pytest.warns(DubitoWarning, match="'plain' had no independent parts"):
        fit(labels, "plain", options={"scheduler": client}, epochs=1)
