"""The public tables, and the splits on which figures are compared."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedKFold

from dubito.arrays import Ints

UCI = ("boston", "concrete", "energy", "kin8nm", "naval", "power", "protein", "wine", "yacht")
CLASSIFICATION = ("loan", "heart-cleveland", "bank", "adult")

FOLDS = 5


@dataclass(frozen=True)
class Split:
    """Training rows and test rows."""

    X_train: pd.DataFrame
    y_train: pd.Series
    X_test: pd.DataFrame
    y_test: pd.Series

    @classmethod
    def of(cls, table: pd.DataFrame, test_rows: Ints) -> "Split":
        """From a table whose last column is the target."""
        is_test = np.isin(np.arange(len(table)), test_rows)
        X, y = table.iloc[:, :-1], table.iloc[:, -1]
        return cls(X[~is_test], y[~is_test], X[is_test], y[is_test])


def count_splits(name: str) -> int:
    """Adult has its own test file; the others are scored on five splits."""
    return 1 if name == "adult" else FOLDS


def load_split(folder: Path, name: str, index: int) -> Split:
    """A standard UCI split, a stratified fold, or adult's own test file."""
    if name in UCI:
        splits = json.loads((folder / "uci" / f"{name}.splits.json").read_text())
        return Split.of(pd.read_csv(folder / "uci" / f"{name}.csv"), np.array(splits[index]))
    if name == "adult":
        training, test = (_adult(folder / "tables" / f"adult.{part}") for part in ("data", "test"))
        both = pd.concat([training, test], ignore_index=True)
        return Split.of(both, np.arange(len(training), len(both)))
    table = _classification_table(folder / "tables" / f"{name}.csv")
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(table, table.iloc[:, -1])
    return Split.of(table, list(folds)[index][1])


def _classification_table(path: Path) -> pd.DataFrame:
    table = pd.read_csv(path, sep=None, engine="python", na_values="?")
    if "num" in table:  # the Cleveland table grades the disease; the usual task is its presence
        table["num"] = table["num"] > 0
    return table


def _adult(path: Path) -> pd.DataFrame:
    names = [str(i) for i in range(1, 16)]
    table = pd.read_csv(path, names=names, comment="|", skipinitialspace=True, na_values="?")
    return table.assign(**{"15": table["15"].str.rstrip(".")})
