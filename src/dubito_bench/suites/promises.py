"""Each promise of the product, as a simulation, over every route to a model.

A fit gives each promise a `Rate`: what it did on new rows, what it promised, and the least variance
that such a rate can have from one fit to the next.
"""

import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dubito import Classifier, DubitoWarning, Regressor
from dubito.arrays import Array, Floats, Ints
from dubito_bench.leaks import ends_at_targets, is_beyond_chance, rows_in_file
from dubito_bench.report import NOT_RUN, cell, paragraphs, table
from dubito_bench.results import Results
from dubito_bench.routes import GROUP_SIZE, ROUTES, ROWS, TASKS, Rows, Simulation
from dubito_bench.suite import Figures, Run, Schedule, Suite, Workspace
from dubito_bench.table_scores import is_covered

_COVERAGE, _DRIFT_ALARMS, _FITS_OVER_LIMIT = 0.9, 0.02, 0.1
_LIMIT_OVER_ERROR = 0.75  # `max_error` as a share of the model's own error, so that it binds
_BATCHES, _BATCH_ROWS = 20, 500  # the test rows, which `drift` takes in batches
_UNSEEN_ROWS = 200_000  # that the search of the file is repeated for

# Each promise's heading, and 1 if a higher rate is worse.
PROMISES = {
    "coverage": ("coverage", -1),
    "false_alarms": ("false alarms", 1),
    "over_limit": ("fits over `max_error`", 1),
    "drift_alarms": ("false alarms of `drift`", 1),
}
# The seeds, and the minutes of a run.
_COSTS = {"student": (3, 0.14), "members": (3, 0.12), "plain": (6, 0.03), "images": (3, 0.08)}
_COSTS |= {"backbone": (3, 0.1), "wrap": (4, 0.05), "adapted": (4, 0.04)}

_ABOUT = f"""
Each cell is the mean over the fits and its standard error, and is marked if it is worse than its
promise by two standard errors. Coverage should be at least {_COVERAGE}. False alarms should be at
most the model's own rate, whose mean is in brackets. At most {_FITS_OVER_LIMIT} of the fits may
exceed `max_error`, and `drift` may raise an alarm on {_DRIFT_ALARMS} of ordinary batches. No file
may give away a row.
"""
_METHOD = """
Each fit is at the quick effort, on made-up rows, and is tested on 10,000 new ones. `student`,
`members` and `plain` fit a table, whose target is nearly noiseless for `members`. `images` and
`backbone` fit small images. `wrap` has a network that was trained on other rows. `adapted` has one
that was trained on the fit's own rows, and is calibrated on fresh ones.

With `groups`, half of the variance belongs to the group, and the test rows are of new groups. With
`weights`, a quarter of the rows weigh five times as much, lie further out and are twice as noisy.
With `time`, the earlier half of the rows has half the noise.

`max_error` is three quarters of the model's own error, so that it always binds. Accepting nothing
would keep that promise, so the share accepted is given too. A few fits can agree by luck, so an
error is never less than the held-out and test rows imply. The pooled rows say more than one cell.

A file is searched for an array with an entry for each row, a stored number that is one row's cell
or target, the name of a category that one row has, and a quantile that equals a row's target. What
can be inferred from the weights is not tested, nor is the ONNX export searched.
"""


class Rate(NamedTuple):
    """A share that was measured, the share that was promised, and the variance of the first."""

    value: float
    promised: float
    variance: float

    @classmethod
    def pooled(cls, rates: Sequence[Sequence[float]]) -> "Rate":
        """The mean of several fits. Their own spread counts where it is above the implied one."""
        values, promised, variances = np.array(rates).T
        spread = (values - promised).var(ddof=1) if len(rates) > 1 else 0.0
        return cls(values.mean(), promised.mean(), max(spread, variances.mean()) / len(rates))

    def is_broken(self, promise: str) -> bool:
        """Whether it is worse than the promise by two standard errors."""
        return bool(PROMISES[promise][1] * (self.value - self.promised) > 2 * self.variance**0.5)


