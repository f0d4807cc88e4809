import os
import signal
import subprocess
import sys
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from multiprocessing import get_context
from threading import Event
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from dubito.cluster import cluster
from dubito.config import Config, FitOptions
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import DubitoWarning
from dubito.fit.devices import torch_settings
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


HOLDING_A_WORKER = """
import os, time
from dubito.fit.run import Run
from dubito.fit.workers import on_every_core
from dubito.progress import Silent
with on_every_core(run := Run(0, Silent(), cores=2), "dubito"):
    (pool, _), = run.helpers
    worker = pool.submit(os.getpid).result()
    pool.submit(time.sleep, 600)
    print(worker, flush=True)
    time.sleep(600)
"""


@pytest.mark.slow
def test_workers_end_when_the_fit_is_killed():
    command = [sys.executable, "-c", HOLDING_A_WORKER]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as fit:
        worker = int(fit.stdout.readline())
        fit.kill()
        try:
            fit.communicate(timeout=60)  # until no process is left that shares its output
        except subprocess.TimeoutExpired:
            os.kill(worker, signal.SIGTERM)
            pytest.fail("The worker lived on.")


def test_a_fit_that_breaks_leaves_no_work_on_its_callers_cluster():
    executor = Mock()
    client = SimpleNamespace(nthreads=lambda: {"a": 1}, get_executor=lambda pure: executor)
    with pytest.raises(KeyboardInterrupt), cluster(client):
        raise KeyboardInterrupt
    executor.shutdown.assert_called_once_with(wait=False)


def test_a_fit_keeps_within_a_containers_quota(monkeypatch):
    with torch_settings(torch.device("cpu"), 8):
        monkeypatch.setattr("joblib.cpu_count", lambda: 2)
        with torch_settings(torch.device("cpu"), None):
            assert torch.get_num_threads() == 2


def test_a_scheduler_that_is_given_no_work_gives_a_warning(fit, labels):
    client = SimpleNamespace(get_executor=lambda pure: object(), nthreads=lambda: {"worker": 1})
    with pytest.warns(DubitoWarning, match="'plain' had no independent parts"):
        fit(labels, "plain", options={"scheduler": client}, epochs=1)
