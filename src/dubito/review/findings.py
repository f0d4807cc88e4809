"""What a fit finds out while its rows are at hand: leaks, a baseline, and neglected classes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from typing import Self

import numpy as np
import pandas as pd

from dubito.arrays import Floats
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import listed
from dubito.predictive.classification import Classification
from dubito.predictive.domain import Domain
from dubito.runtime.model import Model

_KEY = "findings"
_LEAK_SHARE = 0.95  # of the target's variation, explained by one column alone
_FEWEST_LEAK_ROWS, _MOST_LEAK_ROWS = 30, 5000
_MOST_LEAK_WARNINGS = 5
_FEWEST_CLASS_ROWS = 10
_LOW_RECALL = 0.3


@dataclass(frozen=True)
class Findings:
    """Plain numbers that travel in a model's settings. They hold no row.

    Scores that depend on the positive class are kept for each class, under names such as `f1[0]`,
    since a report can choose that class later.
    """

    # The network's held-out scores are kept too, since calibrating again replaces the model's.
    network: dict[str, float] = field(default_factory=dict)
    baseline: dict[str, float] = field(default_factory=dict)
    leaks: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, positive: int | None = None) -> Self:
        """Those that the model carries, with F1 and AUROC for the class `positive`."""
        stored = cls(**model.settings.get(_KEY, {}))
        network, baseline = (_for_class(s, positive) for s in (stored.network, stored.baseline))
        return cls(network, baseline, stored.leaks)

    def attached_to(self, model: Model) -> Model:
        """The model, carrying these findings."""
        return replace(model, settings=model.settings | {_KEY: asdict(self)})


def _for_class(scores: dict[str, float], positive: int | None) -> dict[str, float]:
    keys = {name: name for name in scores if "[" not in name}
    if positive is not None:
        keys |= {name: f"{name}[{positive}]" for name in ("f1", "auroc")}
    return {name: scores[key] for name, key in keys.items() if key in scores}


def comparable_baseline(model: Model) -> dict[str, float]:
    """The baseline's scores, or none if the model has since been calibrated on other rows."""
    findings = Findings.of(model, model.positive)
    has_same_rows = findings.network.get("nll") == model.held_out_scores.get("nll")
    return findings.baseline if has_same_rows else {}


def find_leaks(data: TrainingSet) -> dict[str, float]:
    """The columns that give the target away, each with the share of its variation explained.

    Sort the rows by a column. If neighbours then agree on the target, the target is a function of
    that column, whatever its form: a threshold, a code, or a cell that is merely filled in.
    """
    # One row of each group, since copies of a row would agree by any column.
    rows = np.unique(data.groups, return_index=True)[1]
    # Shuffled, since ties would otherwise keep the order of a file that is sorted by its target.
    rows = np.random.default_rng(0).permutation(rows)[:_MOST_LEAK_ROWS]
    targets, table = data.targets[rows], data.inputs.table
    if table is None or len(rows) < _FEWEST_LEAK_ROWS or not np.ptp(targets):
        return {}
    # The distance of two labels is 0 or 1. That of two numbers is the squared gap of their ranks.
    if is_labels := isinstance(data.target, Labels):
        by_chance = 1 - ((np.bincount(targets) / len(rows)) ** 2).sum()
    else:
        targets = pd.Series(targets).rank().to_numpy()
        by_chance = 2 * targets.var()
    table, leaks = Domain().timeless(table.take(rows)) or table, dict[str, float]()  # no exposure
    names = table.layout.number_sources + table.layout.category_sources
    for name, column in zip(names, [*table.numbers.T, *table.codes.T], strict=True):
        steps = np.diff(targets[np.argsort(column, kind="stable")])
        share = float(1 - np.mean(steps != 0 if is_labels else steps**2) / by_chance)
        if share >= leaks.get(name, _LEAK_SHARE):
            leaks[name] = share
    return leaks


def leak_warnings(leaks: dict[str, float]) -> list[str]:
    """A sentence for each of the worst few."""
    return [
        f"Column {name!r} alone explains {leaks[name]:.0%} of the target's variation. If it is not "
        "known until the answer is, it gives the target away: leave it out."
        for name in sorted(leaks, key=leaks.__getitem__, reverse=True)[:_MOST_LEAK_WARNINGS]
    ]


def neglect_warnings(counts: Floats, classes: Sequence[object]) -> list[str]:
    """A warning, or none, of classes that are mostly missed because they are seldom predicted.

    `counts` [3, class] are the rows that have each class, that are given it, and both.
    """
    rows, called, found = counts.round().astype(int)
    is_neglected = (rows >= _FEWEST_CLASS_ROWS) & (found < _LOW_RECALL * rows) & (2 * called < rows)
    if not is_neglected.any():
        return []
    names = list(compress(classes, is_neglected))
    subject = f"label {names[0]!r} is" if len(names) == 1 else f"labels {listed(names)} are"
    return [
        f"The {subject} {'hardly ever' if called[is_neglected].any() else 'never'} predicted: "
        f"{found[is_neglected].sum():,} of {rows[is_neglected].sum():,} such rows are found. If "
        "missing one matters, give costs (--costs LABEL=COST), and keep each label's coverage "
        "with per_class (--per-class)."
    ]


def fit_warnings(model: Model) -> list[str]:
    """That the model awaits calibration, or that it neglects classes on its held-out rows."""
    if not model.is_calibrated:
        return [model.why_uncalibrated]
    if isinstance(task := model.task, Classification):
        return neglect_warnings(task.tallies.outcomes, task.classes.tolist())
    return []
