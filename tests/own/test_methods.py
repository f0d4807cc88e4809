import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dubito
from dubito import Config, InputError, metrics

pytestmark = pytest.mark.slow

QUICK = {"effort": "quick", "random_state": 0}


def mlp():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3))


@pytest.mark.parametrize("method", ["plain", "ensemble", "dropout", "bayes", "nas"])
def test_each_method_trains_a_new_module(noisy_classes, method):
    _, _, unseen, (x, y) = noisy_classes
    module = mlp()
    few = {"ensemble": {"members": 2}, "dropout": {"draws": 3}, "bayes": {"draws": 3}}
    before, config = copy.deepcopy(module.state_dict()), Config(**few.get(method, {}))
    model = dubito.Classifier(method=method, network=module, config=config, **QUICK).fit(*unseen)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert model.score(x, y) > 0.65  # a linear model gets a third
    assert (model.assess(x)["epistemic"].mean() > 1e-6) == (method != "plain")
    np.testing.assert_allclose(model.to_torch()(x).exp(), model.predict_proba(x), atol=1e-4)


def test_auto_improves_on_a_trained_module(noisy_classes):
    module, _, unseen, (x, y) = noisy_classes
    loader = DataLoader(TensorDataset(*unseen), 100, shuffle=True, generator=torch.Generator())
    model = dubito.Classifier(network=module, **QUICK).fit(loader, calibration="split")
    own = module(x).softmax(1).detach()
    assert metrics.nll(y, model.predict_proba(x)) < metrics.nll(y, own) / 2
    assert model.score(x, y) > metrics.accuracy(y, own)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 24), nn.Linear(24, 1)
        layers = ((nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 24)) for _ in range(6))
        self.blocks = nn.ModuleList(nn.Sequential(*each) for each in layers)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x).squeeze(-1)


@pytest.mark.parametrize(("method", "most"), [("auto", 4), ("dun", 5)])
def test_the_blocks_that_a_target_does_not_need_are_dropped(method, most):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, x = Deep(), torch.randn(2500, 4)
        y = 500 + 100 * (x[:, 0].abs() + x[:, 1] + 0.5 * torch.randn(2500))
    model = dubito.Regressor(method=method, network=module, **QUICK).fit(x[:1500], y[:1500])
    assert metrics.rmse(y[1500:], model.predict(x[1500:])) < 55
    blocks = len(model.architecture_.hidden) // 2
    assert 1 <= blocks <= most  # without a block it would be linear


def test_dun_is_refused_where_there_is_one_exit(noisy_classes):
    with pytest.raises(InputError, match="only one, so it would have no epistemic"):
        dubito.Classifier(method="dun", network=mlp()).fit(*noisy_classes[2])


def test_a_raw_table_reaches_the_module_encoded():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": rng.normal(900, 200, 400), "city": rng.choice([*"abc"], 400)})
    y = (X["size"] > 900) ^ (X["city"] == "a")
    with pytest.raises(InputError, match="encoded as 4 columns"):
        dubito.Classifier(network=nn.Linear(2, 2)).fit(X, y)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = nn.Sequential(nn.LazyLinear(32), nn.ReLU(), nn.Linear(32, 2))
    model = dubito.Classifier(method="laplace", network=module, **QUICK).fit(X[:300], y[:300])
    assert model.score(X[300:], y[300:]) > 0.85
    assert model.assess(X[:1].assign(size=1e5))["novelty_columns"][0] == ("size",)


def test_a_hugging_face_classifier_is_fine_tuned_from_its_own_kind_of_dataset(zoo):
    module, x = zoo("vit", rows=400)
    y = torch.arange(400) % 3
    x[:, 0] += 2 * (y[:, None, None] == 1)
    x[:, 1] += 2 * (y[:, None, None] == 2)

    class Pictures(torch.utils.data.Dataset):
        def __len__(self):
            return 300

        def __getitem__(self, i):
            return {"pixel_values": x[i], "labels": int(y[i])}

    config = Config(epochs=12)
    model = dubito.Classifier(method="laplace", network=module, config=config, random_state=0)
    assert model.fit(Pictures()).score(x[300:], y[300:]) > 0.9


def test_a_checkpoint_belongs_to_one_network(noisy_classes, tmp_path):
    rows, module = noisy_classes[2], mlp()
    model = dubito.Classifier(method="plain", network=module, checkpoint_dir=tmp_path, **QUICK)
    first = model.fit(*rows).predict_proba(rows[0])
    np.testing.assert_array_equal(model.fit(*rows).predict_proba(rows[0]), first)
    module[0].bias.data += 1
    with pytest.raises(InputError, match="made with another network"):
        model.fit(*rows)


@pytest.mark.parametrize("method", ["laplace", "mimo", "auto"])
def test_to_torch_serves_our_templates_too(method):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": rng.normal(size=200), "city": rng.choice([*"abc"], 200)})
    y = (
        np.exp(X["size"]) * (rng.random(200) < 0.6)
        if method == "mimo"
        else X["size"] + rng.normal(size=200)
    )
    model = dubito.Regressor(method=method, config=Config(epochs=10), random_state=0).fit(X, y)
    module = model.to_torch()
    gaps = np.abs(module(*module.encode(X)).numpy() - model.predict(X))
    assert np.median(gaps) < 1e-4


def test_auto_keeps_to_max_depth_even_where_the_whole_network_is_better():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, x = Deep(), torch.randn(300, 4)
    config = Config(max_depth=1, epochs=2)
    model = dubito.Regressor(network=module, config=config, **QUICK)
    model.fit(x, module(x).detach(), calibration="split")
    assert len(model.architecture_.hidden) <= 3  # the stem, and one block's two layers


def test_the_teacher_of_a_narrower_copy_is_the_whole_network(noisy_classes, monkeypatch):
    monkeypatch.setattr("dubito.methods.auto.student._SELECTION_BIAS", -np.inf)  # teacher wins
    module, _, unseen, _ = noisy_classes
    config = Config(widths=[0.125], epochs=1, learning_rate=1e-9)
    model = dubito.Classifier(network=module, config=config, **QUICK)
    results = model.fit(*unseen, calibration="split").search_results_.set_index("role")
    assert results.loc[["student"], "chosen"].any()
    assert results.loc["teacher", "nll"] < results.loc[["student"], "nll"].min()
