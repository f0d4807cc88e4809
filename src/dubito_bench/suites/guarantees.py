"""`subgroups`, ordered labels and `always_familiar`: each beside the same network without it."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import norm
from sklearn.model_selection import train_test_split

from dubito import Classifier, DubitoWarning, Regressor
from dubito_bench.report import cell, paragraphs, table
from dubito_bench.results import Results
from dubito_bench.suite import SEEDS, Figures, Run, Schedule, Suite, Workspace, prefixed

_ROWS, _TEST_ROWS, _BATCH_ROWS = 3_000, 20_000, 500
_COVERAGE = 0.9
_SUBGROUPS = ["region", "sex"]
_REGIONS = {"north": 0.1, "south": 0.4, "east": 0.3, "west": 0.2}
_GRADED = {"wine": "uci/wine.csv", "heart-cleveland": "tables/heart-cleveland.csv"}
_NEXT_YEAR = 2002  # of the used cars

_ABOUT_SUBGROUPS = f"""
A made-up table of {_ROWS:,} rows, judged on {_TEST_ROWS:,} more. A tenth of them are in the north,
whose targets are noisier and whose inputs are more spread; the region is no input. The subgroups
are the four regions and the two sexes. `worst z` is how far the worst level is below {_COVERAGE},
or for numbers on either side, in standard errors of its held-out and test rows. `size` is that of
the sets, or the width of the intervals.
"""
_ABOUT_GRADES = """
`holes` is the share of sets that skip a grade, and `distance` the mean number of grades between the
prediction and the truth, on a random 30% of the rows. The made-up table has five grades, of which
the second and the fourth are rare.
"""
_ABOUT_YEARS = f"""
A fit on earlier years answers the next one. The made-up table has five earlier years, and `drifted`
is the share of batches of {_BATCH_ROWS} with an alarm. The used cars' next year is
{_NEXT_YEAR}, and their year and age are both named. Those cars differ in
other columns too, and they make one batch.
"""


def _people(rng: np.random.Generator, rows: int) -> tuple[pd.DataFrame, pd.Series]:
    region = rng.choice([*_REGIONS], rows, p=[*_REGIONS.values()])
    is_north, is_male = region == "north", rng.random(rows) < 0.5
    X = pd.DataFrame(rng.normal(size=(rows, 4)) * (1 + 0.3 * is_north[:, None])).add_prefix("x")
    X = X.assign(region=region, sex=np.where(is_male, "male", "female"))
    noise = np.where(is_north, 1.7, 1.0) * np.where(is_male, 0.6, 0.5)
    return X, X["x0"] + np.sin(2 * X["x1"]) + 0.3 * is_male + noise * rng.normal(size=rows)


@contextmanager
def _one_network(seed: int, effort: str) -> Iterator[dict[str, Any]]:
    """Parameters under which a second fit takes up the first one's network."""
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore", category=DubitoWarning),
    ):
        yield {"effort": effort, "random_state": seed, "n_jobs": 1, "checkpoint_dir": folder}


def within_subgroups(workspace: Workspace, seed: int, table: str, effort: str) -> Figures:
    rng, figures = np.random.default_rng(seed), Figures()
    (X, y), (X_test, y_test) = _people(rng, _ROWS), _people(rng, _TEST_ROWS)
    kind: type[Classifier | Regressor] = Regressor if table == "numbers" else Classifier
    if kind is Classifier:
        y, y_test = (pd.Series(np.digitize(each, [-1.5, -0.5, 0.5, 1.5])) for each in (y, y_test))
    with _one_network(seed, effort) as parameters:
        for name, subgroups in (("without", None), ("with", _SUBGROUPS)):
            model = kind(**parameters, column_types={"region": "ignore"})
            scores = model.fit(X, y, subgroups=subgroups).evaluate(X_test, y_test, by=_SUBGROUPS)
            levels = scores.drop("all")
            inverse_rows = (1 + _TEST_ROWS / _ROWS) / levels["rows"]  # every row is held out
            z = (levels["coverage"] - _COVERAGE) / (
                _COVERAGE * (1 - _COVERAGE) * inverse_rows
            ) ** 0.5
            found = {
                "north_coverage": scores["coverage"]["region=north"],
                "least_coverage": levels["coverage"].min(),
                "most_coverage": levels["coverage"].max(),
                "worst_z": z.abs().max() if kind is Regressor else -z.min(),
                "most_false_alarms": levels["unfamiliar"].max(),
                "size": scores["width" if kind is Regressor else "set_size"]["all"],
            }
            figures |= prefixed(name, found) | {f"{name}_levels": levels["coverage"]}
    return figures


