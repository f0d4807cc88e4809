"""What is wrong with a model on the rows that judge it: the sentences that open the report."""

from collections.abc import Iterator, Mapping
from statistics import NormalDist

import numpy as np

from dubito.data.names import listed
from dubito.data.targets import Labels
from dubito.display import format_score
from dubito.findings.neglect import neglect_warnings
from dubito.predictive.classification import choose
from dubito.report.evidence import Evidence
from dubito.report.intervals import wilson

_FEW_ROWS = 100
_FEW_ACCEPTED = 0.25
_SMALL_GAP, _LARGE_GAP = 0.02, 0.05  # in coverage: too small to matter, and too large to pass over
_CLASS_GAP = 0.15  # no label is promised its own coverage, so only a large gap counts
_LARGE_PSI = 0.1
_LARGE_BIAS = 0.05  # of a total
_LARGE_ECE = 0.05
_MOST_PARTS = 5
_FAULTS = {"coverage": "Coverage is low", "unfamiliar": "Many rows are unfamiliar"}


def concerns(evidence: Evidence) -> list[str]:
    """The gravest first. A gap that chance would explain is passed over, unless it is large."""
    is_classifier = isinstance(evidence.model.target, Labels)
    found = [
        *(_of_labels if is_classifier else _of_values)(evidence),
        *_of_decisions(evidence),
        *_of_slices(evidence),
        *_of_drift(evidence),
    ]
    if evidence.rows >= _FEW_ROWS > evidence.effective_rows:
        found.append(
            f"Their groups or weights make these rows count as only {evidence.effective_rows}, "
            "too few to show a modest fault."
        )
    elif evidence.rows < _FEW_ROWS:
        found.append(
            f"Only {evidence.rows} row{'s judge' if evidence.rows > 1 else ' judges'} the model, "
            "too few to show a modest fault."
        )
    return found


def _of_labels(evidence: Evidence) -> Iterator[str]:
    target, scores, labels = evidence.model.target, evidence.scores, evidence.sample.targets
    assert isinstance(target, Labels)
    probabilities, classes = evidence.outcomes.summary.probabilities, target.classes.tolist()
    decided, weights = choose(probabilities, evidence.policy).labels, evidence.weights
    outcomes = np.array(
        [
            np.bincount(given, weights * counted, len(classes))
            for given, counted in ((labels, 1), (decided, 1), (labels, labels == decided))
        ],
        float,
    )
    counts, is_mixed = outcomes[0], (labels != labels[0]).any()
    if is_mixed and (decided == decided[0]).all():
        yield f"The model predicts {classes[decided[0]]!r} for every row."
    elif is_mixed and evidence.policy.costs is not None:
        blind = counts @ np.array(evidence.policy.costs) / len(labels)
        if scores["cost"] >= blind.min():
            yield (
                f"A row costs {format_score(scores['cost'], 3)}, and always deciding "
                f"{classes[blind.argmin()]!r} would cost {format_score(blind.min(), 3)}."
            )
    elif is_mixed and scores["accuracy"] <= counts.max() / len(labels):
        yield (
            f"An accuracy of {scores['accuracy']:.1%} is no better than always saying "
            f"{classes[counts.argmax()]!r}, which gives {counts.max() / len(labels):.1%}."
        )
    yield from neglect_warnings(outcomes, target.classes) or _of_class_coverage(evidence, classes)
    expected, actual, worth = weights @ probabilities, counts, evidence.effective_rows / len(labels)
    spread = np.sqrt(weights @ (probabilities * (1 - probabilities)) / worth) + 1
    # Two labels are off by the same number of rows, which means more for the rarer.
    worst = actual.argmin() if len(classes) == 2 else (np.abs(actual - expected) / spread).argmax()
    gap = abs(actual[worst] - expected[worst])
    if gap > max(_z(10 * len(classes)) * spread[worst], 2 * _LARGE_BIAS * expected[worst]):
        yield (
            f"The probabilities expect {expected[worst]:,.0f} rows of {classes[worst]!r}, and "
            f"there are {actual[worst]:,.0f}. Calibrate on recent rows."
        )
    elif scores["ece"] > _LARGE_ECE + 1 / np.sqrt(evidence.effective_rows):
        yield (
            f"Confidence and accuracy are {100 * scores['ece']:.1f} points apart on average (ECE). "
            "Calibrate on recent rows."
        )


