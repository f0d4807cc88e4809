"""Scores on tables, of our methods and of their peers. The seed is also the split's number.

`fit` holds an estimator's `method`, `effort` and, as a dictionary, `config`.
"""

import time
from collections.abc import Mapping
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupShuffleSplit, train_test_split
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from dubito import Classifier, Config, Regressor, metrics
from dubito.arrays import Array, Floats
from dubito.errors import InputError
from dubito_bench.datasets import UCI, Split, load_split, row_hashes
from dubito_bench.internals import without_fallback
from dubito_bench.results import Results
from dubito_bench.rivals import watching_students
from dubito_bench.suite import Figures, Workspace, prefixed

Estimator = TypeVar("Estimator", Classifier, Regressor)

_OF_THE_CHOSEN = {"cost": "multiply_adds", "architecture": "architecture"}
_MAX_ERROR = 0.05
_WRONG_UNIT = 1000
_NOISE_ROWS = 2_000
MAX_CODES = 10  # a numeric column with no more values than this is taken for a category
_AIMS = {"coverage": (0.88, 0.94), "false_alarms": (0.03, 0.06)}
_VALIDATION_FRACTION = 0.15
_NGBOOST_BATCH = 4_000  # rows for each tree; its exact trees are too slow on all of a large table


def fitted(
    kind: type[Estimator], fit: Mapping[str, Any], seed: int, X: Any, y: Any, groups: Any = None
) -> Estimator:
    keywords = {**fit, "config": Config.from_json(dict(fit.get("config", {})))}
    return kind(**keywords, random_state=seed, n_jobs=1, verbose=False).fit(X, y, groups=groups)


def _fitted_with_rivals(
    kind: type[Estimator], fit: Mapping[str, Any], seed: int, split: Split
) -> tuple[Estimator, Figures]:
    """For `auto`, also the scores of what could have been served with less of a search."""
    began = time.process_time()
    with watching_students() as watched:
        model = fitted(kind, fit, seed, split.X_train, split.y_train)
    figures = {
        "cpu_seconds": time.process_time() - began,
        "held_out_nll": model.held_out_scores_["nll"],
    }
    for name, (rival, cost) in watched.rivals(students=kind is Classifier):
        nll = -rival.log_likelihood(split.X_test, split.y_test).mean()
        figures |= prefixed(name, {"nll": nll, "cost": cost})
    chosen = model.search_results_[:1].to_dict("records")
    return model, figures | {new: row[old] for row in chosen for new, old in _OF_THE_CHOSEN.items()}


