"""Whether a batch differs from the training rows by more than chance. It needs no labels.

Every test compares two rows of counts, of training and of the batch, so a batch of any size can be
read in parts. Counts are divided by their design effect, since rows of one group count as fewer.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from dubito.arrays import Array, Floats, Ints
from dubito.data.categories import MAX_LEVELS, CategoryColumn
from dubito.data.column import Column
from dubito.data.dates import DateColumn
from dubito.data.encoded import Encoded
from dubito.data.table import TableSchema, cells_of
from dubito.errors import InputError, counted
from dubito.predictive.novelty.detector import Detector
from dubito.predictive.profile import NEW_WORD_BINS, TableProfile, Tally
from dubito.review import FALSE_ALARM, free_name, profile_of
from dubito.runtime.model import Model

FEWEST_ROWS = 30
ANSWERS = ("prediction", "novelty")
# Only the tail: near the median the scores lie so close that cross-fitting shifts their ranks.
_NOVELTY_RANKS = np.array([0.8, 0.95])
# Held-out rows were scored by single folds of the model, so they count as at most this many.
_MOST_NOVELTY_ROWS = 500
_RARE_LEVEL = 20  # rows
_MOST_CONCENTRATED = 1.5  # times as much as in training, whose levels may be filled by design
_LEAST_EXPECTED = 5  # rows in a cell, for the chi-squared approximation


class _Verdict(NamedTuple):
    psi: float
    p_value: float


def drift(model: Model, parts: Iterable[Encoded], false_alarm: float = FALSE_ALARM) -> pd.DataFrame:
    """`psi`, `p_value` and `drifted` for each column of a batch, its predictions and its novelty.

    The p-values are adjusted for the number of comparisons, by Holm's method.
    """
    model.policy(false_alarm=false_alarm)  # checks the rate
    model.check_calibrated()
    profile, schema = profile_of(model, "drift"), model.schema.table
    tally, answers = None, np.zeros(len(profile.answers.counts))
    novelty = np.zeros(len(_NOVELTY_RANKS) + 1, np.int64)
    for inputs in parts:
        outcomes = model.outcomes(model.network.domain.blanked(inputs))
        answers += profile.answers.count(outcomes.expectations)
        novelty += np.bincount(_NOVELTY_RANKS.searchsorted(outcomes.novelty), None, len(novelty))
        if profile.table is not None and schema is not None:
            of_part = Tally.of(cells_of(inputs, schema), schema, profile.table.edges)
            tally = of_part if tally is None else tally + of_part
    if (rows := round(answers.sum())) < FEWEST_ROWS:
        raise InputError(
            f"A batch of {counted(rows, 'row')} is too small to judge drift. Give at least "
            f"{FEWEST_ROWS}, and several hundred to see a modest change."
        )
    verdicts, design_effect = dict[str, _Verdict](), float(model.counting.group_size)
    if profile.table is not None and schema is not None and tally is not None:
        verdicts = _table_verdicts(model, schema, profile.table, tally)
        design_effect = float(profile.table.design_effects.max())
    counts = np.array([profile.answers.counts, answers])[:, :-1]
    if len(model.target.labels) > 2:
        p_value = _fisher(counts / design_effect)
    else:  # the held-out answers came from single folds, so only their mean compares
        p_value = _mean_test(counts / design_effect, profile.answers.edges)
    verdicts["prediction"] = _Verdict(_psi(counts), p_value)
    verdicts["novelty"] = _novelty_verdict(model.detector, novelty, design_effect)
    table = pd.DataFrame(list(verdicts.values()), index=pd.Index(list(verdicts), name="column"))
    p_values = _holm(table["p_value"].to_numpy())
    return table.assign(p_value=p_values, drifted=p_values < false_alarm)


def column_counts(schema: TableSchema, *tallies: Tally) -> Iterator[tuple[Column, int, Ints]]:
    """Each used column, its place among the encoded ones, and its counts [tally, bin or code]."""
    slot = start = 0
    for measured in schema.measured:
        yield measured, slot, np.array([tally.bins[slot] for tally in tallies])
        slot += measured.width
    for place, category in enumerate(schema.categories, slot):
        codes = slice(start, start := start + category.cardinality)
        yield category, place, np.array([tally.levels[codes] for tally in tallies])


def _table_verdicts(
    model: Model, schema: TableSchema, profile: TableProfile, batch: Tally
) -> dict[str, _Verdict]:
    """For each used column, in the table's order."""
    verdicts = dict(_column_verdicts(schema, profile, batch, model.time_column))
    for i, (text, bag) in enumerate(zip(schema.texts, schema.layout.texts, strict=True)):
        # The words of a group are more alike than the sizes of its texts.
        effect = max(profile.design_effects[bag.column], model.counting.group_size)
        words = np.array([profile.tally.words[i], batch.words[i]])
        verdicts[text.name] = _text_verdict(verdicts[text.name], words, effect)
    for name in verdicts.keys() & schema.always_familiar:
        verdicts[name] = verdicts[name]._replace(p_value=1.0)
    names = schema.names
    return {free_name(name, ANSWERS, names): verdicts[name] for name in names if name in verdicts}


