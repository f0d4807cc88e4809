import json

import numpy as np
import pandas as pd
import pytest

import dubito


@pytest.mark.slow
def test_markers_are_remembered_and_a_lost_column_is_named_even_when_quiet(
    run, loans, fast, tmp_path
):
    table, model = pd.read_csv(loans), tmp_path / "model.dubito"
    table.loc[:9, "age"], table.loc[399, "status"] = -200, "***"
    table.to_csv(marked := tmp_path / "marked.csv", index=False)
    table.replace(-200, np.nan).to_csv(blank := tmp_path / "blank.csv", index=False)
    markers = ["--missing", "***", "--missing=-200"]
    outcome = run("fit", marked, "--target", "status", "-o", model, "-q", *markers, *fast)
    assert outcome.err.startswith("Warning: Left out of the model: 'loan_id'")
    assert json.loads(run("show", model, "--json").out)["rows"] == 399
    assert run("predict", model, marked).out == run("predict", model, blank).out
    assert "1 of the 400 rows have no target" in run("evaluate", model, marked).err
    loaded = dubito.load(model)
    assert loaded.missing == ("***", "-200")
    assert loaded.score(table, table["status"]) == loaded.score(table[:-1], table["status"][:-1])


def test_a_new_file_may_have_markers_of_its_own(run, classifier, tmp_path):
    (marked := tmp_path / "marked.csv").write_text("income,age,region\nn.k.,30,north\n")
    (blank := tmp_path / "blank.csv").write_text("income,age,region\n,30,north\n")
    run("predict", classifier, marked).assert_refused("'n.k.'", "--missing")
    answers = run("predict", classifier, marked, "--missing", "n.k.").out
    assert answers == run("predict", classifier, blank).out


@pytest.mark.slow
def test_labels_from_cut_go_through_every_command(run, loans, tmp_path):
    table, path = pd.read_csv(loans), tmp_path / "model.dubito"
    X, y = table[["income", "age"]], pd.cut(table["income"], [0, 45, 55, 100]).rename("band")
    config = dubito.Config(epochs=15, learning_rate=0.02)
    dubito.Classifier(method="plain", config=config, random_state=0).fit(X, y).save(path)
    assert (dubito.load(path).predict(X) == y).mean() > 0.8
    X.assign(band=y).to_csv(data := tmp_path / "bands.csv", index=False)
    assert set(run("predict", path, data).table()["prediction"]) == set(y.astype(str))
    assert json.loads(run("show", path, "--json").out)["classes"][0] == "(0, 45]"
    assert run("evaluate", path, data, "--report", tmp_path / "page.html").status == 0
    assert run("export", path, "-o", tmp_path / "model.onnx").status == 0
