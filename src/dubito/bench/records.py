"""One line of JSON for each finished run, so that a benchmark resumes where it stopped."""

import json
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Records:
    """The runs of one suite. Several processes may add to it at once."""

    path: Path

    def rows(self) -> list[dict[str, Any]]:
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [json.loads(line) for line in lines]

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows())

    def once(self, measure: Callable[[], dict[str, float]], /, **key: str | int) -> None:
        """Record the figures of `measure`, unless a run with this key is there."""
        if any(key.items() <= row.items() for row in self.rows()):
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        commit, began = _commit(), time.perf_counter()
        figures = {name: float(f"{value:.5g}") for name, value in measure().items()}
        row = key | {"seconds": round(time.perf_counter() - began, 1)} | figures
        with self.path.open("a") as file:
            file.write(json.dumps(row | {"commit": commit}) + "\n")
        print(json.dumps(row), flush=True)


def _commit() -> str | None:
    """The checkout's commit, if the package runs from one."""
    command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--short", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
