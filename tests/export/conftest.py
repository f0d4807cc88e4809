import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import dubito

TEXT = {"dtype": object, "na_value": ""}


class Service:
    """What a program with only ONNX Runtime can do with an export."""

    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        facts = self.session.get_modelmeta().custom_metadata_map
        self.facts = {key: json.loads(fact) for key, fact in facts.items()}

    def __call__(self, X):
        if isinstance(X, pd.DataFrame):
            feeds = {
                port.name: X[self.facts["columns"][port.name]].to_numpy(
                    **TEXT if port.type == "tensor(string)" else {"dtype": float}
                )
                for port in self.session.get_inputs()
            }
        else:
            feeds = {"images": X}
        names = [port.name for port in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, feeds), strict=True))

    def assert_answers_as(self, model, X, **options):
        found, expected = self(X), model.assess(X, **options)
        if classes := self.facts.get("classes"):
            np.testing.assert_allclose(
                found.pop("probabilities"), model.predict_proba(X), atol=1e-6
            )
            sets = found["prediction_set"]
            found["prediction_set"] = [tuple(np.array(classes)[row].tolist()) for row in sets]
        found["novelty_columns"] = [tuple(filter(None, row)) for row in found["novelty_columns"]]
        assert list(found) == list(expected)
        for name, column in expected.items():
            if column.dtype.kind == "f":
                np.testing.assert_allclose(found[name], column, 1e-5, 1e-6, err_msg=name)
            else:
                assert list(found[name]) == list(column), name
        return expected


@pytest.fixture
def served(tmp_path):
    def served(model, **options):
        model.export_onnx(tmp_path / "model.onnx", **options)
        return Service(tmp_path / "model.onnx")

    return served


@pytest.fixture(scope="session")
def fit():
    def fit(X, y, method="plain", *, epochs=3, config=None, calibration=None, **parameters):
        kind = dubito.Regressor if np.asarray(y).dtype.kind == "f" else dubito.Classifier
        settings = dubito.Config(epochs=epochs, learning_rate=0.02, **config or {})
        return kind(
            method=method, effort="quick", config=settings, random_state=0, **parameters
        ).fit(X, y, calibration=calibration)

    return fit


def draw_visits(rows, seed):
    """Every kind of column, a label and a quantity."""
    rng = np.random.default_rng(seed)
    size, city = rng.normal(size=rows), rng.choice(["Lyon", "Graz", "São Paulo"], rows)
    moments = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(10**8, size=rows), "s")
    table = pd.DataFrame(
        {
            "visit_id": [f"V{row:05}" for row in range(rows)],
            "size": 50 + 10 * size,
            "age": np.where(rng.random(rows) < 0.1, np.nan, rng.integers(20, 70, rows)),
            "city": np.where(rng.random(rows) < 0.1, None, city),
            "plan": rng.choice(["basic", "plus"], rows),
            "member": rng.random(rows) < 0.5,
            "when": moments,
        }
    )
    signal = 2 * size + (city == "Graz") + 0.7 * rng.normal(size=rows)
    return table, np.array(["low", "mid", "high"])[np.digitize(signal, [-1, 1])], signal


@pytest.fixture(scope="session")
def visits():
    return draw_visits


@pytest.fixture(scope="session")
def classifier(fit):
    return fit(*draw_visits(1500, seed=0)[:2], "bayes", epochs=10)
