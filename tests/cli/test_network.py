import numpy as np
import pandas as pd
import pytest

SOURCE = """
import torch

def build():
    layer = torch.nn.Linear(2, 1)
    layer.weight.data[:], layer.bias.data[:] = torch.tensor([3.0, -1.0]), 0
    return layer
"""


@pytest.mark.slow
def test_a_module_from_a_file_is_wrapped_and_predicts(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(50, 10, (200, 2)), columns=["a", "b"])
    truth = 3 * table["a"] - table["b"]
    table.assign(y=truth + rng.normal(size=200)).to_csv("rows.csv", index=False)
    (tmp_path / "mine.py").write_text(SOURCE)
    options = ("--target", "y", "-o", "model.dubito", "--method", "wrap")
    outcome = run("fit", "rows.csv", *options, "--network", "mine.py:build")
    assert outcome.status == 0, outcome.err
    answers = run("predict", "model.dubito", "rows.csv").table()
    np.testing.assert_allclose(answers["prediction"], truth, atol=1e-2)
    run("fit", "rows.csv", *options).assert_refused("needs your trained module")
    run("fit", "rows.csv", *options, "--network", "mine.py:other").assert_refused("'other'")
    run("fit", "rows.csv", *options, "--network", "no.onnx").assert_refused("as ONNX")
    named = ("--network", "mine.py:build", "--class", "a", "--class", "b")
    run("fit", "rows.csv", *options[:4], "--quiet", *named).assert_refused(
        "classes is for a classifier"
    )
    teacher = ("--teacher", "sklearn.linear_model:Ridge", "--method", "dun")
    run("fit", "rows.csv", *options[:4], "--quiet", *teacher).assert_refused("teachers join")
