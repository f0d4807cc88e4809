"""Other people's methods on tables: as they come, and for the arena trained with our own care."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, special, stats
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import log_loss, make_scorer
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from dubito import metrics
from dubito.arrays import Array, Floats
from dubito_bench.datasets import UCI, Split, load_split
from dubito_bench.suite import Figures, Workspace
from dubito_bench.table_scores import regression_errors

Predictor = Callable[[pd.DataFrame], Floats]  # [row, class] probabilities, or [row] means

AUTOGLUON = "DUBITO_AUTOGLUON"
"""The variable that names the Python of an environment with AutoGluon."""

_FOLDS = 5
_MOST_CATEGORIES = 32  # with more, CatBoost's statistics of their combinations take too long
_VALIDATION_FRACTION = 0.15
_NGBOOST_BATCH = 4_000  # rows for each tree; its exact trees are too slow on all of a large table


class Answers(NamedTuple):
    """What a method's answers came to on each test row."""

    losses: Floats  # the NLL of a label, or the squared error of a number
    covered: Array
    widths: Array  # of the set or the interval


def cross_fitted(peer: str, split: Split, seed: int, is_labels: bool, coverage: float) -> Answers:
    """The mean of a model for each fold, calibrated and made conformal on the rows left out."""
    y, y_test = _targets(split, is_labels)
    left_out, tests = np.zeros((len(y), y.max() + 1) if is_labels else len(y)), []
    for held, fold in _folds(split, seed, is_labels):
        predict = {"catboost": _boosted, "linear": _linear}[peer](fold, seed, is_labels)
        left_out[held] = predict(fold.X_test)
        tests.append(predict(split.X_test))
    return _conformal(left_out, y, np.mean(tests, axis=0), y_test, coverage)


def one_row_calls(split: Split, seed: int, is_labels: bool) -> dict[str, Callable[[], object]]:
    """Each peer's answer to one test row, from a single fold's model, in its quickest form."""
    (_, fold), row = next(_folds(split, seed, is_labels)), split.X_test.head(1)
    model, linear = _early_stopped(fold, seed, is_labels), _linear(fold, seed, is_labels)
    cells = catboost_frame(row, fold.X_train).to_numpy(object)[0].tolist()
    boosted = model.predict_proba if is_labels else model.predict
    return {"catboost": lambda: boosted(cells, thread_count=1), "linear": lambda: linear(row)}


def autogluon(
    folder: Path, split: Split, is_labels: bool, seconds: float, coverage: float
) -> tuple[Answers, float]:
    """Its answers after a fit of so many seconds, and the processor seconds that it took."""
    y, y_test = _targets(split, is_labels)
    folder.mkdir(parents=True, exist_ok=True)
    split.X_train.assign(_target=y).to_csv(folder / "train.csv", index=False)
    split.X_test.to_csv(folder / "test.csv", index=False)
    problem_type = ("multiclass" if y.max() > 1 else "binary") if is_labels else "regression"
    subprocess.run(_autogluon_command("fit", folder, problem_type, seconds), check=True)
    with np.load(folder / "answers.npz") as saved:
        return _conformal(saved["left_out"], y, saved["test"], y_test, coverage), saved["seconds"]


@contextmanager
def autogluon_server(folder: Path) -> Iterator[Callable[[], object]]:
    """A call that has the model in this folder answer one row."""
    command, pipe = _autogluon_command("serve", folder), subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as server:

        def answer() -> None:
            assert server.stdin
            assert server.stdout
            server.stdin.write(b"\n")
            if not server.stdout.readline():
                raise RuntimeError("AutoGluon's process ended without an answer.")

        yield answer


def _autogluon_command(*arguments: object) -> list[str]:
    script = Path(__file__).with_name("autogluon_script.py")
    return [os.environ[AUTOGLUON], "-I", *map(str, (script, *arguments))]


