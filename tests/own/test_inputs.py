"""A module that came trained gets its inputs as it was trained on them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch import nn

import dubito
from dubito import Config, InputError
from dubito.nn.adapter import Adapter

pytestmark = pytest.mark.slow

BRIEFLY = {"method": "laplace", "config": Config(epochs=1), "random_state": 0}


def table(rows=400):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(50, [10, 1, 5], (rows, 3)), columns=["a", "b", "c"])
    return X, 3 * X["a"] - 2 * X["b"] + rng.normal(size=rows)


def trained(bias=True):
    module = nn.Linear(3, 1, bias)
    module.weight.data[:] = torch.tensor([3.0, -2.0, 0.0])
    if bias:
        module.bias.data[:] = 0
    return module


def test_a_table_gives_the_model_that_its_array_gives():
    X, y = table()
    model = dubito.Regressor(network=trained(bias=False), **BRIEFLY)
    expected = model.fit(X.to_numpy(), y, calibration="split").predict(X.to_numpy())
    assert model.score(X.to_numpy(), y) > 0.99
    model.set_params(column_types={"name": "id"})
    model.fit(X.assign(name=[f"row {i}" for i in X.index]), y, calibration="split")
    backwards = X[["c", "b", "a"]]
    for rows in (backwards, pa.Table.from_pandas(backwards)):
        np.testing.assert_array_equal(model.predict(rows), expected)
    np.testing.assert_allclose(model.predict(dict(backwards.iloc[0])), expected[:1], rtol=1e-6)


def test_columns_that_it_cannot_have_been_trained_on_are_refused():
    X, y = table()
    with pytest.raises(InputError, match=r"something else: 'c'.*as for its training"):
        dubito.wrap(trained(), X.assign(c=np.resize(["red", "blue"], len(X))), y)


class Stripes(nn.Module):
    """Tells the even columns of pixels from the odd, which any shrinking would blend."""

    def forward(self, x):
        return 20 * (x[..., ::2] - x[..., 1::2]).mean((1, 2, 3))


def test_images_keep_their_size():
    rng = np.random.default_rng(0)
    y = np.arange(60) % 2
    images = rng.integers(100, size=(60, 16, 128), dtype=np.uint8)
    images += np.uint8(100) * (np.arange(128) % 2 != y[:, None, None])
    model = dubito.wrap(Stripes(), images, y, random_state=0)
    assert model.image_shape_ == (16, 128, 1)
    assert model.score(images, y) == 1
    with pytest.raises(InputError, match=r"of 2 sizes.*size that it was trained on"):
        dubito.wrap(Stripes(), [images[0, :8], *images[1:]], y)


def test_a_wrapped_table_is_explained_and_watched_by_its_columns(tmp_path):
    X, y = table(800)
    dubito.wrap(trained(), X[:400], y[:400], random_state=0).save(tmp_path / "model.dubito")
    model, mean, X = dubito.load(tmp_path / "model.dubito"), X[:400].mean(), X[400:]
    parts = model.explain(X[:5])
    np.testing.assert_allclose(parts.sum(axis=1), model.predict(X[:5]), atol=1e-3)
    np.testing.assert_allclose(parts[[*X]], (X[:5] - mean) * [3, -2, 0], atol=0.1)
    assert not model.drift(X)["drifted"].any()
    assert model.drift(X.assign(c=X["c"] + 5))["drifted"][[*X]].tolist() == [False, False, True]


@pytest.mark.filterwarnings("ignore:.*hardly ever predicted")
def test_padded_tokens_run_with_their_mask_and_unknown_ones_are_unfamiliar():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.DistilBertConfig(initializer_range=0.5, **sizes)
        module = transformers.DistilBertForSequenceClassification(config).eval()
        mask = torch.arange(12) < torch.randint(3, 9, (200, 1))
        tokens = torch.randint(1, 20, mask.shape) * mask
    odds = module(tokens, attention_mask=mask).logits.diff()[:, 0].detach()
    module.classifier.bias.data[1] -= odds.median()
    y = odds > odds.median()
    assert (module(tokens).logits.argmax(1) == y).float().mean() < 0.8
    model, asked = dubito.wrap(module, tokens, y, random_state=0), tokens[:3].clone()
    assert model.score(tokens, y) > 0.95
    asked[1, 2], asked[2, 0] = 20, -1
    assert (model.assess(asked)["novelty"] == 1).tolist() == [False, True, True]


def test_a_mask_of_an_unknown_convention_is_warned_of():
    class Bag(nn.Embedding):
        def forward(self, tokens, mask=None):
            return super().forward(tokens).mean(1)

    with pytest.warns(dubito.DubitoWarning, match="and so no mask"):
        Adapter.of(Bag(15, 2, padding_idx=0)).checked([torch.arange(15).view(5, 3)])


def test_a_trained_trunk_without_biases_is_seen_under_a_new_head():
    network = nn.Sequential(trained(bias=False), nn.Linear(1, 1))
    nn.init.zeros_(network[1].bias)
    with pytest.warns(dubito.DubitoWarning, match="came trained"):
        dubito.Regressor(network=network, **BRIEFLY).fit(*table())


def test_with_times_a_wrapped_network_is_calibrated_on_the_latest_rows():
    (X, y), (later, later_y) = table(), table(4_000)
    calm = y.where(X.index >= len(X) // 2, 3 * X["a"] - 2 * X["b"])
    model = dubito.Regressor(method="wrap", network=trained(), random_state=0)
    lower, upper = model.fit(X, calm, time=X.index.to_numpy()).predict_interval(later).T
    assert later_y.between(lower, upper).mean() > 0.86
