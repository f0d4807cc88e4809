"""The rows that judge a model, and their scores: overall, by subgroup and by period.

No weight that answers for one of these rows has trained on it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data.categories import CategoryColumn
from dubito.data.cells import Cells, category_gaps
from dubito.data.dates import DateColumn, holds_dates
from dubito.data.encoded import Schema
from dubito.data.frames import as_series, one_per_row
from dubito.data.images import Images, PictureSchema, find_images
from dubito.data.numbers import holds_numbers, holds_plain_numerals, parse_numbers
from dubito.data.splits import Times
from dubito.data.table import TableSchema
from dubito.data.targets import Labels, Target
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.predictive.classification import Choice, choose
from dubito.predictive.policy import Policy, class_number
from dubito.review import Findings
from dubito.runtime.assessing import Outcomes
from dubito.runtime.labelled import HeldOut, Sample, column_in
from dubito.runtime.model import Model
from dubito.runtime.reasons import plain_number

Z = 1.96  # standard errors in a 95% interval
FEWEST_ROWS = 10
"""For any score or point that is shown. Fewer would be noisy, and could reveal single rows."""

_MOST_SUBGROUPS, _MOST_PERIODS, _ROWS_PER_PERIOD = 20, 14, 30
_FEW_NUMBERS, _RANGES = 10, 5  # a column of more numbers is divided into ranges
_RESAMPLES, _MOST_RESAMPLED_ROWS, _MOST_RESAMPLED_CLASSES = 50, 3000, 20
_MOST_DRIFT_ROWS = 20_000
_SHARES = ("accuracy", "coverage", "accepted", "unfamiliar")
_UP_TO_ONE = ("f1", "auroc", "ece", "rce", "tce", "gini", "coverage_")  # the beginnings of names
_PROMISED = ("coverage", "unfamiliar", "actual_over_expected")
_OF_SKILL = ("cost", "accuracy", "auroc", "rmse", "gini", "accepted", "accepted_error")


@dataclass(frozen=True, eq=False)
class Slicing:
    """A division of the rows into named subgroups or periods."""

    name: str
    parts: dict[str, Ints]  # the positions of each
    left_out: int  # rows of parts that are too small, even together


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    """Rows with targets, and the terms on which to judge the model's answers for them."""

    model: Model
    sample: Sample
    policy: Policy
    positive: int | None  # the class that F1 and the plots are about, if the user chose one
    is_new: bool  # else they are the fit's held-out rows
    foreign: Outcomes | None = None
    subgroups: tuple[Slicing, ...] = ()
    periods: Slicing | None = None
    images: Images | None = None  # the rows as they were given, for a contact sheet

    @classmethod
    def of_held_out(
        cls, model: Model, data: TrainingSet, held_out: HeldOut, images: Any = None
    ) -> Self:
        """The fit's own held-out rows. `images` is the fit's `X`, if it is to be shown."""
        model.check_calibrated()
        sample = Sample.of(data, held_out).across_folds(model.network.domain)
        return cls(
            model=model,
            sample=sample,
            subgroups=_of_fit(model, sample),
            policy=model.policy(),
            positive=model.positive,
            is_new=False,
            periods=None if data.times is None else by_period(data.times.take(held_out.rows)),
            images=None if images is None else _images(images, model, data.kept[held_out.rows]),
        )

    @classmethod
    def of_new_rows(
        cls,
        model: Model,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        policy: Policy | None = None,
        positive_label: object = None,
        ood: Any = None,
        by: Any = None,
        time: Any = None,
        columns: pd.DataFrame | None = None,
        contact_sheet: bool = False,
    ) -> Self:
        """Rows that the caller kept out of the fit, and perhaps foreign rows, `ood`.

        `by` and `time` are as in the estimators' `report`. Their names are looked up in
        `columns`, which by default is `X`.
        """
        model.check_calibrated()
        policy, schema = policy or model.policy(), model.schema
        positive = positive_class(model.target, positive_label)
        sample, known = model.labelled(X, y, sample_weight, groups)
        model.detector.check_rows(policy.false_alarm)
        model.check_subgroups(policy, sample.design.levels)
        table, rows = X if columns is None else columns, len(as_series(y))

        def column(given: Any, what: str) -> pd.Series:
            return one_per_row(table, given, what, rows).iloc[known]

        time = column_in(table, model.time_column) if time is None else time
        asked = tuple(by_value(column(one, "by"), schema) for one in _several(by, rows))
        return cls(
            model=model,
            sample=sample,
            policy=policy,
            positive=model.positive if positive is None else positive,
            is_new=True,
            foreign=None if ood is None else model.foreign_outcomes(ood),
            subgroups=asked or _of_fit(model, sample),
            periods=None if time is None else by_period(_times(column(time, "time"), schema)),
            images=_images(X, model, known) if contact_sheet else None,
        )

    @property
    def rows(self) -> int:
        """The number of rows."""
        return len(self.sample.targets)

    @property
    def effective_rows(self) -> int:
        """The effective sample size, given the rows' weights and groups."""
        return self.sample.design.effective_rows

    @cached_property
    def weights(self) -> Floats:
        """[row] of mean 1."""
        return self.sample.weights / float(self.sample.weights.mean())

    @cached_property
    def classes(self) -> list[Any]:
        """A classifier's labels. A regressor has none."""
        return list(self.model.target.labels)

    @property
    def subject(self) -> int | None:
        """The class that the curves are about: the positive one, or else the second of two."""
        return 1 if self.positive is None and len(self.classes) == 2 else self.positive

    @cached_property
    def outcomes(self) -> Outcomes:
        """What the model made of the rows."""
        return self.model.held_out_outcomes(self.sample)

    @cached_property
    def answers(self) -> dict[str, Array]:
        """The columns of `assess`, with each set as a mask [row, class]."""
        return self.outcomes.answers(self.policy)

    @cached_property
    def choice(self) -> Choice:
        """A classifier's decided class numbers, and its confidence in them."""
        return choose(self.outcomes.expectations, self.policy)

    @property
    def is_covered(self) -> Bools:
        """[row] whether a classifier's set holds the true label."""
        return np.asarray(self.answers["prediction_set"][range(self.rows), self.sample.targets])

    @cached_property
    def findings(self) -> Findings:
        """What the fit found, with F1 and AUROC about the positive class."""
        return Findings.of(self.model, self.positive)

    @property
    def held_out_scores(self) -> dict[str, float]:
        """The fit's own scores."""
        return self.findings.network or self.model.held_out_scores

    @cached_property
    def scores(self) -> dict[str, float]:
        """On all the rows."""
        if not self.is_new:  # the detector has seen these rows, and the fit cross-fitted it
            return self.held_out_scores
        scores = self._scores_of(slice(None))
        if self.foreign is None:
            return scores
        return scores | self.outcomes.scores_against(self.foreign, self.policy)

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """95% intervals of the scores: Wilson's for shares, and else from a bootstrap of groups."""
        scores, rows, classes = self.scores, self.effective_rows, len(self.classes)
        found = {name: wilson(scores[name], rows) for name in _SHARES if name in scores}
        if "accepted_error" in scores:
            found["accepted_error"] = wilson(scores["accepted_error"], scores["accepted"] * rows)
        if self.rows < FEWEST_ROWS or classes > _MOST_RESAMPLED_CLASSES:
            return found
        groups = [*pd.Series(range(self.rows)).groupby(self.sample.design.groups).indices.values()]
        # The error of a score falls with the root of the rows, so small resamples serve many rows.
        size = max(len(groups) * min(self.rows, _MOST_RESAMPLED_ROWS) // self.rows, 2)
        drawn = np.random.default_rng(0).integers(len(groups), size=(_RESAMPLES, size))
        resampled = pd.DataFrame(
            self._scores_of(np.concatenate([groups[i] for i in some])) for some in drawn
        ).dropna(axis=1, thresh=_RESAMPLES // 2 + 1)
        for name in (scores.keys() - found.keys()) & {*resampled}:
            half = Z * resampled[name].std() * np.sqrt(size / len(groups))
            least = -np.inf if name in ("nll", "gini") and not classes else 0
            most = 1 if name.startswith(_UP_TO_ONE) else np.inf
            found[name] = max(scores[name] - half, least), min(scores[name] + half, most)
        return found

    @cached_property
    def slice_scores(self) -> dict[Slicing, dict[str, dict[str, float]]]:
        """`rows`, `effective_rows` and the scores, for each subgroup and each period."""

        def scored(rows: Ints) -> dict[str, float]:
            size = self.sample.design.take(rows).effective_rows
            return {"rows": len(rows), "effective_rows": size, **self._scores_of(rows)}

        return {
            slicing: {name: scored(rows) for name, rows in slicing.parts.items()}
            for slicing in filter(None, (*self.subgroups, self.periods))
        }

    @property
    def score_table(self) -> pd.DataFrame:
        """`rows`, `effective_rows` and the scores: of `all`, and then as for `region=north`."""
        lines = {"all": {"rows": self.rows, "effective_rows": self.effective_rows, **self.scores}}
        for slicing, parts in self.slice_scores.items():
            lines |= {f"{slicing.name}={part}": scores for part, scores in parts.items()}
        return pd.DataFrame([*lines.values()], pd.Index([*lines], name="subgroup"))

    @property
    def slice_columns(self) -> list[str]:
        """The scores in a table of subgroups or periods, with the promised ones first."""
        return [name for name in (*_PROMISED, *_OF_SKILL) if name in self.scores]

    @cached_property
    def drift(self) -> pd.DataFrame | None:
        """Of new rows against training, if there are enough and the model has a profile."""
        from dubito.review import drift  # needs SciPy, which `--help` does without

        if not self.is_new or self.model.profile is None or self.rows < drift.FEWEST_ROWS:
            return None
        return drift.drift(self.model, [self.subsample(_MOST_DRIFT_ROWS).inputs])

    def margin_of_error(self, rows: Ints) -> float:
        """Half the 95% interval of these rows' actual over expected, if the model is right."""
        weights, summary = self.weights[rows], self.outcomes.summary
        return float(
            Z * np.linalg.norm(weights * summary.std[rows]) / (weights @ summary.mean[rows])
        )

    def subsample(self, most: int) -> Sample:
        """A random sample of the rows, the same each time."""
        return self.sample.take(np.random.default_rng(0).permutation(self.rows)[:most])

    def _scores_of(self, rows: Array | slice) -> dict[str, float]:
        label = None if self.positive is None else self.classes[self.positive]
        return self.outcomes.take(rows).scores(self.policy, label)


def wilson(share: Any, rows: Any, z: float = Z) -> tuple[Any, Any]:
    """Wilson's interval for a share, which holds near 0 and 1 too."""
    center = (share + z**2 / (2 * rows)) / (1 + z**2 / rows)
    half = z * np.sqrt(share * (1 - share) / rows + z**2 / (4 * rows**2)) / (1 + z**2 / rows)
    return np.maximum(center - half, 0), np.minimum(center + half, 1)


def positive_class(target: Target, label: object) -> int | None:
    """The number of the class `label`, which a command line gives as text."""
    if label is None:
        return None
    if not isinstance(target, Labels):
        raise InputError(f"A regressor has no positive label, such as {label!r}. Omit it.")
    return class_number(label, target.classes, "The positive label")


def image_schema(schema: Schema) -> PictureSchema:
    """The same schema, or an error if its model cannot have a contact sheet."""
    if not isinstance(schema, PictureSchema):
        raise InputError("A contact sheet is for a model of images, and this is not one. Omit it.")
    return schema


def _images(X: Any, model: Model, rows: Ints) -> Images:
    return find_images(X, image_schema(model.schema).column).take(rows)


def _several(by: Any, rows: int) -> list[Any]:
    """From None, a column's name, a list of names, a value for each row, or a frame of such."""
    if isinstance(by, pd.DataFrame):
        return [column for _, column in by.items()]
    if isinstance(by, list | tuple) and len(by) != rows and all(isinstance(n, str) for n in by):
        return list(by)
    return [] if by is None else [by]


def _of_fit(model: Model, sample: Sample) -> tuple[Slicing, ...]:
    """By each column of the fit's `subgroups`."""
    if (subgroups := model.counting.subgroups) is None or sample.design.levels is None:
        return ()
    labels = ["(new)", *chain(*subgroups.labels)]
    columns = zip(subgroups.names, sample.design.levels.T, strict=True)
    return tuple(_slicing(name, levels, labels) for name, levels in columns)


def by_period(times: Times) -> Slicing:
    """Dates by the finest unit of the calendar that gives few periods, and numbers by range."""
    name, values = times.name or "time", times.values
    if not times.are_dates:
        return _slicing(name, *_ranges(values, _MOST_PERIODS))
    most = np.clip(len(values) // _ROWS_PER_PERIOD, 2, _MOST_PERIODS)
    moments = pd.DatetimeIndex(values.astype("M8[s]"))
    for unit in "DWMQY" if moments.is_normalized else "hDWMQY":
        codes, periods = pd.factorize(moments.to_period(unit), sort=True)
        if len(periods) <= most:
            break
    return _slicing(name, codes, [str(period).replace("/", " to ") for period in periods])


def by_value(column: pd.Series, schema: Schema) -> Slicing:
    """Each value is a subgroup. Many numbers fall into fifths, and dates into periods."""
    name = str("group" if column.name is None else column.name)
    known, cells = _known_column(column, schema), Cells.of(column)
    gaps = category_gaps(cells.spellings)[cells.index]
    if (holds_dates(column) or isinstance(known, DateColumn)) and not gaps.any():
        return by_period(_times(column.rename(name), schema))
    is_numeric = holds_numbers(column) or holds_plain_numerals(column)
    if is_numeric and column.dtype.kind != "b" and not isinstance(known, CategoryColumn):
        return _slicing(name, *_ranges(parse_numbers(column).values, _FEW_NUMBERS))
    texts = np.array(cells.spellings, dtype=object)[cells.index]
    codes, labels = pd.factorize(np.where(gaps, "(missing)", texts), sort=True)
    return _slicing(name, codes, labels.tolist(), _MOST_SUBGROUPS)


def _times(column: pd.Series, schema: Schema) -> Times:
    """Read as the model's column of that name is, if it has one."""
    known = _known_column(column, schema)
    return Times.read(column, known.format if isinstance(known, DateColumn) else None)


def _known_column(column: pd.Series, schema: Schema) -> object:
    columns = schema.columns if isinstance(schema, TableSchema) else ()
    return next((known for known in columns if known.name == str(column.name)), None)


def _ranges(values: Floats, few: int) -> tuple[Ints, list[str]]:
    """[row] codes and their labels: each of few numbers, or ranges of equal rows; gaps last."""
    known = values[np.isfinite(values)]
    if len(distinct := np.unique(known)) <= few:
        codes, labels = np.searchsorted(distinct, values), [f"{value:.10g}" for value in distinct]
    else:
        ends = np.unique(np.quantile(known, np.arange(1, _RANGES) / _RANGES, method="lower"))
        digits = next(d for d in range(3, 18) if len({f"{end:.{d}g}" for end in ends}) == len(ends))
        spelled = [plain_number(end, digits) for end in ends]
        between = [f"over {low}, to {high}" for low, high in pairwise(spelled)]
        codes = np.searchsorted(ends, values)
        labels = [f"up to {spelled[0]}", *between, f"over {spelled[-1]}"]
    return np.where(np.isfinite(values), codes, len(labels)), [*labels, "(missing)"]


def _slicing(name: str, codes: Ints, labels: Sequence[str], most: int | None = None) -> Slicing:
    """The `most` largest parts in their order, and then all the others as one."""
    counts = np.bincount(codes, minlength=len(labels))
    largest = np.argsort(-counts, kind="stable")[:most]
    kept = np.sort(largest[counts[largest] >= FEWEST_ROWS])
    parts: dict[str, Ints] = {labels[code]: np.flatnonzero(codes == code) for code in kept}
    others = np.flatnonzero(~np.isin(codes, kept))
    if len(others) < FEWEST_ROWS:
        return Slicing(name, parts, len(others))
    return Slicing(name, parts | {"(all others)": others}, 0)