def with_grades(workspace: Workspace, seed: int, table: str, effort: str) -> Figures:
    if table in _GRADED:
        X = pd.read_csv(workspace.data / _GRADED[table], na_values="?")
        y = X.pop(X.columns[-1]).astype(int)
    else:
        X, values = _people(np.random.default_rng(seed), _ROWS)
        cuts = values.mean() + values.std() * norm.ppf([0.3, 0.35, 0.65, 0.7])
        y = pd.Series(np.digitize(values, cuts))
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.3, random_state=seed, stratify=y)
    figures = Figures()
    with _one_network(seed, effort) as parameters:
        for name, labels in (("without", y), ("with", pd.Categorical(y, ordered=True))):
            model = Classifier(**parameters).fit(X, labels)
            answers, scores = model.assess(X_test), model.evaluate(X_test, y_test).loc["all"]
            sets = answers["prediction_set"]
            found = {
                "holes": np.mean([max(each) - min(each) >= len(each) for each in sets]),
                "distance": (answers["prediction"] - y_test).abs().mean(),
            }
            figures |= prefixed(name, found | {n: scores[n] for n in _FIGURES["grades"][2:]})
    return figures


def next_year(workspace: Workspace, seed: int, table: str, effort: str) -> Figures:
    if table == "toyota":
        X = pd.read_csv(workspace.data / "arena" / "toyota.csv.gz").drop(columns="Model")
        X, columns = X[X["Mfg_Year"] <= _NEXT_YEAR].copy(), ["Mfg_Year", "Age_08_04"]
        y, is_next = X.pop("Price"), X["Mfg_Year"] == _NEXT_YEAR
    else:
        rng, columns = np.random.default_rng(seed), ["year"]
        X, y = _people(rng, _ROWS + _TEST_ROWS)
        is_next = X.index.to_series() >= _ROWS
        X["year"] = np.where(is_next, 2025, rng.integers(2020, 2025, len(X)))
        y += 0.1 * (X["year"] - 2020)
    figures, later = Figures(), X[is_next]
    with _one_network(seed, effort) as parameters:
        for name, familiar in (("without", []), ("with", columns)):
            model = Regressor(**parameters, always_familiar=familiar).fit(X[~is_next], y[~is_next])
            scores = model.evaluate(later, y[is_next]).loc["all"]
            starts = range(0, len(later), _BATCH_ROWS)
            alarms = [model.drift(later[i : i + _BATCH_ROWS])["drifted"].any() for i in starts]
            found = {n: scores[n] for n in ("unfamiliar", "coverage", "nll")}
            figures |= prefixed(name, found | {"drifted": np.mean(alarms)})
    return figures


_PARTS: dict[str, tuple[Callable[..., Figures], tuple[str, ...], str, str]] = {
    "subgroups": (within_subgroups, ("numbers", "labels"), "Subgroups", _ABOUT_SUBGROUPS),
    "grades": (with_grades, ("made-up", *_GRADED), "Ordered labels", _ABOUT_GRADES),
    "years": (next_year, ("made-up", "toyota"), "Always familiar", _ABOUT_YEARS),
}
_FIGURES = {
    "subgroups": (
        *("north_coverage", "least_coverage", "most_coverage"),
        *("worst_z", "most_false_alarms", "size"),
    ),
    "grades": ("holes", "distance", "accuracy", "coverage", "set_size"),
    "years": ("unfamiliar", "drifted", "coverage", "nll"),
}


def _runs(schedule: Schedule) -> Iterator[Run]:
    effort = "standard" if schedule == "paper" else "quick"
    for part, (measure, tables, _, _) in _PARTS.items():
        for name in tables:
            needs = ("arena",) if name == "toyota" else (name,) * (name in _GRADED)
            labels, settings = {"part": part, "table": name}, {"table": name, "effort": effort}
            yield from (Run(measure, labels, seed, settings, needs, 0.2) for seed in range(SEEDS))


def _table(results: Results, part: str) -> str:
    rows = (
        [f"{name}, {side}", *(cell(own, f"{side}_{figure}") for figure in _FIGURES[part])]
        for name, own in results.where(part=part).by("table", _PARTS[part][1]).items()
        for side in ("without", "with")
    )
    return table([_PARTS[part][2], *(name.replace("_", " ") for name in _FIGURES[part])], rows)


def _report(results: Results) -> str:
    return paragraphs(
        *(
            paragraphs(f"### {title}", about, _table(results, part))
            for part, (_, _, title, about) in _PARTS.items()
        )
    )


SUITE = Suite("Subgroups, grades and new years", _runs, _report)