def _targets(split: Split, is_labels: bool) -> list[Array]:
    """Of the training and the test rows, with labels as their numbers."""
    parts = [split.y_train.to_numpy(), split.y_test.to_numpy()]
    return [np.searchsorted(np.unique(parts[0]), y) for y in parts] if is_labels else parts


def _folds(split: Split, seed: int, is_labels: bool) -> Iterator[tuple[Array, Split]]:
    """The positions of the training rows that each fold leaves out, and that fold."""
    X, (y, _) = split.X_train, _targets(split, is_labels)
    folds = (StratifiedKFold if is_labels else KFold)(_FOLDS, shuffle=True, random_state=seed)
    for own, held in folds.split(X, y):
        yield held, Split(X.iloc[own], pd.Series(y[own]), X.iloc[held], pd.Series(y[held]))


def _conformal(left_out: Floats, y: Array, test: Floats, y_test: Array, coverage: float) -> Answers:
    conformal = _sets if left_out.ndim == 2 else _intervals
    return conformal(left_out, y, test, y_test, coverage * (1 + 1 / len(y)))


def _sets(left_out: Floats, y: Array, test: Floats, y_test: Array, level: float) -> Answers:
    """After temperature scaling. As in ours, the likeliest label is in every set."""

    def nlls(probabilities: Floats, factor: float) -> Floats:
        return np.asarray(-special.log_softmax(factor * np.log(probabilities + 1e-12), axis=1))

    def of_truth(values: Array, labels: Array) -> Array:
        return values[np.arange(len(labels)), labels]

    best = optimize.minimize_scalar(
        lambda f: of_truth(nlls(left_out, f), y).mean(), bounds=(0.2, 5)
    )
    held, new = nlls(left_out, best.x), nlls(test, best.x)
    scores, new_scores = (np.where(n == n.min(axis=1, keepdims=True), 0, n) for n in (held, new))
    sets = new_scores <= np.quantile(of_truth(scores, y), level, method="higher")
    return Answers(of_truth(new, y_test), of_truth(sets, y_test), sets.sum(axis=1))


def _intervals(left_out: Floats, y: Floats, test: Floats, y_test: Floats, level: float) -> Answers:
    """In units of a spread that is a straight line in the prediction."""
    errors = np.abs(y - left_out)
    line = np.polynomial.Polynomial.fit(left_out, errors, 1)
    spread, new_spread = (np.maximum(line(each), errors.mean() / 10) for each in (left_out, test))
    radii = new_spread * np.quantile(errors / spread, level, method="higher")
    return Answers((y_test - test) ** 2, np.abs(y_test - test) <= radii, 2 * radii)


def _boosted(fold: Split, seed: int, is_labels: bool) -> Predictor:
    model = _early_stopped(fold, seed, is_labels)
    predict = model.predict_proba if is_labels else model.predict
    return lambda rows: predict(catboost_frame(rows, fold.X_train))


def _early_stopped(fold: Split, seed: int, is_labels: bool) -> Any:
    X = fold.X_train
    model = catboost(seed, is_labels, iterations=2000, early_stopping_rounds=100)
    if len(_categories(X)) > _MOST_CATEGORIES:
        model.set_params(one_hot_max_size=16)
    held = catboost_frame(fold.X_test, X), fold.y_test
    return model.fit(catboost_frame(X, X), fold.y_train, cat_features=_categories(X), eval_set=held)


def _linear(fold: Split, seed: int, is_labels: bool) -> Predictor:
    X, strengths = fold.X_train, np.logspace(-3, 3, 13)
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    columns = make_column_transformer(
        (numbers, list(X.select_dtypes("number"))),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), _categories(X)),
    )
    # A fold may lack a rare class, so the score is told all the labels.
    nll = {"greater_is_better": False, "response_method": "predict_proba"}
    scorer = make_scorer(log_loss, labels=np.unique(fold.y_train), **nll)
    tuned = GridSearchCV(LogisticRegression(max_iter=2000), {"C": strengths}, scoring=scorer, cv=3)
    model = make_pipeline(columns, tuned if is_labels else RidgeCV(strengths)).fit(X, fold.y_train)
    return model.predict_proba if is_labels else model.predict  # type: ignore[no-any-return]


