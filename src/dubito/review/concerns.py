"""What is wrong with a model: the warnings of a fit, and the sentences that open the report."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from statistics import NormalDist

import numpy as np

from dubito.arrays import Floats
from dubito.display import format_score
from dubito.errors import listed
from dubito.predictive.classification import Classification
from dubito.predictive.policy import Policy
from dubito.review.evidence import Evidence, wilson
from dubito.runtime.model import Model

_MOST_LEAK_WARNINGS = 5
_FEWEST_CLASS_ROWS, _LOW_RECALL = 10, 0.3  # of a class that is called neglected
_FEW_ROWS = 100
_FEW_ACCEPTED = 0.25
_SMALL_GAP, _LARGE_GAP = 0.02, 0.05  # in coverage: too small to matter, and too large to pass over
_CLASS_GAP = 0.15  # no label is promised its own coverage, so only a large gap counts
_LARGE_PSI = 0.1
_LARGE_BIAS = 0.05  # of a total
_LARGE_ECE = 0.05
_MOST_PARTS = 5
_FAULTS = {"coverage": "Coverage is low", "unfamiliar": "Many rows are unfamiliar"}


def leak_warnings(leaks: dict[str, float]) -> list[str]:
    """A sentence for each of the worst few."""
    return [
        f"Column {name!r} alone explains {leaks[name]:.0%} of the target's variation. If it is not "
        "known until the answer is, it gives the target away: leave it out."
        for name in sorted(leaks, key=leaks.__getitem__, reverse=True)[:_MOST_LEAK_WARNINGS]
    ]


def _neglect_warnings(counts: Floats, classes: Sequence[object]) -> list[str]:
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
        return _neglect_warnings(task.tallies.outcomes, task.classes.tolist())
    return []


def concerns(evidence: Evidence) -> list[str]:
    """The gravest first. A gap that chance would explain is passed over, unless it is large."""
    of_task = (_label_skill, _label_recall, _label_totals) if evidence.classes else (_values,)
    checks = (*of_task, _decisions, _slices, _drift, _few_rows)
    return [sentence for check in checks for sentence in check(evidence)]


def faults(scores: Mapping[str, float], rows: float, policy: Policy, tests: int = 1) -> set[str]:
    """Which of `coverage` and `unfamiliar` miss their level significantly, among `tests` tests."""
    z, covered, flagged = z_bound(tests), scores["coverage"], scores.get("unfamiliar", 0.0)
    fails = {
        "coverage": max(wilson(covered, rows, z)[1], covered + _SMALL_GAP) < policy.coverage,
        "unfamiliar": min(wilson(flagged, rows, z)[0], flagged / 2) > policy.false_alarm,
    }
    return {name for name, failed in fails.items() if failed}


def z_bound(tests: int) -> float:
    """The one-sided critical value at a level of 5%, with Bonferroni's correction for `tests`."""
    return -NormalDist().inv_cdf(0.05 / tests)


def _label_skill(evidence: Evidence) -> Iterator[str]:
    classes, labels, decided = evidence.classes, evidence.sample.targets, evidence.choice.labels
    scores = evidence.scores
    shares = np.bincount(labels, evidence.weights, len(classes)) / evidence.rows
    if not np.ptp(labels):  # a constant answer is then the right one
        return
    if not np.ptp(decided):
        yield f"The model predicts {classes[decided[0]]!r} for every row."
    elif evidence.policy.costs is not None:
        constant = shares @ np.array(evidence.policy.costs)
        if scores["cost"] >= constant.min():
            yield (
                f"A row costs {format_score(scores['cost'], 3)}, and always deciding "
                f"{classes[constant.argmin()]!r} would cost {format_score(constant.min(), 3)}."
            )
    elif scores["accuracy"] <= shares.max():
        yield (
            f"An accuracy of {scores['accuracy']:.1%} is no better than always saying "
            f"{classes[shares.argmax()]!r}, which gives {shares.max():.1%}."
        )


def _label_recall(evidence: Evidence) -> Iterator[str]:
    """The labels that are seldom predicted or, failing that, the one that is covered least."""
    classes, labels, decided = evidence.classes, evidence.sample.targets, evidence.choice.labels
    policy, weights = evidence.policy, evidence.weights
    by_class = partial(np.bincount, minlength=len(classes))
    rows, called = by_class(labels, weights), by_class(decided, weights)
    found = by_class(labels, weights * (labels == decided))
    covered = by_class(labels, weights * evidence.is_covered)
    neglect = _neglect_warnings(np.array([rows, called, found]), classes)
    yield from neglect
    # Under costs the sets decide little, and the user has already weighed the labels.
    if neglect or (policy.costs is not None and not policy.per_class):
        return
    present, counts = np.unique(labels, return_counts=True)
    shares = covered[present] / rows[present]
    sizes = np.array([evidence.sample.design.take(labels == i).effective_rows for i in present])
    highest = wilson(shares, sizes, z_bound(len(present)))[1]
    worst = highest.argmin()
    if highest[worst] < policy.coverage - (_SMALL_GAP if policy.per_class else _CLASS_GAP):
        remedy = "Calibrate on recent rows" if policy.per_class else "Use per_class (--per-class)"
        yield (
            f"The sets hold the truth for only {shares[worst]:.0%} of the "
            f"{counts[worst]:,} rows of {classes[present[worst]]!r}. {remedy}."
        )


