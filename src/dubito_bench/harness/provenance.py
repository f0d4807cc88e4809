"""The code and the machine behind a figure."""

import os
import platform
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[2] / "dubito"


@cache  # a process keeps the code that it started with
def commit() -> str | None:
    """The checkout's commit, with `+` if the package differs from it. None outside a checkout."""
    if not _git("ls-files", "__init__.py"):
        return None
    return _git("rev-parse", "--short", "HEAD") + "+" * bool(_git("status", "--porcelain", "."))


def hardware() -> str:
    """The processor and its cores, and the GPU if this process has used one."""
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parts = [named[1] if named else platform.machine(), f"{cores} cores"]
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        parts.append(torch.cuda.get_device_name())
    return ", ".join(parts)


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(_PACKAGE), *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
