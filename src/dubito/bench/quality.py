"""Test NLL beside the peers', and how well the answers of `assess` keep their promises."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from dubito.bench import peers
from dubito.bench.datasets import CLASSIFICATION, UCI, Split, count_splits, load_split
from dubito.bench.records import Records
from dubito.estimators import Classifier, Regressor
from dubito.metrics import ece

_MAX_ERROR = 0.05
_WRONG_UNIT = 1000


def regression_figures(split: Split, seed: int, method: str) -> dict[str, float]:
    model = Regressor(method=method, random_state=seed, verbose=False)
    answers = model.fit(split.X_train, split.y_train).assess(split.X_test)
    return _shared_figures(model, split, seed) | {
        "rmse": np.sqrt(np.mean((answers["prediction"] - split.y_test) ** 2)),
        "coverage": split.y_test.between(answers["lower"], answers["upper"]).mean(),
    }


def classification_figures(split: Split, seed: int, method: str) -> dict[str, float]:
    model = Classifier(method=method, random_state=seed, verbose=False)
    model.fit(split.X_train, split.y_train)
    X, y = split.X_test, split.y_test.to_numpy()

    def covered(*, per_class: bool) -> np.ndarray:
        sets = model.assess(X, per_class=per_class)["prediction_set"]
        return np.array([label in labels for label, labels in zip(y, sets, strict=True)])

    wrong = model.predict(X) != y
    accepted = (model.assess(X, max_error=_MAX_ERROR)["decision"] == "accept").to_numpy()
    return _shared_figures(model, split, seed) | {
        "accuracy": 1 - wrong.mean(),
        "ece": ece(np.searchsorted(model.classes_, y), model.predict_proba(X)),
        "coverage": covered(per_class=False).mean(),
        "rare_class_coverage": covered(per_class=True)[
            y == split.y_train.value_counts().idxmin()
        ].mean(),
        "accepted": accepted.mean(),
        "accepted_error": wrong[accepted].sum() / max(accepted.sum(), 1),
    }


def _shared_figures(model: Classifier | Regressor, split: Split, seed: int) -> dict[str, float]:
    X, rng = split.X_test, np.random.default_rng(seed)
    first_number = next(name for name in X if is_numeric_dtype(X[name]))

    def unfamiliar(rows: pd.DataFrame) -> float:
        return float((model.assess(rows)["decision"] == "unfamiliar").mean())

    return {
        "nll": -model.log_likelihood(X, split.y_test).mean(),
        "false_alarms": unfamiliar(X),
        "wrong_unit_flagged": unfamiliar(
            X.assign(**{str(first_number): _WRONG_UNIT * X[first_number]})
        ),
        "shuffled_flagged": unfamiliar(pd.DataFrame({c: rng.permutation(X[c]) for c in X})),
    }


@dataclass(frozen=True)
class QualitySuite:
    """Methods of ours and peers, on each split of each table. The split's number is the seed."""

    tables: Sequence[str]
    methods: Sequence[str]
    figures: Callable[[Split, int, str], dict[str, float]]
    peers: dict[str, Callable[[Split, int], float]]

    def run(
        self, data: Path, records: Records, tables: Sequence[str], methods: Sequence[str]
    ) -> None:
        for table in tables or self.tables:
            for method in methods or (*self.methods, *self.peers):
                for index in range(count_splits(table)):
                    run = partial(self._one, data, table, index, method)
                    records.once(run, table=table, split=index, method=method)

    def _one(self, data: Path, table: str, index: int, method: str) -> dict[str, float]:
        split = load_split(data, table, index)
        if method in self.peers:
            return {"nll": self.peers[method](split, index)}
        return self.figures(split, index, method)


QUALITY_SUITES = {
    "uci": QualitySuite(
        UCI,
        ("auto", "dun"),
        regression_figures,
        {"catboost": peers.catboost_regression, "ngboost": peers.ngboost_regression},
    ),
    "classification": QualitySuite(
        CLASSIFICATION,
        ("auto",),
        classification_figures,
        {"catboost": peers.catboost_classification, "linear": peers.logistic_regression},
    ),
}
