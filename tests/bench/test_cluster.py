"""Real fits on a real Dask cluster on loopback, and in local processes, against a serial run."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from distributed import Client, LocalCluster

from dubito.errors import DubitoWarning, InputError
from dubito.fit.workers import cluster
from dubito_bench import image_scores
from dubito_bench.executors import SerialExecutor, local_processes
from dubito_bench.results import Results
from dubito_bench.running import Runner
from dubito_bench.suite import Run, Workspace
from dubito_bench.table_scores import regression_scores

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::dubito.errors.DubitoWarning"),  # of the few rows
]

BRIEF = {"method": "ensemble", "effort": "quick", "config": {"epochs": 2, "members": 2}}
TABLE_RUNS = [
    Run(regression_scores, {"on": "table"}, seed, {"table": "yacht", "fit": BRIEF})
    for seed in range(3)
]
IMAGE_RUN = Run(
    image_scores.all_scores,
    {"on": "images"},
    0,
    {"fit": {"dataset": "mnist", **BRIEF}},
)
COST = ("fit_minutes", "cpu_minutes", "peak_mb", "fit_commit")


def figures(executor, runs, data, folder):
    path, told = folder / "runs.jsonl", []
    assert (
        Runner(executor, Workspace(data, folder), "reduced", path, told.append).run(runs) == []
    ), told
    return {
        record.name: {name: value for name, value in record.figures.items() if name not in COST}
        for record in Results.read(path, "reduced").records
    }


@pytest.fixture(scope="module")
def serial(synthetic_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serial")
    found = figures(SerialExecutor(), [*TABLE_RUNS, IMAGE_RUN], synthetic_data, folder)
    assert found["table/0"] != found["table/1"]
    return found


def on_loopback(workers):
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


@pytest.fixture(scope="module")
def client():
    with on_loopback(2) as workers, Client(workers, set_as_default=False) as client:
        yield client


def test_a_cluster_gives_the_serial_results(client, serial, synthetic_data, tmp_path):
    with cluster(client.scheduler.address) as executor:
        assert figures(executor, [*TABLE_RUNS, IMAGE_RUN], synthetic_data, tmp_path) == serial


def test_so_it_does_when_a_worker_is_killed_in_a_run(client, serial, synthetic_data, tmp_path):
    def stalls_once(workspace, seed, **settings):
        with suppress(FileExistsError):
            (workspace.work / "victim").symlink_to(str(os.getpid()))
            time.sleep(600)
        return regression_scores(workspace, seed, **settings)

    runs = [Run(stalls_once, run.labels, run.seed, run.settings) for run in TABLE_RUNS]
    workers, victim = client.run(os.getpid).values(), tmp_path / "victim"
    with cluster(client.scheduler.address) as executor, ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(figures, executor, runs, synthetic_data, tmp_path)
        while not victim.is_symlink() and not outcome.done():
            time.sleep(0.01)
        (pid,) = (pid for pid in workers if str(pid) == victim.readlink().name)
        os.kill(pid, signal.SIGKILL)
        assert outcome.result() == {run.name: serial[run.name] for run in runs}


def test_local_processes_have_one_thread_and_give_the_serial_results(
    serial, synthetic_data, tmp_path, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    with local_processes(1) as executor:
        assert executor.submit(os.getenv, "OMP_NUM_THREADS").result() == "1"
        assert figures(executor, [*TABLE_RUNS, IMAGE_RUN], synthetic_data, tmp_path) == serial


def test_local_processes_end_when_their_command_is_killed():
    script = """
import os
from dubito_bench.executors import local_processes
workers = local_processes(1)
print(workers.submit(os.getpid).result(), flush=True)
os._exit(0)
"""
    # The worker holds the same pipe, so this returns only once the worker has gone too.
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert ended.stdout.strip().isdigit()


def test_an_address_that_is_none_is_refused():
    with (
        pytest.raises(InputError, match="No Dask scheduler answers"),
        cluster("nonsense://127.0.0.1:1"),
    ):
        pass


def test_a_cluster_without_workers_says_that_it_will_wait():
    with (
        on_loopback(0) as empty,
        pytest.warns(DubitoWarning, match="no workers yet"),
        cluster(empty.scheduler_address),
    ):
        pass
