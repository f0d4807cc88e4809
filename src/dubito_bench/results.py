"""Finished runs: one line of JSON each, with its provenance, and the queries that reports make."""

import json
import math
import os
import platform
import re
import subprocess
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from dubito.arrays import Floats
from dubito.errors import DubitoWarning
from dubito_bench.suite import Figures, Run, Schedule

_SOURCE = Path(__file__).parents[1]


class NotRun(LookupError):
    """The results lack what was asked for."""


@dataclass(frozen=True, kw_only=True)
class Record:
    """A finished run, and where its figures come from."""

    name: str
    schedule: Schedule
    labels: dict[str, str]
    seed: int
    settings: dict[str, Any]
    commit: str | None
    hardware: str
    seconds: float
    figures: Figures

    def finishes(self, run: Run) -> bool:
        return self.name == run.name and self.settings == jsonable(run.settings)

    def append_to(self, path: Path) -> None:
        """In one write, so that several commands may add to a file at once."""
        line = json.dumps(asdict(self), allow_nan=False).encode() + b"\n"
        is_truncated = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
        with path.open("ab", buffering=0) as file:
            file.write(b"\n" * is_truncated + line)


@dataclass(frozen=True)
class Results:
    """The latest record of each run of one suite and schedule.

    Keywords select records by their labels, as in `results.mean("nll", method="auto")`.
    """

    schedule: Schedule
    records: tuple[Record, ...]

    @classmethod
    def read(cls, path: Path, schedule: Schedule) -> Self:
        latest = {record.name: record for record in _read(path) if record.schedule == schedule}
        return cls(schedule, tuple(sorted(latest.values(), key=lambda r: (r.seed, r.name))))

    def __len__(self) -> int:
        return len(self.records)

    def unfinished(self, runs: Iterable[Run]) -> list[Run]:
        by_name = {record.name: record for record in self.records}
        return [r for r in runs if r.name not in by_name or not by_name[r.name].finishes(r)]

    def where(self, **labels: str) -> Self:
        chosen = (record for record in self.records if labels.items() <= record.labels.items())
        return type(self)(self.schedule, tuple(chosen))

    def by(self, label: str, values: Iterable[str]) -> dict[str, Self]:
        """The records under each of these values of a label. A group may be empty."""
        return {value: self.where(**{label: value}) for value in values}

    def machines(self) -> str:
        """The processors' families and any GPU. The records have the rest."""
        details = r"\((R|TM)\)| Processor| (@|at) [\d.]+ ?GHz|, \d+ cores"
        return " and ".join(sorted({re.sub(details, "", r.hardware) for r in self.records}))

    def has(self, figure: str) -> bool:
        return any(record.figures.get(figure) is not None for record in self.records)

    def values(self, figure: str, /, **labels: str) -> list[Any]:
        """The figure in each record that has it, by seed. Raises `NotRun` if none does."""
        chosen = self.where(**labels)
        if not chosen.has(figure):
            raise NotRun(f"{figure} of {'/'.join(labels.values()) or 'any run'}")
        return [r.figures[figure] for r in chosen.records if r.figures.get(figure) is not None]

    def by_seed(self, figure: str, /, **labels: str) -> pd.Series:
        """So that the difference of two is paired."""
        seeds = [r.seed for r in self.where(**labels).records if r.figures.get(figure) is not None]
        return pd.Series(self.values(figure, **labels), seeds).groupby(level=0).mean()

    def mean(self, figure: str, /, **labels: str) -> float:
        return float(np.mean(self.values(figure, **labels)))

    def curve(self, figure: str, /, **labels: str) -> Floats:
        """The mean of a figure that is an array."""
        mean: Floats = np.array(self.values(figure, **labels), dtype=float).mean(axis=0)
        return mean

    def frame(self) -> pd.DataFrame:
        """A row for each record: its labels, seed, seconds and figures."""
        return pd.DataFrame(
            [r.labels | {"seed": r.seed, "seconds": r.seconds} | r.figures for r in self.records]
        )


def jsonable(value: Any) -> Any:
    """As it reads back from JSON: floats to five digits, and None for one that is not finite."""
    if isinstance(value, np.ndarray | np.generic):
        return jsonable(value.tolist())
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    if hasattr(value, "items"):
        return {str(name): jsonable(item) for name, item in value.items()}
    return value


def _read(path: Path) -> Iterator[Record]:
    lines = path.read_bytes().splitlines() if path.exists() else []
    for number, line in enumerate(lines, start=1):
        try:
            yield Record(**json.loads(line))
        except (ValueError, TypeError):
            warnings.warn(
                f"Line {number} of {path} is not a whole record, so its run counts as not done.",
                DubitoWarning,
                stacklevel=2,
            )


@cache  # a process keeps the code that it started with
def commit() -> str | None:
    """The checkout's commit, with `+` if the source differs from it. None outside a checkout."""
    if not _git("ls-files", "dubito/__init__.py"):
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
    command = ["git", "--no-optional-locks", "-C", str(_SOURCE), *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
