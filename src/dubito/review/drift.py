"""Whether a batch differs from the training rows by more than chance. It needs no labels.

Every comparison is of two rows of counts, so a batch of any size can be read in parts.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats

from dubito.arrays import Array, Floats, Ints
from dubito.data.columns import CategoryColumn, NumberColumn
from dubito.data.encoded import UNSEEN, Encoded
from dubito.data.schema import TableSchema
from dubito.errors import InputError
from dubito.predictive.policy import Policy
from dubito.predictive.profile import TableProfile, Tally
from dubito.review import FALSE_ALARM, profile_of
from dubito.review.shapley import free_name
from dubito.runtime.model import Model

FEWEST_ROWS = 30

ANSWERS = ("prediction", "novelty")
# Only the tail: near the median the scores lie so close that cross-fitting shifts their ranks.
_NOVELTY_RANKS = np.array([0.8, 0.95])
# Held-out rows were scored by parts of the model, so they vouch for new scores only roughly.
_MOST_NOVELTY_ROWS = 500
_RARE_LEVEL = 20  # rows
_LEAST_EXPECTED = 5  # rows in a cell, for the chi-squared approximation


@dataclass(frozen=True)
class _Verdict:
    psi: float
    p_value: float


def drift(model: Model, parts: Iterable[Encoded], false_alarm: float = FALSE_ALARM) -> pd.DataFrame:
    """`psi`, `p_value` and `drifted` for each column of a batch, its predictions and its novelty.

    The p-values are adjusted for the number of comparisons, by Holm's method.
    """
    Policy(coverage=model.coverage, false_alarm=false_alarm)
    profile, schema = profile_of(model, "drift"), model.schema
    tally, answers = None, np.zeros_like(profile.answers.counts)
    novelty = np.zeros(len(_NOVELTY_RANKS) + 1, np.int64)
    for inputs in parts:
        outcomes = model.outcomes(inputs)
        answers += profile.answers.count(outcomes.expectations)
        novelty += _novelty_counts(outcomes.novelty)
        if profile.table is not None and isinstance(schema, TableSchema) and inputs.table:
            counted = Tally.of(inputs.table, schema, profile.table.edges)
            tally = counted if tally is None else tally + counted
    if (rows := int(answers.sum())) < FEWEST_ROWS:
        raise InputError(
            f"A batch of {rows} row{'s' * (rows != 1)} is too small to judge drift. Give at least "
            f"{FEWEST_ROWS}, and several hundred to see a modest change."
        )
    verdicts, design_effect = dict[str, _Verdict](), 1.0
    if profile.table is not None and isinstance(schema, TableSchema) and tally is not None:
        by_column = dict(_column_verdicts(schema, profile.table, tally, model.time_column))
        for name in filter(by_column.__contains__, schema.names):
            verdicts[free_name(name, ANSWERS, schema.names)] = by_column[name]
        design_effect = float(profile.table.design_effects.max())
    counts = np.array([profile.answers.counts, answers])[:, :-1]
    verdicts["prediction"] = _Verdict(_psi(counts), _least(_of_order(counts / design_effect)))
    ordinary = _novelty_counts(model.detector.ranks(model.detector.ordinary))
    verdicts["novelty"] = _novelty_verdict(np.array([ordinary, novelty]), design_effect)
    p_values = _holm(np.array([verdict.p_value for verdict in verdicts.values()]))
    psi = [verdict.psi for verdict in verdicts.values()]
    table = {"psi": psi, "p_value": p_values, "drifted": p_values < false_alarm}
    return pd.DataFrame(table, index=pd.Index(list(verdicts), name="column"))


def _column_verdicts(
    schema: TableSchema, profile: TableProfile, batch: Tally, time_column: str | None
) -> Iterator[tuple[str, _Verdict]]:
    """Time moves on in every batch, so of dates and of the fit's time only the gaps count."""
    trained, slot = profile.tally, 0
    for measured in schema.measured:
        counts = np.array([trained.bins[slot], batch.bins[slot]])  # [sample, bin], gaps last
        known, effect = counts[:, :-1].sum(axis=1), profile.design_effects[slot]
        gaps = np.column_stack([known, counts[:, -1]])
        p_values = [_of_cells(gaps / effect)]
        if isinstance(measured, NumberColumn) and measured.name != time_column:
            fractions = np.array([trained.fractions[slot], batch.fractions[slot]])
            p_values.append(_of_cells(np.column_stack([fractions, known - fractions]) / effect))
            p_values += _of_order(counts[:, :-1] / effect)
        else:
            counts = gaps
        yield measured.name, _Verdict(_psi(counts), _least(p_values))
        slot += measured.width
    start, effects = 0, profile.design_effects[slot:]
    for category, effect in zip(schema.categories, effects, strict=True):
        own = slice(start, start := start + category.cardinality)
        counts = _pooled(np.array([trained.levels[own], batch.levels[own]]), category)
        p_values = [_of_cells(counts / effect), _chi_squared(counts / effect)]
        yield category.name, _Verdict(_psi(counts), _least(p_values))


