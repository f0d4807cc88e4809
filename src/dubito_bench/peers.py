"""The usual choices on tables. Each takes a split and a seed, and gives its test scores."""

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from dubito import metrics
from dubito.arrays import Floats
from dubito.errors import InputError
from dubito_bench.harness.suite import Figures, Workspace
from dubito_bench.public.tables import UCI, Split, load_split
from dubito_bench.table_scores import regression_errors

_STOPPING_SHARE = 0.15
_NGBOOST_BATCH = 4_000  # rows for each tree; its exact trees are too slow on all of a large table


def catboost_regression(split: Split, seed: int) -> Figures:
    from catboost import CatBoostRegressor

    X, X_stop, y, y_stop = _with_stopping_rows(split, seed)
    centre, scale = y.mean(), y.std()
    model = CatBoostRegressor(
        loss_function="RMSEWithUncertainty",
        iterations=2000,
        early_stopping_rounds=100,
        random_seed=seed,
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
    ).fit(X, (y - centre) / scale, eval_set=(X_stop, (y_stop - centre) / scale))
    mean, variance = model.predict(split.X_test).T
    return _gaussian(split.y_test, centre + scale * mean, scale * np.sqrt(variance))


def ngboost_regression(split: Split, seed: int) -> Figures:
    from ngboost import NGBRegressor

    X, X_stop, y, y_stop = (part.to_numpy() for part in _with_stopping_rows(split, seed))
    model = NGBRegressor(
        n_estimators=1000,
        learning_rate=0.02 if len(y) < _NGBOOST_BATCH else 0.1,
        minibatch_frac=min(1.0, _NGBOOST_BATCH / len(y)),
        random_state=seed,
        verbose=False,
    ).fit(X, y, X_val=X_stop, Y_val=y_stop, early_stopping_rounds=50)
    predicted = model.pred_dist(split.X_test.to_numpy(), max_iter=model.best_val_loss_itr + 1)
    return _gaussian(split.y_test, predicted.loc, predicted.scale)


def catboost_classification(split: Split, seed: int) -> Figures:
    from catboost import CatBoostClassifier

    text = _categories(split.X_train)
    X, X_test = (
        part.select_dtypes("number").join(part[text].fillna("missing"))
        for part in (split.X_train, split.X_test)
    )
    model = CatBoostClassifier(
        random_seed=seed, thread_count=1, verbose=False, allow_writing_files=False
    ).fit(X, split.y_train.astype(str), cat_features=text)
    labels = np.searchsorted(model.classes_, split.y_test.astype(str))
    probabilities = model.predict_proba(X_test)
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


def _with_stopping_rows(
    split: Split, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame, pd.Series, pd.Series]:
    X, X_stop, y, y_stop = train_test_split(
        split.X_train, split.y_train, test_size=_STOPPING_SHARE, random_state=seed
    )
    return X, X_stop, y, y_stop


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
    """A run. The seed is also the number of the split."""
    split = load_split(workspace.data, table, seed, gap=gap)
    try:
        return _PEERS[peer, table in UCI](split, seed)
    except ImportError as error:
        raise InputError(f"{peer} needs: pip install 'dubito[bench]'.") from error
