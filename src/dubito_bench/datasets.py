"""Reading the public data sets, and the splits on which figures are compared."""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, train_test_split

from dubito.arrays import Array, Ints

FOREIGN = {"mnist": "fashion-mnist", "cifar10": "svhn"}  # for evaluation only

# Without `full`, only the first images of these parts are used.
_REDUCED_SIZES = {("cifar10", "train"): 20_000, ("svhn", "test"): 5_000}

# The number of input columns, which is also that of the gap splits.
UCI = {
    "boston": 13,
    "concrete": 8,
    "energy": 8,
    "kin8nm": 8,
    "naval": 16,
    "power": 4,
    "protein": 9,
    "wine": 11,
    "yacht": 6,
}

ARENA = (
    *("schooling", "benefits", "fishing", "head-injury", "tumours"),
    *("rotterdam", "german", "hypothyroid", "page-blocks", "segment"),
    *("splice", "yeast", "college", "house-prices", "toyota"),
    *("roxbury", "bikes", "airfoil", "communities", "compactiv"),
)

_FOLDS = 5


def load_images(folder: Path, name: str, part: str, *, full: bool = False) -> tuple[Array, Array]:
    """The uint8 images and the labels of a set's `train` or `test` part."""
    rows = slice(None if full else _REDUCED_SIZES.get((name, part)))
    if (archive := folder / name / f"{part}.npz").exists():
        with np.load(archive) as arrays:
            return arrays["images"][rows], arrays["labels"][rows]
    prefix = "train" if part == "train" else "t10k"
    images, labels = (
        np.frombuffer(gzip.decompress((folder / name / file).read_bytes()), np.uint8, offset=header)
        for file, header in (
            (f"{prefix}-images-idx3-ubyte.gz", 16),
            (f"{prefix}-labels-idx1-ubyte.gz", 8),
        )
    )
    return images.reshape(-1, 28, 28), labels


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


def count_splits(name: str, *, gap: bool = False) -> int:
    """Of a UCI set."""
    return UCI[name] if gap else 5 if name == "protein" else 20


def load_split(folder: Path, name: str, index: int, *, gap: bool = False) -> Split:
    """A standard or gap split of a UCI set, adult's own test file, or else a stratified fold.

    `heart` keeps each row with its repeats, and `heart-leaky` is the same table without that care.
    """
    if name in UCI:
        splits = json.loads((folder / "uci" / f"{name}.{'gap-' * gap}splits.json").read_text())
        return Split.of(pd.read_csv(folder / "uci" / f"{name}.csv"), np.array(splits[index]))
    if name == "adult":
        training, test = (_adult(folder / "tables" / f"adult.{part}") for part in ("data", "test"))
        both = pd.concat([training, test], ignore_index=True)
        return Split.of(both, np.arange(len(training), len(both)))
    table = pd.read_csv(folder / "tables" / f"{name.removesuffix('-leaky')}.csv", na_values="?")
    kind = StratifiedGroupKFold if name == "heart" else StratifiedKFold
    groups = row_hashes(table) if name == "heart" else None
    folds = kind(_FOLDS, shuffle=True, random_state=0).split(table, table.iloc[:, -1], groups)
    return Split.of(table, list(folds)[index][1])


def load_arena(folder: Path, name: str, seed: int) -> tuple[Split, bool]:
    """A random 30% of a table of the arena for testing, and whether its target is a label."""
    about = json.loads((folder / "arena" / "tables.json").read_text())[name]
    X, is_labels = (
        pd.read_csv(folder / "arena" / f"{name}.csv.gz"),
        about["task"] == "classification",
    )
    y = X.pop(about["target"])
    X_train, X_test, y_train, y_test = train_test_split(
        X, y, test_size=0.3, random_state=seed, stratify=y if is_labels else None
    )
    return Split(X_train, y_train, X_test, y_test), is_labels


def training_rows(folder: Path, name: str, *, full: bool = False) -> tuple[Any, Any]:
    """`X` and `y` of a set of images, or of a table's first split."""
    if name in FOREIGN:
        return load_images(folder, name, "train", full=full)
    split = load_split(folder, name, 0)
    return split.X_train, split.y_train


def row_hashes(table: pd.DataFrame) -> pd.Series:
    return pd.util.hash_pandas_object(table, index=False)


def _adult(path: Path) -> pd.DataFrame:
    names = [str(i) for i in range(1, 16)]
    table = pd.read_csv(path, names=names, comment="|", skipinitialspace=True, na_values="?")
    return table.assign(**{"15": table["15"].str.rstrip(".")})
