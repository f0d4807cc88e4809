"""How far each score could be from its value on endless such rows: 95% intervals."""

from typing import Any

import numpy as np
import pandas as pd

from dubito.report.evidence import Evidence

Z = 1.96

_SHARES = ("accuracy", "coverage", "accepted", "unfamiliar")
_UP_TO_ONE = ("f1", "auroc", "ece", "rce", "tce")
_RESAMPLES = 50
_FEWEST_ROWS, _MOST_ROWS = 10, 3000
_MOST_SCORED = 500  # classes times resamples: each class has its own AUROC


def wilson(share: Any, rows: Any, z: float = Z) -> tuple[Any, Any]:
    """Wilson's interval for a share, which holds near 0 and 1 too."""
    center = (share + z**2 / (2 * rows)) / (1 + z**2 / rows)
    half = z * np.sqrt(share * (1 - share) / rows + z**2 / (4 * rows**2)) / (1 + z**2 / rows)
    return np.maximum(center - half, 0), np.minimum(center + half, 1)


def score_intervals(evidence: Evidence) -> dict[str, tuple[float, float]]:
    """Wilson's for shares of rows, and for the other scores 1.96 standard errors.

    Those are from a bootstrap of whole groups.
    """
    scores, rows, worth = evidence.scores, evidence.rows, evidence.effective_rows
    intervals = {name: wilson(scores[name], worth) for name in _SHARES if name in scores}
    if "accepted_error" in scores:
        intervals["accepted_error"] = wilson(scores["accepted_error"], scores["accepted"] * worth)
    resamples = min(_RESAMPLES, _MOST_SCORED // _classes(evidence))
    if rows < _FEWEST_ROWS or resamples < _RESAMPLES // 2:
        return intervals
    # The error of a score falls with the root of the rows, so small resamples serve many rows.
    rng, size = np.random.default_rng(0), min(rows, _MOST_ROWS)
    groups = list(pd.Series(range(rows)).groupby(evidence.sample.design.groups).indices.values())
    drawn = rng.integers(len(groups), size=(resamples, max(len(groups) * size // rows, 2)))
    resampled = [evidence.scores_of(np.concatenate([groups[i] for i in some])) for some in drawn]
    for name in scores.keys() - intervals.keys():
        values = [again[name] for again in resampled if name in again]
        if 2 * len(values) > resamples:
            half = Z * np.std(values, ddof=1) * np.sqrt(drawn.shape[1] / len(groups))
            least = -np.inf if name == "nll" and _classes(evidence) == 1 else 0
            most = 1 if name in _UP_TO_ONE or name.startswith("coverage_") else np.inf
            intervals[name] = max(scores[name] - half, least), min(scores[name] + half, most)
    return intervals


def _classes(evidence: Evidence) -> int:
    """1 for a regressor."""
    return len(getattr(evidence.model.target, "classes", [None]))
