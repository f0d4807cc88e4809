"""The terms of the objective of `nas`, on test rows and on the outliers of another VAE."""

import math
from collections.abc import Mapping
from typing import Any

from dubito import Classifier, Regressor
from dubito_bench import image_scores
from dubito_bench.datasets import UCI, load_images, load_split, training_rows
from dubito_bench.internals import Estimator, draw_variances, model_of, without_fallback
from dubito_bench.models import cached_model
from dubito_bench.suite import Figures, Workspace
from dubito_bench.table_scores import fitted
from dubito_bench.timing import metered


def on_table(workspace: Workspace, seed: int, table: str, fit: Mapping[str, Any]) -> Figures:
    split = load_split(workspace.data, table, seed)
    rows = split.X_train, split.y_train
    with metered() as cost:
        model = (
            fitted(Regressor, fit, seed, *rows)
            if table in UCI
            else fitted(Classifier, fit, seed, *rows)
        )
    nll = -without_fallback(model).log_likelihood(split.X_test, split.y_test).mean()
    return {"nll": nll} | _other_terms(model, rows, split.X_test) | cost


def on_images(workspace: Workspace, seed: int, fit: Mapping[str, Any]) -> Figures:
    model, name = cached_model(workspace, seed=seed, **fit).estimator, fit["dataset"]
    rows, test = training_rows(workspace.data, name), load_images(workspace.data, name, "test")[0]
    return image_scores.all_scores(workspace, seed, fit) | _other_terms(model, rows, test)


def _other_terms(model: Estimator, rows: tuple[Any, Any], X_test: Any) -> Figures:
    """The weights of the variances are those by which this search chose."""
    chosen = model_of(model).record.finalists[0]
    ordinary, outlier = draw_variances(model, *rows, X_test)
    return {
        "ordinary_variance": ordinary,
        "outlier_variance": outlier,
        "log_cost": math.log(chosen.multiply_adds),
        "alpha": chosen.alpha,
        "gamma": chosen.gamma,
        "architecture": chosen.architecture,
    }
