"""The time and memory that a piece of work takes in this process."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def peak_mb(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


@contextmanager
def metered() -> Iterator[dict[str, float]]:
    """Filled at the end of the block. Except on Linux, the peak counts earlier work too."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # forget this process's earlier peak
    cost: dict[str, float] = {}
    began, cpu_began = time.perf_counter(), time.process_time()
    yield cost
    cost["fit_minutes"] = (time.perf_counter() - began) / 60
    cost["cpu_minutes"] = (time.process_time() - cpu_began) / 60
    cost["peak_mb"] = peak_mb(resource.getrusage(resource.RUSAGE_SELF))