def _of_class_coverage(evidence: Evidence, classes: list[object]) -> Iterator[str]:
    """Under costs the sets decide little, and the user has already weighed the labels."""
    policy, labels = evidence.policy, evidence.sample.targets
    if policy.costs is not None and not policy.per_class:
        return
    is_covered = evidence.answers["prediction_set"][np.arange(len(labels)), labels]
    rows = np.bincount(labels)
    present = np.flatnonzero(rows)
    shares = np.array(
        [np.average(is_covered, weights=evidence.weights * (labels == i)) for i in present]
    )
    worth = np.array([evidence.sample.design.take(labels == i).effective_rows for i in present])
    highest = wilson(shares, worth, _z(len(present)))[1]
    worst = int(highest.argmin())
    if highest[worst] < policy.coverage - (_SMALL_GAP if policy.per_class else _CLASS_GAP):
        remedy = "Calibrate on recent rows" if policy.per_class else "Use per_class (--per-class)"
        yield (
            f"The sets hold the truth for only {shares[worst]:.0%} of the "
            f"{rows[present[worst]]:,} rows of {classes[present[worst]]!r}. {remedy}."
        )


def _of_values(evidence: Evidence) -> Iterator[str]:
    actual, predicted = evidence.sample.targets, evidence.answers["prediction"]
    if len(actual) < 2:
        return
    mean, weights = evidence.outcomes.mean, evidence.sample.weights
    errors, deviations = predicted - actual, actual - mean(actual)
    spread = np.sqrt(mean(deviations**2))
    if evidence.scores["rmse"] >= spread > 0:
        yield (
            f"An RMSE of {format_score(evidence.scores['rmse'], 3)} is no better than always "
            f"predicting these rows' mean, which gives {format_score(spread, 3)}."
        )
    if abs(mean(errors)) > max(
        3 * evidence.sample.design.standard_error(errors), _LARGE_BIAS * mean(abs(actual))
    ):
        yield (
            f"The predictions are too {'high' if mean(errors) > 0 else 'low'}: they total "
            f"{format_score(float(weights @ predicted))}, and the true values "
            f"{format_score(float(weights @ actual))}."
        )


def _of_decisions(evidence: Evidence) -> Iterator[str]:
    scores, policy, rows = evidence.scores, evidence.policy, evidence.effective_rows
    if not scores["accepted"]:
        yield "No row is accepted: every one is referred or unfamiliar."
    elif scores["accepted"] < _FEW_ACCEPTED:
        yield f"Only {scores['accepted']:.1%} of the rows are accepted."
    is_large = scores["coverage"] < policy.coverage - _LARGE_GAP
    if is_large or _covers_too_few(scores, rows, evidence, _z(1)):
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
    if _flags_too_many(scores, rows, evidence, _z(1)):
        yield (
            f"{scores['unfamiliar']:.1%} of the rows are unfamiliar, where {policy.false_alarm:.1%}"
            " of ordinary rows would be."
        )


def _of_slices(evidence: Evidence) -> Iterator[str]:
    for slicing, parts in evidence.slice_scores.items():
        faults = [slice_faults(evidence, scores, len(parts)) for scores in parts.values()]
        for score, fault in _FAULTS.items():
            named = [
                f"{name} ({scores[score]:.0%} of {scores['rows']:,} rows)"
                for (name, scores), faulty in zip(parts.items(), faults, strict=True)
                if score in faulty
            ]
            if named:
                more = f"; and {len(named) - _MOST_PARTS} more" * (len(named) > _MOST_PARTS)
                yield f"{fault} where {slicing.name!r} is {'; '.join(named[:_MOST_PARTS])}{more}."


def slice_faults(evidence: Evidence, scores: Mapping[str, float], parts: int) -> set[str]:
    """The scores of one of several `parts` that break a promise by more than chance."""
    checks = {"coverage": _covers_too_few, "unfamiliar": _flags_too_many}
    return {
        name
        for name, fails in checks.items()
        if fails(scores, scores["effective_rows"], evidence, _z(parts))
    }


def _of_drift(evidence: Evidence) -> Iterator[str]:
    if (table := evidence.drift) is not None:
        columns = table[:-2].sort_values("psi", ascending=False)
        if moved := columns.index[columns["drifted"] & (columns["psi"] >= _LARGE_PSI)].tolist():
            yield f"These rows have drifted from the training rows in {listed(moved)}."


def _covers_too_few(scores: Mapping[str, float], rows: float, evidence: Evidence, z: float) -> bool:
    asked = evidence.policy.coverage
    highest = wilson(scores["coverage"], rows, z)[1]
    return bool(highest < asked and scores["coverage"] < asked - _SMALL_GAP)


def _flags_too_many(scores: Mapping[str, float], rows: float, evidence: Evidence, z: float) -> bool:
    share, asked = scores.get("unfamiliar", 0.0), evidence.policy.false_alarm
    return bool(wilson(share, rows, z)[0] > asked and share > 2 * asked)


def _z(tests: int) -> float:
    """The one-sided bound that any of so many sound scores passes 5% of the time."""
    return -NormalDist().inv_cdf(0.05 / tests)
