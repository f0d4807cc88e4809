import json

import onnxruntime
import pandas as pd
import pytest


def test_the_export_gives_what_predict_gives(run, classifier, new_loans, tmp_path):
    options = ["--coverage", 0.97, "--false-alarm", 0.2]
    outcome = run("export", classifier, "-o", tmp_path / "status.onnx", *options)
    assert (outcome.status, outcome.out) == (0, "")
    session, rows = onnxruntime.InferenceSession(tmp_path / "status.onnx"), pd.read_csv(new_loans)
    feeds = {"region": rows.region.to_numpy(object)}
    feeds |= {name: rows[name].to_numpy(float) for name in ("income", "age")}
    decision, probabilities = session.run(["decision", "probabilities"], feeds)
    expected = run("predict", classifier, new_loans, *options).table()
    assert decision.tolist() == expected.decision.tolist()
    labels = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert probabilities == pytest.approx(expected[[f"p_{label}" for label in labels]].to_numpy())


def test_a_limit_that_cannot_be_met_is_said_once(run, regressor, tmp_path):
    outcome = run("export", regressor, "-o", tmp_path / "income.onnx", "--max-width", 0.001, "-q")
    assert outcome.status == 0
    assert outcome.err.startswith("Warning: max_width=0.001 cannot be met")
    assert outcome.err.count("\n") == 1


def test_bad_paths_and_options_are_refused(run, classifier, loans, tmp_path):
    output = tmp_path / "model.onnx"
    run("export", classifier, "-o", classifier).assert_refused("overwrite")
    run("export", classifier, "-o", tmp_path / "other.dubito").assert_refused(".onnx")
    run("export", classifier, "-o", "-").assert_refused("standard output")
    run("export", loans, "-o", output).assert_refused("not a dubito model")
    run("export", classifier, "-o", output, "--max-width", 3).assert_refused("max_width")
    assert not list(tmp_path.iterdir())
