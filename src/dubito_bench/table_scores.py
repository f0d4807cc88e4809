"""What runs measure of our methods on tables. The seed is also the number of the split.

`fit` holds an estimator's `method`, `effort` and, as a dictionary, `config`.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from dubito import metrics
from dubito.arrays import Array, Floats
from dubito.config import Config
from dubito.estimators import Classifier, Regressor
from dubito_bench.harness.suite import Figures, Workspace
from dubito_bench.public.tables import Split, load_split, row_hashes

Estimator = TypeVar("Estimator", Classifier, Regressor)

_MAX_ERROR = 0.05
_WRONG_UNIT = 1000
_NOISE_ROWS = 2_000
_MOST_CODES = 10  # a numeric column with no more values than this is taken for a category


def fitted(kind: type[Estimator], fit: Mapping[str, Any], seed: int, X: Any, y: Any) -> Estimator:
    keywords = {**fit, "config": Config.from_json(dict(fit.get("config", {})))}
    return kind(**keywords, random_state=seed, n_jobs=1, verbose=False).fit(X, y)


def regression_scores(
    workspace: Workspace, seed: int, table: str, fit: Mapping[str, Any], gap: bool = False
) -> Figures:
    split = load_split(workspace.data, table, seed, gap=gap)
    model = fitted(Regressor, fit, seed, split.X_train, split.y_train)
    answers = model.assess(split.X_test)
    return {
        **_shared_scores(model, split, seed),
        **regression_errors(split.y_test, answers["prediction"], answers["std"]),
        "coverage": split.y_test.between(answers["lower"], answers["upper"]).mean(),
    }


def regression_errors(y: pd.Series, mean: Floats | pd.Series, std: Floats | pd.Series) -> Figures:
    return {
        "rmse": metrics.rmse(y, mean),
        "rce": metrics.rce(y, mean, std),
        "tce": metrics.tce(y, mean, std),
    }


def classification_scores(
    workspace: Workspace, seed: int, table: str, fit: Mapping[str, Any]
) -> Figures:
    """Quality, and how well the answers of `assess` keep their promises."""
    split = load_split(workspace.data, table, seed)
    model = fitted(Classifier, fit, seed, split.X_train, split.y_train)
    X, y = split.X_test, split.y_test.to_numpy()

    def covered(*, per_class: bool) -> Array:
        sets = model.assess(X, per_class=per_class)["prediction_set"]
        return np.array([label in labels for label, labels in zip(y, sets, strict=True)])

    wrong, is_rare = model.predict(X) != y, y == split.y_train.value_counts().idxmin()
    accepted = (model.assess(X, max_error=_MAX_ERROR)["decision"] == "accept").to_numpy()
    return _shared_scores(model, split, seed) | {
        "accuracy": 1 - wrong.mean(),
        "ece": metrics.ece(np.searchsorted(model.classes_, y), model.predict_proba(X)),
        "coverage": covered(per_class=False).mean(),
        "rare_class_coverage": covered(per_class=True)[is_rare].mean(),
        "accepted": accepted.mean(),
        "accepted_error": wrong[accepted].sum() / max(accepted.sum(), 1),
    }


def scores_against_noise(
    workspace: Workspace, seed: int, table: str, fit: Mapping[str, Any]
) -> Figures:
    """The columns of tables 5 and 6 of Wang et al."""
    split = load_split(workspace.data, table, seed)
    model = fitted(Classifier, fit, seed, split.X_train, split.y_train)
    noise = white_noise(split.X_train, np.random.default_rng(seed))
    labels = np.searchsorted(model.classes_, split.y_test)
    ordinary, strange = model.predict_proba(split.X_test), model.predict_proba(noise)
    return {
        "f1": metrics.f1(labels, ordinary),
        "auroc": metrics.auroc(labels, ordinary),
        "nll": metrics.nll(labels, ordinary),
        "certainty": ordinary.max(axis=1).mean(),
        "delta_certainty": metrics.delta_certainty(ordinary, strange),
        "noise_auroc": _novelty_auroc(model, split.X_test, noise),
        "leaked": row_hashes(split.X_test).isin(row_hashes(split.X_train)).mean(),
    }


def white_noise(X: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Independent columns: Gaussian with a number's mean and spread, and even over categories."""

    def like(column: pd.Series) -> Array:
        if is_numeric_dtype(column) and column.nunique() > _MOST_CODES:
            return rng.normal(column.mean(), column.std(), _NOISE_ROWS)
        return rng.choice(np.asarray(column.dropna().unique()), _NOISE_ROWS)

    return pd.DataFrame({name: like(column) for name, column in X.items()})


def _novelty_auroc(model: Classifier | Regressor, X: pd.DataFrame, noise: pd.DataFrame) -> float:
    return metrics.ood_auroc(*(model.assess(rows)["novelty_score"] for rows in (X, noise)))


def _shared_scores(model: Classifier | Regressor, split: Split, seed: int) -> Figures:
    X, rng = split.X_test, np.random.default_rng(seed)
    first_number = next(str(name) for name in X if is_numeric_dtype(X[name]))

    def unfamiliar(rows: pd.DataFrame) -> float:
        return float((model.assess(rows)["decision"] == "unfamiliar").mean())

    return {
        "nll": -model.log_likelihood(X, split.y_test).mean(),
        "false_alarms": unfamiliar(X),
        "wrong_unit_flagged": unfamiliar(X.assign(**{first_number: _WRONG_UNIT * X[first_number]})),
        "shuffled_flagged": unfamiliar(pd.DataFrame({c: rng.permutation(X[c]) for c in X})),
        "noise_auroc": _novelty_auroc(model, X, white_noise(split.X_train, rng)),
    }
