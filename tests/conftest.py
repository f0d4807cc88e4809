import os
from pathlib import Path

import pytest

# Test processes run side by side, and the networks here are too small to gain from threads.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
os.environ["DUBITO_CACHE"] = "off"  # a test leaves no features in the home folder


@pytest.fixture(scope="session", autouse=True)
def _no_wait_for_slow_spells():
    from dubito.runtime.latency import STOPWATCH  # after the threads are set

    STOPWATCH.has_watched = True


@pytest.fixture(scope="session")
def data_dir():
    """The public data sets. Without them a test skips, unless CI was given them."""
    folder = os.environ.get("DUBITO_DATA")
    if folder and Path(folder).is_dir():
        return Path(folder).resolve()
    reason = "needs the public data sets: set DUBITO_DATA to their folder (docs/development.md)"
    if os.environ.get("DUBITO_REQUIRE_DATA"):
        pytest.fail(reason)
    pytest.skip(reason)