def _pooled(counts: Ints, column: CategoryColumn) -> Ints:
    """Rare and new levels as one. Training chose its levels, so apart they would seem to drift."""
    is_rare = counts[0] < _RARE_LEVEL
    if column.has_other:  # it takes new values, and then only a gap is unseen
        is_rare[[UNSEEN, 1 + len(column.levels)]] = False, True
    if column.has_missing:
        is_rare[-1] = False
    return np.column_stack([counts[:, ~is_rare], counts[:, is_rare].sum(axis=1)])


def _novelty_counts(ranks: Floats) -> Ints:
    return np.bincount(np.searchsorted(_NOVELTY_RANKS, ranks), minlength=len(_NOVELTY_RANKS) + 1)


def _novelty_verdict(counts: Ints, design_effect: float) -> _Verdict:
    """One-sided: a batch of very ordinary rows is no worry."""
    trusted = np.array([[min(_MOST_NOVELTY_ROWS / counts[0].sum(), 1)], [1]]) / design_effect
    above = np.round(trusted * counts[:, ::-1].cumsum(axis=1))  # [sample, rank], all rows last
    tails = stats.hypergeom.sf(above[1] - 1, above[:, -1].sum(), above.sum(axis=0), above[1, -1])
    return _Verdict(_psi(counts), _least(tails[:-1]))


def _psi(counts: Array) -> float:
    """The population stability index, with half a row added to each cell in use."""
    cells = counts[:, counts.any(axis=0)]
    totals = cells.sum(axis=1, keepdims=True)
    cells = cells + 0.5 * totals / max(totals.min(), 1)  # in proportion, so equal shares give 0
    before, after = cells / cells.sum(axis=1, keepdims=True)
    return float((after - before) @ np.log(after / before))


def _of_order(counts: Floats) -> list[float]:
    """P-values for ordered bins: of any change, of one bin's, of location, and of spread."""
    counts = counts[:, counts.any(axis=0)]
    if counts.shape[1] < 2 or not counts.any(axis=1).all():
        return []
    shares = counts.sum(axis=0) / counts.sum()
    normal = special.ndtri(np.cumsum(shares) - shares / 2)  # van der Waerden's and Klotz's scores
    scored = [_of_scores(counts, scores) for scores in (normal, np.minimum(normal**2, 4))]
    return [_chi_squared(counts), _of_cells(counts), *scored]


def _of_scores(counts: Floats, scores: Floats) -> float:
    """Whether the mean score of the cells differs between the samples."""
    shares, rows = counts.sum(axis=0) / counts.sum(), counts.sum(axis=1)
    variance = shares @ (scores - shares @ scores) ** 2
    if variance < 1e-12 or (1 - shares.max()) * rows.min() < _LEAST_EXPECTED:
        return 1.0
    before, after = counts @ scores / rows
    return float(2 * special.ndtr(-abs(after - before) / np.sqrt(variance * (1 / rows).sum())))


def _of_cells(counts: Floats) -> float:
    """Fisher's exact test of each cell against the rest. It holds for the rarest of cells."""
    cells = np.round(counts[:, counts.any(axis=0)])
    if cells.shape[1] < 2 or not cells.any(axis=1).all():
        return 1.0
    cells, urn = cells[:, : 1 if cells.shape[1] == 2 else None], (cells.sum(), cells[1].sum())
    shape = urn[0], cells.sum(axis=0), urn[1]
    fewer, more = stats.hypergeom.cdf(cells[1], *shape), stats.hypergeom.sf(cells[1] - 1, *shape)
    return _least(2 * np.minimum(fewer, more))


def _chi_squared(counts: Floats) -> float:
    """Pearson's test, on the cells that are large enough for it."""
    rows = counts.sum(axis=1)
    counts = counts[:, counts.sum(axis=0) * rows.min() / rows.sum() >= _LEAST_EXPECTED]
    if counts.shape[1] < 2 or not counts.any(axis=1).all():
        return 1.0
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    return float(special.chdtrc(counts.shape[1] - 1, ((counts - expected) ** 2 / expected).sum()))


def _least(p_values: Floats | list[float]) -> float:
    """One p-value for several tests (Bonferroni)."""
    return float(min(len(p_values) * min(p_values), 1)) if len(p_values) else 1.0


def _holm(p_values: Floats) -> Floats:
    order, adjusted = np.argsort(p_values), np.empty_like(p_values)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