def _column_verdicts(
    schema: TableSchema, profile: TableProfile, batch: Tally, time_column: str | None
) -> Iterator[tuple[str, _Verdict]]:
    for column, slot, counts in column_counts(schema, profile.tally, batch):
        effect = profile.design_effects[slot]
        if isinstance(column, CategoryColumn):
            yield column.name, _category_verdict(counts, column, effect)
            continue
        if column.kind == "exposure":  # any length is ordinary, and none changes the rate
            continue
        known = counts[:, :-1].sum(axis=1)  # the last bin holds the gaps
        gaps = np.column_stack([known, counts[:, -1]])
        if isinstance(column, DateColumn) or column.name == time_column:  # time always moves on
            yield column.name, _Verdict(_psi(gaps), _fisher(gaps / effect))
            continue
        fractions = np.array([profile.tally.fractions[slot], batch.fractions[slot]])
        p_values = [
            _fisher(gaps / effect),
            _fisher(np.column_stack([fractions, known - fractions]) / effect),
            *_ordered_tests(counts[:, :-1] / effect),
        ]
        yield column.name, _Verdict(_psi(counts), _bonferroni(p_values))


def _category_verdict(counts: Ints, column: CategoryColumn, effect: float) -> _Verdict:
    """Of each common level, of the share of new codes, and of the column's concentration."""
    rows, codes = counts.sum(axis=1), np.arange(column.cardinality)
    levels = counts[0, 1 : 1 + len(column.levels)]
    # A level is kept for its training rows, so one near the cut has fewer in any batch.
    cut = levels.min() + 1 if len(levels) >= MAX_LEVELS else 2
    is_shared = np.isin(codes, [column.new_code, column.pooled_code])
    # By both samples, since a choice by one of them would itself make them differ.
    fewest = max(_RARE_LEVEL, max(_RARE_LEVEL / 2, cut + 3 * cut**0.5) * rows.sum() / rows[0])
    common = counts[:, ~is_shared & (counts.sum(axis=0) >= fewest)]
    # Good-Turing: a training row counts as what it would have been if it had been left out.
    shared = counts[:, is_shared].sum(axis=1) + np.array([levels[levels <= cut].sum(), 0])
    new = counts[:, column.new_code] if column.pooled else shared
    paired = effect * np.array([2, 1])  # the two rows of a level are counted together
    p_values = [
        _fisher(common / effect, rows / effect),
        _chi_squared(common / effect),
        *(_fisher_greater(np.array(own) / paired, rows / paired) for own in {(*new,), (*shared,)}),
        _concentration_test(counts[:, ~is_shared] / effect, rows / effect),
    ]
    cells = np.column_stack([common, np.maximum(rows - common.sum(axis=1) - new, 0), new])
    return _Verdict(_psi(cells), _bonferroni(p_values))


def _text_verdict(of_size: _Verdict, counts: Ints, effect: float) -> _Verdict:
    """Of the texts' sizes, of whether more of their words are new, and of each common word."""
    new, words = np.hsplit(counts, [NEW_WORD_BINS])
    if not (rows := new.sum(axis=1)).all():
        return of_size
    before, after = new @ np.arange(NEW_WORD_BINS) / rows
    common = words[:, words.sum(axis=0) >= _RARE_LEVEL * rows.sum() / rows[0]]
    p_values = [
        of_size.p_value,
        _bonferroni(_ordered_tests(new / effect)) if after > before else 1.0,
        _fisher(common / effect, rows / effect),
    ]
    return _Verdict(max(of_size.psi, _psi(new), _psi(common)), _bonferroni(p_values))


def _fisher_greater(counts: Floats, rows: Floats) -> float:
    """Fisher's exact test of whether the batch has a larger share. Both are [sample]."""
    counts, rows = np.round(counts), np.maximum(np.round(rows), 1)
    return float(stats.hypergeom.sf(counts[1] - 1, rows.sum(), counts.sum(), rows[1]))