def regression_scores(
    workspace: Workspace, seed: int, table: str, fit: Mapping[str, Any], gap: bool = False
) -> Figures:
    split = load_split(workspace.data, table, seed, gap=gap)
    model, of_fit = _fitted_with_rivals(Regressor, fit, seed, split)
    if gap:  # it is the methods' own uncertainty that these splits compare
        model = without_fallback(model)
    answers = model.assess(split.X_test)
    return {
        **of_fit,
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
    """Quality, and the coverage, error rate and false alarms of `assess`."""
    split = load_split(workspace.data, table, seed)
    model, of_fit = _fitted_with_rivals(Classifier, fit, seed, split)
    X, y = split.X_test, split.y_test.to_numpy()

    def covered(*, per_class: bool) -> Array:
        sets = model.assess(X, per_class=per_class)["prediction_set"]
        return np.array([label in labels for label, labels in zip(y, sets, strict=True)])

    wrong, is_rare = model.predict(X) != y, y == split.y_train.value_counts().idxmin()
    accepted = (model.assess(X, max_error=_MAX_ERROR)["decision"] == "accept").to_numpy()
    return (
        of_fit
        | _shared_scores(model, split, seed)
        | {
            "accuracy": 1 - wrong.mean(),
            "ece": metrics.ece(np.searchsorted(model.classes_, y), model.predict_proba(X)),
            "coverage": covered(per_class=False).mean(),
            "rare_class_coverage": covered(per_class=True)[is_rare].mean(),
            "accepted": accepted.mean(),
            "accepted_error": wrong[accepted].sum() / max(accepted.sum(), 1),
        }
    )


def scores_against_noise(
    workspace: Workspace, seed: int, table: str, fit: Mapping[str, Any]
) -> Figures:
    """The columns of tables 5 and 6 of Wang et al."""
    split = load_split(workspace.data, table, seed)
    model = fitted(Classifier, fit, seed, split.X_train, split.y_train)
    noise = white_noise(split.X_train, np.random.default_rng(seed))
    labels = np.searchsorted(model.classes_, split.y_test)
    clean, ood = model.predict_proba(split.X_test), model.predict_proba(noise)
    return {
        "f1": metrics.f1(labels, clean),
        "auroc": metrics.auroc(labels, clean),
        "nll": metrics.nll(labels, clean),
        "certainty": clean.max(axis=1).mean(),
        "delta_certainty": metrics.delta_certainty(clean, ood),
        "noise_auroc": _novelty_auroc(model, split.X_test, noise),
        "leaked": row_hashes(split.X_test).isin(row_hashes(split.X_train)).mean(),
    }


def white_noise(X: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Independent columns: Gaussian with a number's mean and spread, and even over categories."""

    def like(column: pd.Series) -> Array:
        if is_numeric_dtype(column) and column.nunique() > MAX_CODES:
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


def coverage_summary(tables: Mapping[str, Results]) -> str:
    """A sentence for each figure: its mean over the tables, and those that miss the aim."""
    sentences = []
    for figure, (least, most) in _AIMS.items():
        found = {name: group.mean(figure) for name, group in tables.items() if group.has(figure)}
        outside = [f"{name} ({x:.3f})" for name, x in found.items() if not least <= x <= most]
        if found:
            sentences.append(
                f"Mean {figure.replace('_', ' ')}: {fmean(found.values()):.3f}. "
                f"Outside the aim of {least} to {most}: {', '.join(outside) or 'none'}."
            )
    return " ".join(sentences)


def catboost_regression(split: Split, seed: int) -> Figures:
    from catboost import CatBoostRegressor

    X, X_val, y, y_val = _validation_split(split, seed)
    centre, scale = y.mean(), y.std()
    model = CatBoostRegressor(
        loss_function="RMSEWithUncertainty",
        iterations=2000,
        early_stopping_rounds=100,
        random_seed=seed,
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
    ).fit(X, (y - centre) / scale, eval_set=(X_val, (y_val - centre) / scale))
    mean, variance = model.predict(split.X_test).T
    return _gaussian(split.y_test, centre + scale * mean, scale * np.sqrt(variance))


def catboost_intervals(split: Split, seed: int, groups: pd.Series, coverage: float) -> Floats:
    """[row, 2] conformalised quantile regression (Romano, Patterson and Candès, 2019).

    The held-out groups both stop the training and calibrate, and no end is below the least target.
    """
    from catboost import CatBoostRegressor

    X, y = split.X_train, split.y_train
    own, held = next(GroupShuffleSplit(test_size=0.2, random_state=seed).split(X, y, groups))
    X_held, y_held = X.iloc[held], y.iloc[held]
    low, high = (
        CatBoostRegressor(
            loss_function=f"Quantile:alpha={level:g}",
            early_stopping_rounds=100,
            random_seed=seed,
            thread_count=1,
            verbose=False,
            allow_writing_files=False,
        ).fit(X.iloc[own], y.iloc[own], eval_set=(X_held, y_held))
        for level in ((1 - coverage) / 2, (1 + coverage) / 2)
    )
    excess = np.maximum(low.predict(X_held) - y_held, y_held - high.predict(X_held))
    margin = np.quantile(excess, min(coverage * (1 + 1 / len(held)), 1), method="higher")
    ends = low.predict(split.X_test) - margin, high.predict(split.X_test) + margin
    intervals: Floats = np.sort(np.column_stack(ends)).clip(min=y.min())
    return intervals


def interval_scores(y: pd.Series, intervals: Floats, coverage: float) -> Figures:
    """The interval score (Gneiting and Raftery, 2007) is the width, plus a fine for each miss."""
    lower, upper = intervals.T
    missed_by = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    return {
        "interval_score": (upper - lower + 2 / (1 - coverage) * missed_by).mean(),
        "above": (y > upper).mean(),
        "negative": (lower < 0).mean(),
    }


def ngboost_regression(split: Split, seed: int) -> Figures:
    from ngboost import NGBRegressor

    X, X_val, y, y_val = (part.to_numpy() for part in _validation_split(split, seed))
    model = NGBRegressor(
        n_estimators=1000,
        learning_rate=0.02 if len(y) < _NGBOOST_BATCH else 0.1,
        minibatch_frac=min(1.0, _NGBOOST_BATCH / len(y)),
        random_state=seed,
        verbose=False,
    ).fit(X, y, X_val=X_val, Y_val=y_val, early_stopping_rounds=50)
    predicted = model.pred_dist(split.X_test.to_numpy(), max_iter=model.best_val_loss_itr + 1)
    return _gaussian(split.y_test, predicted.loc, predicted.scale)


def fit_catboost(split: Split, seed: int) -> Any:
    """A classifier with CatBoost's defaults, and text columns as categories."""
    from catboost import CatBoostClassifier

    X = split.X_train
    return CatBoostClassifier(
        random_seed=seed, thread_count=1, verbose=False, allow_writing_files=False
    ).fit(catboost_frame(X, X), split.y_train.astype(str), cat_features=_categories(X))


def catboost_frame(X: pd.DataFrame, X_train: pd.DataFrame) -> pd.DataFrame:
    """CatBoost refuses a missing value in a category."""
    return X.select_dtypes("number").join(X[_categories(X_train)].fillna("missing"))


def catboost_classification(split: Split, seed: int) -> Figures:
    model = fit_catboost(split, seed)
    labels = np.searchsorted(model.classes_, split.y_test.astype(str))
    probabilities = model.predict_proba(catboost_frame(split.X_test, split.X_train))
    return {
        "nll": log_loss(labels, probabilities),
        "f1": metrics.f1(labels, probabilities),
        "auroc": metrics.auroc(labels, probabilities),
    }


def logistic_regression(split: Split, seed: int) -> Figures:
    tuned = GridSearchCV(
        LogisticRegression(max_iter=2000), {"C": np.logspace(-3, 2, 11)}, scoring="neg_log_loss"
    )
    model = _linear(split.X_train, tuned).fit(split.X_train, split.y_train)
    return {"nll": log_loss(split.y_test, model.predict_proba(split.X_test))}


def _linear(X: pd.DataFrame, model: object) -> Pipeline:
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    columns = make_column_transformer(
        (numbers, list(X.select_dtypes("number"))),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), _categories(X)),
    )
    return make_pipeline(columns, model)