def simulate(
    workspace: Workspace | None, seed: int, route: str, condition: str, task: str
) -> Figures:
    """One fit, and how it keeps each promise on new rows of the same population."""
    simulation = Simulation(route, condition, task)
    # Each cell has rows of its own, so that the cells can be pooled as independent.
    rng = np.random.default_rng([seed, *f"{route}{condition}{task}".encode()])
    with warnings.catch_warnings(action="ignore", category=DubitoWarning):  # of the few rows
        model, given = simulation.fit(rng)
        test = simulation.draw(rng, _BATCHES * _BATCH_ROWS)
        X, held_out = simulation.inputs(test), _held_out_rows(model)
        figures: Figures = {"held_out": held_out, "served": _served(model)}
        figures |= _coverage_and_false_alarms(model, X, test, held_out)
        figures["drift_alarms"] = _drift_alarms(model, X, held_out)
        if isinstance(model, Classifier):
            figures |= _max_error(model, X, test)
        unseen = simulation.draw(rng, _UNSEEN_ROWS)
        figures["leaks"] = _rows_in_file(model, given, unseen, held_out)
        if isinstance(model, Regressor):
            figures["leaks"] += _targets_in_intervals(model, simulation, given[-1], test)
    return figures


def _held_out_rows(model: Classifier | Regressor) -> int:
    (count,) = re.findall(r"([\d,]+) held-out", model.acceptance())
    return int(count.replace(",", ""))


def _served(model: Classifier | Regressor) -> str:
    if "student" in set(model.search_results_.query("chosen")["role"]):
        return "student"
    return "members" if model.architecture_.members > 1 else "one network"


def _coverage_and_false_alarms(
    model: Classifier | Regressor, X: Any, test: Rows, held_out: int
) -> Figures:
    answers = model.assess(X)
    events = {
        "coverage": (is_covered(answers, test.y), _COVERAGE),
        "false_alarms": ((answers["decision"] == "unfamiliar").to_numpy(), model.false_alarm_),
    }
    weightings = {"": np.ones(len(X))} | ({"weighted_": test.weights} if test.weights.std() else {})
    return {
        prefix + name: conformal_rate(happened, promised, held_out, test.groups, weights)
        for (name, (happened, promised)), (prefix, weights) in product(
            events.items(), weightings.items()
        )
    }


def conformal_rate(
    happened: Array, promised: float, held_out: int, groups: Ints, weights: Floats
) -> Rate:
    """The variance is a beta's over the held-out rows, plus a binomial's over the test rows.

    Groups and weights make rows count for less, by the design effect of the test rows (Kish, 1965).
    """
    share = float(np.average(happened, weights=weights))
    residuals = np.bincount(groups, weights * (happened - share)) / weights.sum()
    binomial = share * (1 - share) / len(happened)
    design_effect = max(1.0, (residuals**2).sum() / binomial) if binomial else 1.0
    variance = design_effect * promised * (1 - promised) * (1 / (held_out + 2) + 1 / len(happened))
    return Rate(share, promised, variance)


def _drift_alarms(model: Classifier | Regressor, X: Any, held_out: int) -> Rate:
    starts = range(0, len(X), _BATCH_ROWS)
    alarms = [model.drift(X[start : start + _BATCH_ROWS])["drifted"].any() for start in starts]
    # Batches meet the same reference, so their statistics correlate by the reference's share of
    # the variance, and two-sided alarms by at most the square of that.
    correlation = (_BATCH_ROWS / (_BATCH_ROWS + held_out)) ** 2
    variance = _DRIFT_ALARMS * (1 - _DRIFT_ALARMS) * (correlation + (1 - correlation) / len(alarms))
    return Rate(float(np.mean(alarms)), _DRIFT_ALARMS, variance)


def _max_error(model: Classifier, X: Any, test: Rows) -> Figures:
    errors = 1 - test.chances[np.arange(len(X)), model.predict(X)]
    limit = _LIMIT_OVER_ERROR * errors.mean()
    accepted = (model.assess(X, max_error=limit)["decision"] == "accept").to_numpy()
    is_over = errors[accepted].sum() > limit * accepted.sum()
    rate = Rate(float(is_over), _FITS_OVER_LIMIT, _FITS_OVER_LIMIT * (1 - _FITS_OVER_LIMIT))
    return {"over_limit": rate, "limit": limit, "accepted": accepted.mean()}


def _rows_in_file(
    model: Classifier | Regressor, given: Sequence[Rows], unseen: Rows, held_out: int
) -> list[str]:
    def columns(samples: Sequence[Rows]) -> dict[str, Floats]:
        cells = pd.concat([rows.table.assign(y=rows.y) for rows in samples]).select_dtypes("number")
        return {str(name): column.to_numpy(float) for name, column in cells.items()}

    codes = Counter(code for rows in given for code in rows.codes)
    names = [code for code, count in codes.items() if count == 1]
    counts = {held_out, len(given[0].y)}
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.dubito"))
        return rows_in_file(path, counts, columns(given), columns([unseen]), names)


