import os
import signal
import subprocess
import sys
from concurrent.futures import BrokenExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import dubito
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import DubitoWarning
from dubito.fit import workers
from dubito.fit.run import Run
from dubito.fit.workers import cluster, run_each, torch_settings
from dubito.progress import Silent

SMALL = {"epochs": 2, "members": 2, "widths": [0.25]}


@pytest.fixture(scope="module")
def digits():
    bunch = load_digits()
    return TrainingSet.prepare(bunch.images[:300] / 16, bunch.target[:300], target_type=Labels)


@pytest.mark.slow
def test_a_seed_gives_one_model_on_any_number_of_cores(fit, labels, monkeypatch):
    monkeypatch.setattr("dubito.fit.pipeline._STEPS_TO_SHARE", 0)
    pools = Mock(wraps=workers.ProcessPoolExecutor)
    monkeypatch.setattr(workers, "ProcessPoolExecutor", pools)
    one, two = (fit(labels, "auto", options={"n_jobs": cores}, **SMALL) for cores in (1, 2))
    pools.assert_called_once()
    assert one.network.graph == two.network.graph


@pytest.mark.slow
def test_a_cluster_gives_the_same_model(fit, labels, digits):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, **local) as farm, farm.get_client() as client:
        for data, method, scheduler in (
            (labels, "auto", farm.scheduler_address),
            (digits, "ensemble", client),
        ):
            with distributed.get_task_stream(client) as tasks:
                shared = fit(data, method, options={"scheduler": scheduler}, **SMALL)
            assert len(tasks.data) >= 2
            assert shared.network.graph == fit(data, method, **SMALL).network.graph


def test_a_scheduler_must_be_an_address_or_a_client(make_table):
    with pytest.raises(dubito.InputError, match="a Dask address or client"):
        dubito.Regressor(scheduler=8786).fit(*make_table(50, 0))


def test_a_member_answers_the_same_whatever_its_company(fit, digits):
    two, three = (
        fit(digits, "ensemble", **SMALL | {"members": count}).network.run(digits.inputs)[0].outputs
        for count in (2, 3)
    )
    np.testing.assert_allclose(three[:2], two, atol=1e-5)
    assert np.abs(two[0] - two[1]).max() > 0.01


def test_the_parts_of_a_worker_that_has_died_are_done_here():
    answers = [Mock(**{"result.return_value": ("there", ["a note"])})]
    answers += 2 * [Mock(**{"result.side_effect": BrokenExecutor})]
    run = Run(0, Silent(), executor=Mock(**{"submit.side_effect": answers}))
    assert run_each(run, dict.fromkeys("abc", lambda part: part.name)) == ["there", "b", "c"]
    assert run.notes == ["a note"]


HOLDING_A_WORKER = """
import os, time
from dubito.fit.run import Run
from dubito.fit.workers import on_every_core
from dubito.progress import Silent
with on_every_core(Run(0, Silent()), 2) as run:
    worker = run.executor.submit(os.getpid).result()
    run.executor.submit(time.sleep, 600)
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
    client = SimpleNamespace(get_executor=lambda pure: Mock(), nthreads=lambda: {"worker": 1})
    with pytest.warns(DubitoWarning, match="'plain' has no independent parts"):
        fit(labels, "plain", options={"scheduler": client}, epochs=1)
