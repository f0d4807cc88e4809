import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss

import dubito
from dubito.fitting.freezing.network import bare_graph
from dubito_bench import serving
from dubito_bench.public.tables import Split

BRIEF = {"effort": "quick", "random_state": 0, "config": dubito.Config(epochs=2)}


@pytest.fixture(scope="module")
def split():
    rng = np.random.default_rng(0)
    size = np.where(rng.random(200) < 0.1, np.nan, rng.normal(size=200))
    kind = rng.choice(np.array(["a", "b", None]), 200)
    table = pd.DataFrame({"size": size, "kind": kind, "label": np.where(size > 0, "yes", "no")})
    return Split.of(table, np.arange(50))


@pytest.fixture(scope="module")
def model(split):
    return dubito.Classifier(**BRIEF).fit(split.X_train, split.y_train)


def test_the_bare_network_is_the_models_own_without_draws_and_depths(model):
    fitted = model._current()
    network = serving._network_like(fitted)
    shapes = {name: tuple(value.shape) for name, value in network.state_dict().items()}
    assert shapes == {name: value.shape for name, value in fitted.network.parameters.items()}
    session = onnxruntime.InferenceSession(bare_graph(network, torch.Generator()))
    (outputs,) = session.run(None, fitted.schema.blank().feeds())
    assert len(outputs) == fitted.network.members < len(fitted.network.component_weights)


def test_assess_is_timed_on_tables_and_on_images(model, split):
    images = np.random.default_rng(0).integers(256, size=(200, 8, 8), dtype=np.uint8)
    on_images = dubito.Regressor(method="dropout", **BRIEF).fit(images, images.mean(axis=(1, 2)))
    for estimator, X in ((model, split.X_test), (on_images, images)):
        figures = serving.assess_over_bare(estimator, X, 8, rounds=1)
        assert figures["ratio"] == pytest.approx(figures["assess_ms"] / figures["bare_ms"])


def test_quality_stands_beside_catboosts_time(model, split):
    pytest.importorskip("catboost")
    peer = serving.fit_catboost(split)
    figures = serving.proba_over_catboost(model, peer, split, 1, rounds=1)
    nll = log_loss(split.y_test, model.predict_proba(split.X_test))
    assert figures["dubito_nll"] == pytest.approx(nll)
    assert figures["catboost_auroc"] > 0.99


def test_the_command_is_timed_as_a_whole_process(model, split, tmp_path):
    model.save(tmp_path / "model.dubito")
    figures = serving.command_over_imports(tmp_path / "model.dubito", split.X_test, rounds=1)
    assert figures["ratio"] == pytest.approx(figures["predict_ms"] / figures["imports_ms"])