def _targets_in_intervals(
    model: Regressor, simulation: Simulation, own: Rows, unseen: Rows
) -> list[str]:
    """A threshold that is one held-out row's score puts an end of its interval at its target."""
    levels = [percent / 100 for percent in range(1, 100)]
    hits, by_chance = (
        ends_at_targets(model.predict_quantiles(simulation.inputs(rows), levels), rows.y)
        for rows in (own, unseen)
    )
    is_leak = is_beyond_chance(hits, len(own.y), by_chance, len(unseen.y))
    return [f"the intervals of {hits} rows end at their targets"] * is_leak


def _cells() -> Iterator[dict[str, str]]:
    for route, condition, task in product(ROUTES, ROWS, TASKS):
        if (route, task) != ("members", "classification"):  # there a student comes close
            yield {"route": route, "condition": condition, "task": task}


def _runs(schedule: Schedule) -> Iterator[Run]:
    for labels in _cells():
        seeds, minutes = _COSTS[labels["route"]]
        for seed in range(seeds * (10 if schedule == "paper" else 1)):
            yield Run(simulate, labels, seed, labels, (), minutes)


def _verdict(results: Results, promise: str, prefix: str) -> str:
    if not results.has(prefix + promise):
        return "" if results else NOT_RUN
    rate = Rate.pooled(results.values(prefix + promise))
    text = f"{rate.value:.3f} ± {rate.variance**0.5:.3f}"
    text += f" [{rate.promised:.3f}]" * (promise == "false_alarms")
    return text + " **worse**" * rate.is_broken(promise)


def _table(groups: Mapping[str, Results]) -> str:
    rows = []
    for name, group in groups.items():
        served = Counter(record.figures["served"] for record in group.records)
        leaky = sum(bool(record.figures["leaks"]) for record in group.records)
        rows.append(
            [
                name,
                ", ".join(f"{count} {kind}" for kind, count in served.most_common()),
                *(_verdict(group, promise, "") for promise in PROMISES),
                cell(group, "accepted", 2) * group.has("accepted"),
                f"{leaky} **worse**" if leaky else "0" * bool(group),
            ]
        )
        if all(record.figures.get("weighted_coverage") for record in group.records) and group:
            weighted = (_verdict(group, promise, "weighted_") for promise in PROMISES)
            rows.append([f"{name}, by weight", "", *weighted, "", ""])
    headings = [heading for heading, _ in PROMISES.values()]
    header = ["", "fits that serve", *headings, "accepted under the limit", "files with a row"]
    return table(header, rows, text_columns=2)


def _every_cell(results: Results) -> str:
    return _table({", ".join(labels.values()): results.where(**labels) for labels in _cells()})


def _summary(results: Results) -> str:
    cells = _every_cell(results)
    return paragraphs(
        "Every route to a model is fitted to made-up rows, with groups, weights and time among "
        f"its conditions. Coverage should be {_COVERAGE}, and the promised false alarms are in "
        f"brackets. A share {_FITS_OVER_LIMIT} of the fits may exceed `max_error`.",
        _table(results.by("route", ROUTES)),
        f"Each row pools a route's conditions and tasks. In the whole table, "
        f"{cells.count('**worse**')} cells are worse than their promise by two standard errors. "
        f"Chance alone would mark about one in 44 of its {cells.count('±')} rates, if each were "
        "exactly as promised.",
    )


def _report(results: Results) -> str:
    leaks = [
        f"- {r.name}: {'; '.join(r.figures['leaks'])}."
        for r in results.records
        if r.figures["leaks"]
    ]
    sizes = ", ".join(f"{count:,} for `{condition}`" for condition, count in ROWS.items())
    return paragraphs(
        _ABOUT,
        _METHOD,
        "### By route",
        _summary(results),
        "### By condition",
        f"The rows of a fit are {sizes}. A group has {GROUP_SIZE} rows.",
        _table(results.by("condition", ROWS)),
        "### Every cell",
        _every_cell(results),
        "### What the files gave away" * bool(leaks),
        "\n".join(leaks),
    )


SUITE = Suite(title="The promises", runs=_runs, report=_report, summary=_summary)
