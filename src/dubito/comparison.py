"""The methods side by side, on the same held-out rows of the caller's data."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from dubito.arrays import Ints
from dubito.config import METHODS
from dubito.data.frames import as_series, one_per_row, paired
from dubito.data.images import as_images
from dubito.data.table import as_table
from dubito.data.targets import infer_task
from dubito.data.training import TrainingSet
from dubito.errors import InputError, require
from dubito.estimators import Classifier, Regressor, estimator_for, split_keywords
from dubito.job import Parameters, without_role_columns

_TEST_FOLDS = 4  # one of them is held out
_SCORES = ("nll", "accuracy", "auroc", "ece", "rmse", "crps", "coverage", "unfamiliar")


def compare(
    X: Any,
    y: Any,
    methods: Sequence[str] | None = None,
    *,
    task: str = "auto",
    sample_weight: Any = None,
    groups: Any = None,
    time: Any = None,
    **keywords: Any,
) -> pd.DataFrame:
    """Fit each method to three quarters of the rows, with one seed, and score it on the rest.

    Args:
        X: A table, or images.
        y: The targets.
        methods: Their names; by default, all.
        task: `classification`, `regression`, or `auto` to go by the targets.
        sample_weight: As in `fit`. It weighs the scores too.
        groups: Rows of one group, and repeated rows, stay on one side.
        time: As in `fit`. The latest rows are then the ones held out.
        **keywords: Parameters of the estimators, such as `effort` and `random_state`, and other
            arguments of `fit`, such as `calibration`, `exposure` and `subgroups`.

    Returns:
        A row for each method, with the lowest NLL first. `nll_gap` is its NLL less that one, and
            `nll_gap_error` the standard error of that: a gap under two errors may be chance. Then
            come the scores, `fit_seconds`, and `latency_ms` for `assess` on one row.
    """
    require("torch")
    parameters, arguments = split_keywords(keywords)
    names = _method_names(methods, parameters)
    if task == "auto":
        task = infer_task(as_series(y))[0] if arguments.get("exposure") is None else "regression"
    estimator = estimator_for(task)(method=names[0], **parameters)
    options = Parameters.checked(**estimator.get_params(deep=False)).options
    for name in names:
        replace(options, method=name)  # refuses a bad name before any fit
    # With one seed, all the methods choose one likelihood, and so their NLLs compare.
    estimator.random_state = secrets.randbits(32) if options.seed is None else options.seed
    given = paired(X, y=y, sample_weight=sample_weight, groups=groups, time=time)
    X, given = without_role_columns(X, given, estimator.column_types)
    X = X if as_images(X) is not None else as_table(X)
    by_row = {  # from here on, rows are paired by position
        name: one_per_row(X, values, name, len(X)).reset_index(drop=True)
        for name, values in given.items()
        if values is not None
    }
    X = X.reset_index(drop=True) if isinstance(X, pd.DataFrame | pd.Series) else X
    training, test, test_groups = _split(estimator, X, by_row)
    of_training = {name: values.iloc[training] for name, values in by_row.items()}
    weights = by_row["sample_weight"].iloc[test] if "sample_weight" in by_row else 1
    from dubito.fit.pipeline import warm_up  # needs torch

    warm_up()  # or the first method's time would include the imports
    rows, losses = {}, {}
    for name in names:
        began = perf_counter()
        estimator.set_params(method=name)
        model = estimator.fit(_taken(X, training), **of_training, **arguments)._fitted()
        seconds = perf_counter() - began
        model.check_calibrated()
        sample, _ = model.labelled(_taken(X, test), by_row["y"].iloc[test], weights)
        outcomes = model.held_out_outcomes(sample)
        scores, losses[name] = outcomes.scores(model.policy(), None), outcomes.losses["nll"]
        rows[name] = {score: scores[score] for score in _SCORES if score in scores}
        rows[name] |= {"fit_seconds": seconds, "latency_ms": model.latency_ms()}
    table = pd.DataFrame.from_dict(rows, "index").rename_axis("method").sort_values("nll")
    gaps = pd.DataFrame(losses).sub(losses[table.index[0]], axis=0)
    shares = outcomes.weights / outcomes.weights.sum()
    mean = shares @ gaps
    by_group = (gaps - mean).mul(shares, axis=0).groupby(test_groups).sum()  # clustered errors
    table.insert(1, "nll_gap", mean)
    table.insert(2, "nll_gap_error", (by_group**2).sum() ** 0.5)
    return table


def _method_names(methods: Sequence[str] | None, parameters: dict[str, Any]) -> list[str]:
    names = [*METHODS] if methods is None else [methods] if isinstance(methods, str) else [*methods]
    if not names:
        raise InputError(f"methods is empty. Choose from {', '.join(METHODS)}.")
    for name in ("method", "checkpoint_dir"):
        if name in parameters:
            raise InputError(f"{name} is for one fit, and compare makes several. Leave it out.")
    return list(dict.fromkeys(names))


def _split(
    estimator: Classifier | Regressor, X: Any, by_row: dict[str, Any]
) -> tuple[Ints, Ints, Ints]:
    """Positions of the training rows and of the test rows, and the test rows' groups."""
    from dubito.fit.partition import hold_out, latest_rows

    reading = {name: getattr(estimator, name) for name in ("column_types", "missing", "image_size")}
    # Only the division is taken from this: each fit reads its own rows afresh.
    data = TrainingSet.prepare(X, target_type=estimator._target_type, **reading, **by_row)
    strata = data.target.strata(data.targets)
    rng = np.random.default_rng(estimator.random_state)
    if data.times is None:
        held = hold_out(np.ones(len(data), bool), data.groups, strata, _TEST_FOLDS, rng)
    else:
        held = latest_rows(data.times, data.groups, strata, len(data) // _TEST_FOLDS, rng)
    return data.kept[~held], data.kept[held], data.groups[held]


def _taken(X: Any, rows: Ints) -> Any:
    if isinstance(X, pd.DataFrame | pd.Series):
        return X.iloc[rows]
    return [X[i] for i in rows] if isinstance(X, list | tuple) else X[rows]