def _concentration_test(counts: Floats, samples: Floats) -> float:
    """Whether two rows of the batch share a level far more often than in training (Simpson)."""
    trained, rows = samples
    if rows < 3 or not counts[0].any():
        return 1.0
    shares = counts[0] / trained
    same, spread = shares @ shares, (shares**3).sum() - (shares @ shares) ** 2
    variance = 2 * same / (rows * (rows - 1)) + 4 * spread * (1 / rows + 1 / trained)
    found = counts[1] @ (counts[1] - 1) / (rows * (rows - 1)) / _MOST_CONCENTRATED
    return float(stats.gamma.sf(found, same**2 / variance, scale=variance / same))


def _mean_test(counts: Floats, edges: Floats) -> float:
    """Whether the mean differs between two histograms with these edges."""
    ends = np.r_[edges[0], edges.repeat(2), edges[-1]]
    values = (ends[:-1] + ends[1:]) / 2  # [bin]
    return _score_test(counts, (values - values.mean()) / (np.ptp(values) or 1))


def _novelty_verdict(detector: Detector, batch: Ints, design_effect: float) -> _Verdict:
    """One-sided: a batch of very ordinary rows is no worry."""
    thresholds = detector.thresholds
    is_above = 1 - detector.p_values > _NOVELTY_RANKS[:, None]  # [rank, step]
    shares = (is_above * thresholds.misses).max(axis=1) / thresholds.rows
    rows = np.array([min(thresholds.rows, _MOST_NOVELTY_ROWS), batch.sum() / design_effect])
    above = np.column_stack([shares, batch[::-1].cumsum()[-2::-1] / batch.sum()])  # [rank, sample]
    ordinary = -np.diff(np.r_[1, shares, 0]) * thresholds.rows
    p_values = [_fisher_greater(own * rows, rows) for own in above]
    return _Verdict(_psi(np.array([ordinary, batch])), _bonferroni(p_values))


def _psi(counts: Array) -> float:
    """The population stability index, with half a row added to each cell in use."""
    cells = counts[:, counts.any(axis=0)]
    totals = cells.sum(axis=1, keepdims=True)
    cells = cells + 0.5 * totals / max(totals.min(), 1)  # in proportion, so equal shares give 0
    before, after = cells / cells.sum(axis=1, keepdims=True)
    return float((after - before) @ np.log(after / before))


def _ordered_tests(counts: Floats) -> list[float]:
    """P-values for ordered bins: of any change, of one bin's, of location, and of spread."""
    counts = counts[:, counts.any(axis=0)]
    if counts.shape[1] < 2 or not counts.any(axis=1).all():
        return []
    shares = counts.sum(axis=0) / counts.sum()
    normal = special.ndtri(np.cumsum(shares) - shares / 2)  # van der Waerden's and Klotz's scores
    scored = [_score_test(counts, scores) for scores in (normal, np.minimum(normal**2, 4))]
    return [_chi_squared(counts), _fisher(counts), *scored]


def _score_test(counts: Floats, scores: Floats) -> float:
    """Whether the mean score of the cells differs between the samples."""
    shares, rows = counts.sum(axis=0) / counts.sum(), counts.sum(axis=1)
    variance = shares @ (scores - shares @ scores) ** 2
    if variance < 1e-12 or (1 - shares.max()) * rows.min() < _LEAST_EXPECTED:
        return 1.0
    before, after = counts @ scores / rows
    return float(2 * special.ndtr(-abs(after - before) / np.sqrt(variance * (1 / rows).sum())))


def _fisher(counts: Floats, rows: Floats | None = None) -> float:
    """Fisher's exact test of each cell against the other `rows`. It holds for the rarest cell."""
    cells = np.round(counts[:, counts.any(axis=0)])
    rows = cells.sum(axis=1) if rows is None else np.maximum(np.round(rows), cells.sum(axis=1))
    if not rows.all():
        return 1.0
    if cells.shape[1] == 2 and cells.sum() == rows.sum():  # the two tests are then one
        cells = cells[:, :1]
    urn = rows.sum(), cells.sum(axis=0), rows[1]
    fewer, more = stats.hypergeom.cdf(cells[1], *urn), stats.hypergeom.sf(cells[1] - 1, *urn)
    return _bonferroni(2 * np.minimum(fewer, more))


def _chi_squared(counts: Floats) -> float:
    """Pearson's test, on the cells that are large enough for it."""
    rows = counts.sum(axis=1)
    counts = counts[:, counts.sum(axis=0) * rows.min() / rows.sum() >= _LEAST_EXPECTED]
    if counts.shape[1] < 2 or not counts.any(axis=1).all():
        return 1.0
    return float(stats.chi2_contingency(counts, correction=False).pvalue)


def _bonferroni(p_values: Floats | list[float]) -> float:
    """One p-value for several tests."""
    return float(min(len(p_values) * min(p_values), 1)) if len(p_values) else 1.0


def _holm(p_values: Floats) -> Floats:
    order, adjusted = np.argsort(p_values), np.empty_like(p_values)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
