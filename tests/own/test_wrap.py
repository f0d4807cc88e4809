import copy
import pickle
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize_scalar
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import dubito
from dubito import DubitoWarning, InputError, metrics

pytestmark = pytest.mark.slow


@torch.no_grad()
def test_it_is_as_good_as_temperature_scaling_and_covers(noisy_classes, wrapped):
    module, _, (x, y), (x_test, y_test) = noisy_classes
    logits = module(x)
    best = minimize_scalar(lambda t: functional.cross_entropy(logits / t, y).item(), bounds=(1, 99))
    scaled = functional.cross_entropy(module(x_test) / best.x, y_test)
    assert best.x > 3  # so the module alone is far too sure
    assert metrics.nll(y_test, wrapped.predict_proba(x_test)) < scaled + 0.002
    assert np.mean(wrapped.predict(x_test) == module(x_test).argmax(1).numpy()) > 0.97
    answers = wrapped.assess(x_test)
    covered = map(tuple.__contains__, answers["prediction_set"], y_test.tolist())
    assert 0.86 < np.mean(list(covered)) < 0.94
    assert answers["epistemic"].min() >= 0 < answers["epistemic"].mean()
    assert 0.03 < np.mean(answers["decision"] == "unfamiliar") < 0.08
    assert np.mean(wrapped.assess(x_test + 6)["decision"] == "unfamiliar") > 0.9


@pytest.mark.filterwarnings("ignore:.*look unfamiliar")  # the module is far less sure of them
def test_rows_that_trained_it_give_small_sets_and_fresh_ones_mend_it(noisy_classes):
    module, seen, unseen, (x, y) = noisy_classes
    model = dubito.wrap(module, *seen, random_state=0)
    assert model.evaluate(x, y).loc["all", "coverage"] < 0.8
    model.calibrate(DataLoader(TensorDataset(*unseen), 64, shuffle=True))
    assert 0.86 < model.evaluate(x, y).loc["all", "coverage"] < 0.94


def test_the_file_the_export_and_the_module_agree(noisy_classes, wrapped, tmp_path):
    x, y = noisy_classes[-1]
    expected = wrapped.predict_proba(x)
    np.testing.assert_allclose(wrapped.to_torch()(x).exp(), expected, atol=1e-5)
    wrapped.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for rows in (1, 2, 33):
        (found,) = session.run(["probabilities"], {"inputs": x[:rows].numpy()})
        np.testing.assert_allclose(found, expected[:rows], atol=1e-5)
    wrapped.report(tmp_path / "report.html", TensorDataset(x[:300], y[:300]))
    assert "coverage" in (tmp_path / "report.html").read_text(encoding="utf-8")

    wrapped.save(tmp_path / "model.dubito")
    loaded = dubito.load(tmp_path / "model.dubito")
    assert loaded.architecture_ == wrapped.architecture_
    with pytest.raises(InputError, match="holds its network as ONNX"):
        loaded.to_torch()
    script = (
        "import sys, numpy, dubito;"
        "print(dubito.load('model.dubito').predict_proba(numpy.ones((1, 4)))[0, 0]);"
        "assert 'torch' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert float(printed) == pytest.approx(wrapped.predict_proba(torch.ones(1, 4))[0, 0])
    assert pickle.loads(pickle.dumps(wrapped)).to_torch()(x).equal(wrapped.to_torch()(x))


def test_a_regressor_keeps_its_predictions_and_finds_the_noise():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(50, 10, size=(1500, 2)), columns=["a", "b"])
    y = 1000 + 3 * X["a"] - X["b"] + rng.normal(0, 2, len(X))
    module = nn.Sequential(nn.Linear(2, 1), nn.Flatten(0)).double()
    module[0].weight.data[:], module[0].bias.data[:] = torch.tensor([3.0, -1.0]), 1000
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    model = dubito.wrap(module, X[:1000], y[:1000])
    assert torch.get_rng_state().equal(state)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    mean, std = model.predict(X[["b", "a"]][1000:], return_std=True)
    np.testing.assert_allclose(mean, (1000 + 3 * X["a"] - X["b"])[1000:], atol=1e-2)
    np.testing.assert_allclose(std, 2, rtol=0.08)
    np.testing.assert_allclose(
        model.to_torch()(torch.tensor(X[1000:].values).float()), mean, atol=1e-2
    )
    assert 0.86 < metrics.interval_coverage(y[1000:], model.predict_interval(X[1000:])) < 0.94


def test_one_probability_serves_two_classes():
    x = torch.randn(2000, 4, generator=torch.Generator().manual_seed(0))
    module = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()).requires_grad_(False)
    module[0].weight[:] = 1.0
    truth = module(x)[:, 0].numpy()
    y = np.where(np.random.default_rng(0).random(len(x)) < truth, "yes", "no")
    np.testing.assert_allclose(dubito.wrap(module, x, y).predict_proba(x)[:, 1], truth, atol=0.03)


def test_a_class_that_the_rows_lack_is_kept(noisy_classes):
    module, _, (x, y), _ = noisy_classes
    with pytest.warns(DubitoWarning, match="only 2 of the network's 3 classes"):
        model = dubito.wrap(module, x[y != 1], y[y != 1])
    assert model.classes_.tolist() == [0, 1, 2]
    assert model.score(x, y) > 0.55


class Unexportable(nn.Module):
    def forward(self, x):
        return torch.cummax(x, 1).values


@pytest.mark.parametrize(
    ("estimator", "layer", "complaint"),
    [
        (dubito.Classifier, nn.Linear(4, 2), "gives 2 outputs for each row, and the target has 3"),
        (dubito.Regressor, nn.Linear(4, 3), "gives 3 outputs.*For several targets"),
        (dubito.Classifier, nn.Sequential(nn.Linear(4, 3), Unexportable()), "ONNX, in layer '1'"),
    ],
)
def test_refusals_come_before_any_training(noisy_classes, monkeypatch, estimator, layer, complaint):
    monkeypatch.delattr("dubito.fit.run.Run.stage")
    with pytest.raises(InputError, match=complaint):
        estimator(network=layer).fit(*noisy_classes[1])


def test_it_learns_examples_that_must_be_refused(noisy_classes):
    module, _, (x, y), _ = noisy_classes
    model = dubito.wrap(module, x[:200], y[:200], unfamiliar=x[200:220] + 6, random_state=0)
    assert model.held_out_scores_["known_bad_caught"] > 0.9
