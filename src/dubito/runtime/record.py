"""What a fit remembers of its own course, for `show` and the report. It holds no row."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import pandas as pd

from dubito.data.features import Trial


@dataclass(frozen=True)
class SearchPoint:
    """The search after one update of the controller; means over the paths that it sampled."""

    progress: float  # 0 to 1
    nll: float  # on validation rows, in the network's units
    ordinary_variance: float
    outlier_variance: float
    entropy: float  # of the controller, as a share of a uniform choice's


@dataclass(frozen=True)
class Finalist:
    """A network that the search could have chosen."""

    nll: float  # on validation rows, in the network's units
    multiply_adds: int  # for one row
    latency_ms: float | None  # as expected for one row; only under `max_latency_ms`
    architecture: str | None = None  # in one line
    divergence: float | None = None  # of a student from its teacher, whose NLL it adds to
    # The other terms of the objective of `nas`, as they are added to the NLL.
    ordinary_term: float | None = None  # alpha times the variance on the validation rows
    outlier_term: float | None = None  # minus gamma times that on outliers
    cost_term: float | None = None  # 0 for the cheapest finalist
    objective: float | None = None
    standard_error: float | None = None  # of the objective
    alpha: float | None = None  # as it was set, or balanced among the finalists
    gamma: float | None = None


@dataclass(frozen=True)
class TeacherPart:
    """A model that the teacher's blend could draw on."""

    name: str
    nll: float | None  # out of fold, in the network's units; trees give a number no likelihood
    share: float


@dataclass(frozen=True)
class OutlierHistogram:
    """One encoded number in the training rows and in the VAE's outliers."""

    column: str
    edges: Sequence[float]  # in the scaled units of `EncodedTable.numbers`
    ordinary: Sequence[float]  # share of rows in each bin
    outliers: Sequence[float]


@dataclass(frozen=True, kw_only=True)
class FitRecord:
    """The settings and the course of one fit. Parts that a method lacks are empty."""

    method: str
    effort: str
    seed: int
    rows: int
    repeated_rows: int
    search: tuple[SearchPoint, ...] = ()
    finalists: tuple[Finalist, ...] = ()  # the chosen one first
    teacher: tuple[TeacherPart, ...] = ()
    depth_posterior: tuple[float, ...] = ()  # q(depth) from depth 0, before pruning
    outliers: tuple[OutlierHistogram, ...] = ()
    outlier_pictures: tuple[str, ...] = ()  # the VAE's outliers among images, as base64 PNGs
    augmentations: tuple[str, ...] = ()
    pretrained: str | None = None  # "network" or "backbone", if that may have seen the rows
    notes: tuple[str, ...] = ()  # such as a plan cut short by `time_limit`


def search_results(record: FitRecord, backbones: Sequence[Trial] = ()) -> pd.DataFrame:
    """A row for each network that could be served, each part of the teacher and each backbone."""
    rows = [
        {"role": "network" if finalist.divergence is None else "student", "chosen": i == 0}
        | asdict(finalist)
        for i, finalist in enumerate(record.finalists)
    ]
    rows += [
        {"role": "teacher", "chosen": False, "architecture": part.name} | asdict(part)
        for part in record.teacher
    ]
    rows += [
        {"role": "backbone", "chosen": i == 0, "architecture": str(trial)} | asdict(trial)
        for i, trial in enumerate(backbones)
    ]
    numbers = ("nll", "divergence", "multiply_adds", "latency_ms", "share", "auroc")
    terms = ("ordinary_term", "outlier_term", "cost_term", "objective", "standard_error")
    types = {"role": object, "architecture": object, "chosen": bool}
    types |= dict.fromkeys((*numbers, *terms, "alpha", "gamma"), float)
    return pd.DataFrame(rows, columns=list(types)).astype(types)
