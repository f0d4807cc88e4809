"""Signals, full disks and the network, each in a process of its own."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="uses /dev, /proc"),
]

DUBITO = [sys.executable, "-m", "dubito"]


def test_sigterm_leaves_no_half_written_file(classifier, tmp_path):
    command = [*DUBITO, "predict", classifier, "-", "-o", tmp_path / "answers.csv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        while process.poll() is None and not list(tmp_path.glob(".*.part/*")):
            time.sleep(0.05)
        process.terminate()
        assert process.wait() == 143
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_one_line_that_names_the_file(run, classifier, new_loans):
    with Path("/dev/full").open("w") as full:
        ended = subprocess.run(
            [*DUBITO, "show", classifier], stdout=full, stderr=subprocess.PIPE, check=False
        )
    assert ended.returncode == 1
    assert ended.stderr == b"Error: standard output: No space left on device.\n"
    outcome = run("predict", classifier, new_loans, "-o", "/dev/full")
    assert (outcome.status, outcome.err) == (1, "Error: /dev/full: No space left on device.\n")


def test_onnx_runtime_starts_no_telemetry_thread(classifier):
    program = (
        "import os, sys, dubito, pandas, pyarrow\n"
        "before = len(os.listdir('/proc/self/task'))\n"
        "from dubito.runtime.file import load_model; load_model(sys.argv[1])\n"
        "print(len(os.listdir('/proc/self/task')) - before)"
    )
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", program, classifier]
    assert subprocess.check_output(command, env=environment | {"OMP_NUM_THREADS": "1"}) == b"0\n"


def test_the_users_own_choice_of_telemetry_stands():
    program = "import os, dubito; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"0\n"