def _label_totals(evidence: Evidence) -> Iterator[str]:
    classes, weights, p = evidence.classes, evidence.weights, evidence.outcomes.expectations
    expected, actual = weights @ p, np.bincount(evidence.sample.targets, weights, len(classes))
    gaps, design_effect = abs(actual - expected), evidence.rows / evidence.effective_rows
    spread = np.sqrt(weights @ (p * (1 - p)) * design_effect) + 1
    # Two labels are off by the same number of rows, which means more for the rarer.
    worst = actual.argmin() if len(classes) == 2 else (gaps / spread).argmax()
    by_chance = z_bound(10 * len(classes)) * spread[worst]
    if gaps[worst] > max(by_chance, 2 * _LARGE_BIAS * expected[worst]):
        yield (
            f"The probabilities expect {expected[worst]:,.0f} rows of {classes[worst]!r}, and "
            f"there are {actual[worst]:,.0f}. Calibrate on recent rows."
        )
    elif (ece := evidence.scores["ece"]) > _LARGE_ECE + 1 / np.sqrt(evidence.effective_rows):
        yield (
            f"Confidence and accuracy are {100 * ece:.1f} points apart on average (ECE). "
            "Calibrate on recent rows."
        )


def _values(evidence: Evidence) -> Iterator[str]:
    actual, predicted = evidence.sample.targets, evidence.answers["prediction"]
    if len(actual) < 2:
        return
    mean, design = evidence.outcomes.mean, evidence.sample.design
    errors, spread = predicted - actual, np.sqrt(mean((actual - mean(actual)) ** 2))
    if evidence.scores["rmse"] >= spread > 0:
        yield (
            f"An RMSE of {format_score(evidence.scores['rmse'], 3)} is no better than always "
            f"predicting these rows' mean, which gives {format_score(spread, 3)}."
        )
    if abs(mean(errors)) > max(3 * design.standard_error(errors), _LARGE_BIAS * mean(abs(actual))):
        yield (
            f"The predictions are too {'high' if mean(errors) > 0 else 'low'}: they total "
            f"{format_score(float(design.weights @ predicted))}, and the true values "
            f"{format_score(float(design.weights @ actual))}."
        )


def _decisions(evidence: Evidence) -> Iterator[str]:
    scores, policy, rows = evidence.scores, evidence.policy, evidence.effective_rows
    failed = faults(scores, rows, policy)
    if not scores["accepted"]:
        yield "No row is accepted: every one is referred or unfamiliar."
    elif scores["accepted"] < _FEW_ACCEPTED:
        yield f"Only {scores['accepted']:.1%} of the rows are accepted."
    if "coverage" in failed or scores["coverage"] < policy.coverage - _LARGE_GAP:
        low, high = wilson(scores["coverage"], rows)
        yield (
            f"Coverage is {scores['coverage']:.3f} (95% interval {low:.3f} to {high:.3f}), and "
            f"{policy.coverage:g} was asked for. Calibrate on recent rows."
        )
    if policy.max_error is not None and scores.get("accepted_error", 0) > policy.max_error:
        yield (
            f"{scores['accepted_error']:.1%} of the accepted labels are wrong, over the limit of "
            f"{policy.max_error:.1%}."
        )
    if "unfamiliar" in failed:
        yield (
            f"{scores['unfamiliar']:.1%} of the rows are unfamiliar, where {policy.false_alarm:.1%}"
            " of ordinary rows would be."
        )


def _slices(evidence: Evidence) -> Iterator[str]:
    for slicing, parts in evidence.slice_scores.items():
        for score, fault in _FAULTS.items():
            named = [
                f"{name} ({scores[score]:.0%} of {scores['rows']:,} rows)"
                for name, scores in parts.items()
                if score in faults(scores, scores["effective_rows"], evidence.policy, len(parts))
            ]
            if named:
                more = f"; and {len(named) - _MOST_PARTS} more" * (len(named) > _MOST_PARTS)
                yield f"{fault} where {slicing.name!r} is {'; '.join(named[:_MOST_PARTS])}{more}."


def _drift(evidence: Evidence) -> Iterator[str]:
    if (table := evidence.drift) is not None:
        columns = table[:-2].sort_values("psi", ascending=False)  # without prediction and novelty
        if moved := columns.index[columns["drifted"] & (columns["psi"] >= _LARGE_PSI)].tolist():
            yield f"These rows have drifted from the training rows in {listed(moved)}."


def _few_rows(evidence: Evidence) -> Iterator[str]:
    rows, size = evidence.rows, evidence.effective_rows
    verdict = "too few to show a modest fault"
    if rows < _FEW_ROWS:
        yield f"Only {rows} row{'s judge' if rows > 1 else ' judges'} the model, {verdict}."
    elif size < _FEW_ROWS:
        yield f"Their groups or weights make these rows count as only {size}, {verdict}."
