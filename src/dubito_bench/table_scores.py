"""Scores on tables, of our own methods. The seed is also the split's number.

`fit` holds an estimator's `method`, `effort` and, as a dictionary, `config`.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from dubito import Classifier, Config, Regressor, metrics
from dubito.arrays import Array, Floats
from dubito_bench.datasets import load_split, row_hashes
from dubito_bench.internals import without_fallback
from dubito_bench.suite import Figures, Workspace

Estimator = TypeVar("Estimator", Classifier, Regressor)

_NOISE_ROWS = 2_000
MAX_CODES = 10  # a numeric column with no more values than this is taken for a category


def fitted(kind: type[Estimator], fit: Mapping[str, Any], seed: int, X: Any, y: Any) -> Estimator:
    keywords = {**fit, "config": Config.from_json(dict(fit.get("config", {})))}
    return kind(**keywords, random_state=seed, n_jobs=1, verbose=False).fit(X, y)


def regression_scores(
    workspace: Workspace, seed: int, table: str, fit: Mapping[str, Any], gap: bool = False
) -> Figures:
    split = load_split(workspace.data, table, seed, gap=gap)
    model = fitted(Regressor, fit, seed, split.X_train, split.y_train)
    if gap:  # it is the methods' own uncertainty that these splits compare
        model = without_fallback(model)
    nll = -model.log_likelihood(split.X_test, split.y_test).mean()
    return {"nll": nll} | regression_errors(split.y_test, *model.predict(split.X_test, True))


def regression_errors(y: pd.Series, mean: Floats, std: Floats) -> Figures:
    return {"rmse": metrics.rmse(y, mean), "tce": metrics.tce(y, mean, std)}


def scores_against_noise(
    workspace: Workspace, seed: int, table: str, fit: Mapping[str, Any]
) -> Figures:
    """The columns of tables 5 and 6 of Wang et al."""
    split = load_split(workspace.data, table, seed)
    model = fitted(Classifier, fit, seed, split.X_train, split.y_train)
    noise = white_noise(split.X_train, np.random.default_rng(seed))
    labels = np.searchsorted(model.classes_, split.y_test)
    clean, ood = model.predict_proba(split.X_test), model.predict_proba(noise)
    novelty = (model.assess(rows)["novelty_score"] for rows in (split.X_test, noise))
    return {
        "f1": metrics.f1(labels, clean),
        "auroc": metrics.auroc(labels, clean),
        "nll": metrics.nll(labels, clean),
        "certainty": clean.max(axis=1).mean(),
        "delta_certainty": metrics.delta_certainty(clean, ood),
        "noise_auroc": metrics.ood_auroc(*novelty),
        "leaked": row_hashes(split.X_test).isin(row_hashes(split.X_train)).mean(),
    }


def white_noise(X: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Independent columns: Gaussian with a number's mean and spread, and even over categories."""

    def like(column: pd.Series) -> Array:
        if is_numeric_dtype(column) and column.nunique() > MAX_CODES:
            return rng.normal(column.mean(), column.std(), _NOISE_ROWS)
        return rng.choice(np.asarray(column.dropna().unique()), _NOISE_ROWS)

    return pd.DataFrame({name: like(column) for name, column in X.items()})


def is_covered(answers: pd.DataFrame, y: Array) -> Array:
    """[row] whether the target is in the set or the interval that `assess` gave."""
    if "prediction_set" in answers:
        return np.array([t in each for t, each in zip(y, answers["prediction_set"], strict=True)])
    return ((answers["lower"] <= y) & (y <= answers["upper"])).to_numpy()
