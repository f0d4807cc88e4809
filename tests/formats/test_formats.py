"""Model files that earlier versions saved open here, and answer as they did."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dubito
from dubito.predictive.classification import Classification
from dubito.predictive.histogram import HistogramRegression
from dubito.predictive.regression import Regression
from dubito.runtime.file import load_model

KEPT = sorted(Path(__file__).parent.glob("*/*.dubito"))


def rows_for(path):
    table = path.with_suffix(".rows.csv")
    return pd.read_csv(table) if table.exists() else np.load(path.with_suffix(".rows.npy"))


@pytest.mark.parametrize(
    ("version", "added"), [("1", []), ("2", ["table-histogram", "table-known-bad", "own-network"])]
)
def test_each_format_has_every_kind_of_model(version, added):
    kinds = {path.stem for path in KEPT if path.parent.name == version}
    assert kinds == {
        *("table-classifier", "table-regressor", "table-bayes"),
        *("images", "images-dun", "backbone", *added),
    }


def test_format_2_has_every_likelihood():
    models = (load_model(path) for path in KEPT if path.parent.name == "2")
    assert {type(model.task) for model in models} == {
        Classification,
        Regression,
        HistogramRegression,
    }


@pytest.mark.parametrize("path", KEPT, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_kept_model_answers_as_it_did_even_after_it_is_saved_again(path, tmp_path):
    lines = path.with_suffix(".answers.json").read_text().splitlines()
    dubito.load(path).save(again := tmp_path / "again.dubito")
    for file in (path, again):
        answers = json.loads(dubito.load(file).assess(rows_for(path)).to_json(orient="records"))
        for row, expected in zip(answers, map(json.loads, lines), strict=True):
            for column, value in expected.items():
                # Processors round differently, which can move a rank by one held-out row.
                slack = 0.03 if column == "novelty" else 1e-4
                is_number = isinstance(value, float)
                assert row[column] == (pytest.approx(value, 1e-3, slack) if is_number else value)