def catboost(seed: int, is_labels: bool, **settings: Any) -> Any:
    """A quiet model of one thread, with CatBoost's defaults but for these settings."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    return (CatBoostClassifier if is_labels else CatBoostRegressor)(
        random_seed=seed, thread_count=1, verbose=False, allow_writing_files=False, **settings
    )


def fit_catboost(split: Split, seed: int) -> Any:
    """A classifier with CatBoost's defaults, and text columns as categories."""
    X, y = split.X_train, split.y_train.astype(str)
    return catboost(seed, True).fit(catboost_frame(X, X), y, cat_features=_categories(X))


def catboost_frame(X: pd.DataFrame, X_train: pd.DataFrame) -> pd.DataFrame:
    """CatBoost refuses a missing value in a category."""
    return X.select_dtypes("number").join(X[_categories(X_train)].fillna("missing").astype(str))


def _categories(X: pd.DataFrame) -> list[str]:
    """The text columns, less identifiers."""
    return [str(name) for name in X.select_dtypes(exclude="number") if not X[name].is_unique]


def peer_scores(
    workspace: Workspace, seed: int, table: str, peer: str, gap: bool = False
) -> Figures:
    """Test scores of CatBoost or NGBoost on one of the papers' tables."""
    split = load_split(workspace.data, table, seed, gap=gap)
    if table in UCI:
        X, X_val, y, y_val = train_test_split(
            split.X_train, split.y_train, test_size=_VALIDATION_FRACTION, random_state=seed
        )
        gaussians = {"catboost": _catboost_gaussians, "ngboost": _ngboost_gaussians}[peer]
        mean, std = gaussians(Split(X, y, X_val, y_val), split.X_test, seed)
        nll = -stats.norm.logpdf(split.y_test, mean, std).mean()
        return {"nll": nll} | regression_errors(split.y_test, mean, std)
    model = fit_catboost(split, seed)
    labels = np.searchsorted(model.classes_, split.y_test.astype(str))
    probabilities = model.predict_proba(catboost_frame(split.X_test, split.X_train))
    return {f.__name__: f(labels, probabilities) for f in (metrics.nll, metrics.f1, metrics.auroc)}


def _catboost_gaussians(fold: Split, X: pd.DataFrame, seed: int) -> tuple[Floats, Floats]:
    centre, scale = fold.y_train.mean(), fold.y_train.std()
    y, y_val = ((each - centre) / scale for each in (fold.y_train, fold.y_test))
    model = catboost(
        seed, False, loss_function="RMSEWithUncertainty", iterations=2000, early_stopping_rounds=100
    )
    mean, variance = model.fit(fold.X_train, y, eval_set=(fold.X_test, y_val)).predict(X).T
    return centre + scale * mean, scale * np.sqrt(variance)


def _ngboost_gaussians(fold: Split, X: pd.DataFrame, seed: int) -> tuple[Floats, Floats]:
    from ngboost import NGBRegressor

    X_train, y, X_val, y_val = (part.to_numpy() for part in vars(fold).values())
    model = NGBRegressor(
        n_estimators=1000,
        learning_rate=0.02 if len(y) < _NGBOOST_BATCH else 0.1,
        minibatch_frac=min(1.0, _NGBOOST_BATCH / len(y)),
        random_state=seed,
        verbose=False,
    ).fit(X_train, y, X_val=X_val, Y_val=y_val, early_stopping_rounds=50)
    predicted = model.pred_dist(X.to_numpy(), max_iter=model.best_val_loss_itr + 1)
    return predicted.loc, predicted.scale
