"""Model files that earlier versions saved open here, and answer as they did."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import dubito
from dubito.predictive.classification import Classification
from dubito.predictive.gaussian import Regression
from dubito.predictive.histogram import HistogramRegression
from dubito.predictive.rates import RateRegression
from dubito.runtime.file import load_model, save_model

KEPT = sorted(Path(__file__).parent.glob("*/*.dubito"))


def rows_for(path):
    table = path.with_suffix(".rows.csv")
    return pd.read_csv(table) if table.exists() else np.load(path.with_suffix(".rows.npy"))


@pytest.mark.parametrize("version", "123")
def test_each_format_has_every_kind_of_model(version):
    added = ["table-histogram", "table-known-bad", "own-network"] * (version > "1")
    added += ["wrapped", "table-pricing", "table-grades"] * (version > "2")
    kinds = {path.stem for path in KEPT if path.parent.name == version}
    assert kinds == {
        *("table-classifier", "table-regressor", "table-bayes"),
        *("images", "images-dun", "backbone", *added),
    }


@pytest.mark.parametrize("version", "23")
def test_a_format_has_every_likelihood(version):
    models = (load_model(path) for path in KEPT if path.parent.name == version)
    assert {type(model.task) for model in models} == {
        Classification,
        Regression,
        HistogramRegression,
        *[RateRegression] * (version > "2"),
    }


@pytest.mark.parametrize("path", KEPT, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_kept_model_answers_as_it_did_even_after_it_is_saved_again(path, tmp_path):
    lines = path.with_suffix(".answers.json").read_text().splitlines()
    dubito.load(path).save(again := tmp_path / "again.dubito")
    # Processors round differently, which can move a rank by one held-out row. Saving keeps only
    # every fourth.
    for file, ranks in ((path, 0.03), (again, 0.12)):
        answers = json.loads(dubito.load(file).assess(rows_for(path)).to_json(orient="records"))
        for row, expected in zip(answers, map(json.loads, lines), strict=True):
            if "prediction_set" in row and path.parent.name in "12":  # sets then decided referrals
                assert (row["decision"] == "unfamiliar") == (
                    expected.pop("decision") == "unfamiliar"
                )
            for column, value in expected.items():
                slack = ranks if column == "novelty" else 1e-4
                is_number = isinstance(value, float)
                assert row[column] == (pytest.approx(value, 1e-3, slack) if is_number else value)


@pytest.mark.parametrize("path", KEPT, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_saving_a_kept_model_leaves_no_entry_for_each_row(path, tmp_path):
    model = dubito.load(path)
    model.save(again := tmp_path / "again.dubito")
    with zipfile.ZipFile(again) as archive:
        assert "weights.safetensors" not in archive.namelist()
        arrays = safetensors.numpy.load(archive.read("calibration.safetensors"))
    kept = load_model(path)
    for part, rows in (("held_out", kept.held_out_rows), ("thresh", kept.detector.thresholds.rows)):
        assert max(len(array) for name, array in arrays.items() if part in name) < 0.6 * rows
    assert dubito.load(again).false_alarm_ == model.false_alarm_
    dubito.load(again).save(third := tmp_path / "third.dubito")
    assert third.read_bytes() == again.read_bytes()


def test_saving_an_older_model_withholds_a_level_that_one_row_had(tmp_path):
    path = Path(__file__).parent / "2" / "table-classifier.dubito"
    model, rows = load_model(path), rows_for(path)
    column, levels = model.schema.categories[0], model.profile.table.tally.levels.copy()
    levels[1] = 1
    table = replace(model.profile.table, tally=replace(model.profile.table.tally, levels=levels))
    with pytest.warns(dubito.DubitoWarning, match="values that one training row had"):
        save_model(replace(model, profile=replace(model.profile, table=table)), tmp_path / "m")
    assert column.levels[0] not in zipfile.ZipFile(tmp_path / "m").read("manifest.json").decode()
    others = rows[rows[column.name] != column.levels[0]]
    assert np.array_equal(
        load_model(tmp_path / "m").probabilities(others), model.probabilities(others)
    )


def test_saving_an_older_model_forgets_the_stray_words_among_its_numbers(tmp_path):
    path = Path(__file__).parent / "2" / "table-regressor.dubito"
    model, rows = load_model(path), rows_for(path)[:3]
    first, *others = model.schema.columns
    first = replace(first, format=replace(first.format, gaps=("refused by the patient",)))
    model = replace(model, schema=replace(model.schema, columns=(first, *others)))
    save_model(model, tmp_path / "m")
    assert b"patient" not in zipfile.ZipFile(tmp_path / "m").read("manifest.json")
    rows = rows.assign(size=["1.5", "2", "refused by the patient"])
    with pytest.warns(dubito.DubitoWarning, match="read as missing"):
        assert np.array_equal(load_model(tmp_path / "m").predict(rows), model.predict(rows))