def _categories(X: pd.DataFrame) -> list[str]:
    """The text columns, less identifiers."""
    return [str(name) for name in X.select_dtypes(exclude="number") if not X[name].is_unique]


def _validation_split(
    split: Split, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame, pd.Series, pd.Series]:
    X, X_val, y, y_val = train_test_split(
        split.X_train, split.y_train, test_size=_VALIDATION_FRACTION, random_state=seed
    )
    return X, X_val, y, y_val


def _gaussian(y: pd.Series, mean: Floats, std: Floats) -> Figures:
    return {"nll": -stats.norm.logpdf(y, mean, std).mean()} | regression_errors(y, mean, std)


_PEERS = {
    ("catboost", False): catboost_classification,
    ("linear", False): logistic_regression,
    ("catboost", True): catboost_regression,
    ("ngboost", True): ngboost_regression,
}


def peer_scores(
    workspace: Workspace, seed: int, table: str, peer: str, gap: bool = False
) -> Figures:
    """Test scores of CatBoost, NGBoost or logistic regression."""
    split = load_split(workspace.data, table, seed, gap=gap)
    try:
        return _PEERS[peer, table in UCI](split, seed)
    except ImportError as error:
        raise InputError(f"{peer} needs: pip install 'dubito[bench]'.") from error


def is_covered(answers: pd.DataFrame, y: Array) -> Array:
    """[row] whether the target is in the set or the interval that `assess` gave."""
    if "prediction_set" in answers:
        return np.array([t in each for t, each in zip(y, answers["prediction_set"], strict=True)])
    return ((answers["lower"] <= y) & (y <= answers["upper"])).to_numpy()
