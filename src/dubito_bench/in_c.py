"""Contenders that loop over rows in C, so that no call from Python is in their time."""

import ctypes
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from dubito.arrays import Array
from dubito.export.c_file import CModel
from dubito.export.c_text import TEXT
from dubito.export.compiling import built, row_structs
from dubito.runtime.model import Model
from dubito_bench.timing import Contender

_OUR_LOOP = """
void loop(const model_row *rows, int count) {
    void (*volatile assess)(const model_row *, model_answer *) = model_assess;
    model_answer answer;
    for (int i = 0; i < count; i++) assess(rows + i, &answer);
}
"""
# The rows are put into CatBoost's containers before the clock starts.
_CATBOOST_LOOP = """
#include <cmath>
static std::vector<std::vector<float>> all_numbers;
static std::vector<std::vector<std::string>> all_texts;
extern "C" void add(const float *numbers, int width, const char **texts, int count) {
    all_numbers.emplace_back(numbers, numbers + width);
    all_texts.emplace_back(texts, texts + count);
}
extern "C" void loop(double *scores) {
    for (size_t i = 0; i < all_numbers.size(); i++)
        scores[i] = ApplyCatboostModel(all_numbers[i], all_texts[i]);
}
"""


def c_columns(code: CModel, X: pd.DataFrame) -> dict[str, Array]:
    """The columns of a table without dates, as the members of the row's struct."""
    text: dict[str, Any] = {"dtype": object, "na_value": None}
    return {f.name: X[f.name].to_numpy(**text if f.kind == TEXT else {}) for f in code.row}


def our_loop(model: Model, X: pd.DataFrame) -> tuple[Contender, int]:
    """All of `assess` for each row, text and all; and the multiply-adds of one."""
    code = CModel.of(model, model.policy())
    library = built({"model.c": code.source + _OUR_LOOP, "model.h": code.header}, ["cc"])
    rows = row_structs(code, c_columns(code, X))
    return lambda: library.loop(rows, len(rows)), code.multiply_adds


def catboost_source(peer: Any, X_train: pd.DataFrame, y_train: pd.Series) -> str:
    """CatBoost's own C++ export, which needs the training rows for their categories."""
    from catboost import Pool

    pool = Pool(X_train, y_train, cat_features=peer.get_cat_feature_indices())
    with TemporaryDirectory() as folder:
        peer.save_model(str(path := Path(folder, "peer.cpp")), format="cpp", pool=pool)
        return path.read_text() + _CATBOOST_LOOP


def catboost_loop(library: ctypes.CDLL, peer: Any, X: pd.DataFrame) -> Contender:
    """The raw score of each row, from the built `catboost_source`."""
    names = X.columns[peer.get_cat_feature_indices()]
    numbers = np.ascontiguousarray(X.drop(columns=names).to_numpy(np.float32))
    for own, texts in zip(numbers, X[names].to_numpy().tolist(), strict=True):
        given = (ctypes.c_char_p * len(texts))(*map(str.encode, texts))
        library.add(own.ctypes, len(own), given, len(texts))
    library.loop((scores := np.empty(len(X))).ctypes)
    expected = peer.predict(X, prediction_type="RawFormulaVal")
    if not np.isclose(scores, expected, 1e-4, 1e-4).mean() > 0.9:
        raise ValueError("CatBoost's export does not give CatBoost's scores.")
    return lambda: library.loop(scores.ctypes)
