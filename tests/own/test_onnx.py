"""An ONNX file in `wrap`, and the posterior that it gets."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from onnx import numpy_helper, parser
from scipy import optimize, special, stats
from sklearn.ensemble import RandomForestClassifier

import dubito
from dubito import InputError

RNG = np.random.default_rng(0)
FIRST, X = RNG.normal(size=(3, 6)), RNG.normal(size=(3000, 3)).astype(np.float32)


def features(x):
    return np.column_stack([np.maximum(x @ FIRST, 0), np.ones(len(x))])


def network(weights, end="Identity", rows="N"):
    """One hidden layer in an old opset, under these `weights` [feature and 1, output]."""
    model = parser.parse_model(f"""<ir_version: 7, opset_import: ["" : 12]>
        net (float[{rows}, 3] x) => (float[{rows}, {weights.shape[1]}] y) {{
            a = MatMul(x, first)
            h = Relu(a)
            z = Gemm(h, last, bias)
            y = {end}(z)
        }}""")
    for name, part in {"first": FIRST, "last": weights[:-1], "bias": weights[-1]}.items():
        model.graph.initializer.append(numpy_helper.from_array(part.astype(np.float32), name))
    return model


def classified(classes, rows):
    """Weights, and labels that they are calibrated for."""
    rng = np.random.default_rng(classes)
    weights = rng.normal(size=(7, classes))
    weights[-1] -= (features(X) @ weights).mean(0)  # so that every class is common
    logits = features(X[:rows]) @ weights
    return weights - weights.mean(1, keepdims=True), (
        logits + rng.gumbel(size=logits.shape)
    ).argmax(1)


def exact_covariance(hessian, weights):
    """Under the prior that maximises Laplace's evidence."""
    eye = np.eye(len(hessian))

    def loss(precision):
        return precision * np.sum(weights**2) + np.linalg.slogdet(eye + hessian / precision)[1]

    return np.linalg.inv(hessian + optimize.minimize_scalar(loss, bounds=(1e-3, 1e3)).x * eye)


def test_a_regressors_epistemic_part_is_that_of_the_exact_posterior():
    rng, x = np.random.default_rng(1), features(X[:400])
    weights = rng.normal(size=(7, 1))
    y = (x @ weights)[:, 0] + rng.normal(0, 0.5, 400)
    model, asked = dubito.wrap(network(weights), X[:400], y, random_state=0), 5 * X[400:450]
    noise, centred = np.std(y - (x @ weights)[:, 0]), weights - y.mean() * np.eye(7)[:, -1:]
    covariance = exact_covariance(x.T @ x / noise**2, centred)
    exact = np.sqrt(np.einsum("ri,ij,rj->r", features(asked), covariance, features(asked)))
    np.testing.assert_allclose(model.assess(asked)["epistemic_std"], exact, rtol=0.03)


@pytest.mark.parametrize(("classes", "within"), [(2, 0.15), (4, 0.35)])
def test_a_classifiers_epistemic_part_follows_the_exact_posterior(classes, within):
    weights, y = classified(classes, 2000)
    model = dubito.wrap(network(weights, "Softmax"), X[:2000], y, random_state=0)
    x, p = features(X[:2000]), special.softmax(features(X[:2000]) @ weights, axis=1)
    fisher = p[:, :, None] * (np.eye(classes) - p[:, None])
    hessian = np.einsum("ri,rj,rkl->ikjl", x, x, fisher).reshape(weights.size, -1)
    draws = np.random.default_rng(0).multivariate_normal(
        weights.ravel(), exact_covariance(hessian, weights), 1000
    )
    means = []
    for asked in (X[2000:2300], 10 * X[2000:2300]):
        drawn = special.softmax(features(asked) @ draws.reshape(-1, 7, classes), axis=2)
        exact = stats.entropy(drawn.mean(0), axis=1) - stats.entropy(drawn, axis=2).mean(0)
        found = model.assess(asked)["epistemic"]
        assert found.mean() == pytest.approx(exact.mean(), rel=within)
        assert stats.spearmanr(found, exact).statistic > 0.8
        means.append(found.mean())
    assert means[1] > 3 * means[0]


def test_however_wide_the_posterior_is_it_changes_no_label():
    weights, y = classified(4, 40)
    model = dubito.wrap(network(weights), X[:40], y, false_alarm=0.2, random_state=0)
    for asked in (X, 30 * X):
        assert (model.predict(asked) == (features(asked) @ weights).argmax(1)).all()
    assert model.assess(30 * X, false_alarm=0.2)["epistemic"].mean() > 0.05


@pytest.mark.slow
def test_it_needs_no_pytorch(tmp_path):
    weights, y = classified(2, 200)
    onnx.save(network(weights), tmp_path / "net.onnx")
    np.savez(tmp_path / "rows.npz", X=X[:200], y=y)
    script = (
        "import sys, numpy, dubito;"
        "model = dubito.wrap('net.onnx', **numpy.load('rows.npz'));"
        "model.save('model.dubito'); model.export_onnx('model.onnx');"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (labels,) = session.run(["prediction"], {"inputs": X})
    assert (labels == (features(X) @ weights).argmax(1)).all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_converted_forest_keeps_its_labels_and_takes_gaps(tmp_path):
    skl2onnx = pytest.importorskip("skl2onnx")
    table = pd.DataFrame(X * [1, 1000, 1], columns=[*"abc"]).astype(np.float32)
    y = np.array(["x", "y", "z"])[classified(3, 3000)[1]]
    forest = RandomForestClassifier(15, min_samples_leaf=9, random_state=0).fit(
        table[:1000], y[:1000]
    )
    model = dubito.wrap(skl2onnx.to_onnx(forest, X[:1]), table[1000:2000], y[1000:2000])
    model.save(tmp_path / "model.dubito")
    model, asked = dubito.load(tmp_path / "model.dubito"), table[2000:]
    assert (model.predict(asked) == forest.predict(asked)).all()
    assert np.mean(model.assess(asked.assign(c=30.0))["decision"] == "unfamiliar") == 1
    assert np.isfinite(model.predict_proba(asked.assign(a=np.nan))).all()


def test_what_cannot_be_wrapped_is_refused(tmp_path):
    weights, y = classified(2, 200)
    (tmp_path / "text.onnx").write_text("not a model")
    for given, rows, complaint in [
        (tmp_path / "text.onnx", X[:200], "Cannot read .* as ONNX"),
        (network(weights, rows=1), X[:200], "batches of just 1"),
        (network(weights), X[:200, :2], r"takes rows of shape \(3,\)"),
        (network(weights), {"x": X[:200], "more": X[:200]}, "graph takes 'x'"),
        (network(weights, "RandomNormalLike"), X[:200], "random operators"),
    ]:
        with pytest.raises(InputError, match=complaint):
            dubito.wrap(given, rows, y)
    with pytest.raises(InputError, match="cannot be trained"):
        dubito.Classifier(network=network(weights)).fit(X[:200], y)


def test_it_warns_of_settings_that_it_has_no_use_for():
    weights = np.random.default_rng(0).normal(size=(7, 1))
    y = features(X[:300]) @ weights[:, 0] + np.random.default_rng(1).normal(0, 0.1, 300)
    with pytest.warns(dubito.DubitoWarning, match="no use for effort, n_jobs"):
        dubito.wrap(network(weights), X[:300], y, effort="quick", n_jobs=2)
