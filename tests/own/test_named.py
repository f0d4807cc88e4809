"""Several inputs, rows of any length, and a regressor's own variance."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import dubito
from dubito import Config, InputError

pytestmark = pytest.mark.slow


class Visits(nn.Module):
    """Reads a sequence of codes up to its length, and two numbers."""

    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(9, 4), nn.LSTM(4, 5, batch_first=True)
        self.head = nn.Linear(7, 3)

    def forward(self, codes, lengths, features):
        states = self.lstm(self.embed(codes))[0]
        is_last = torch.arange(codes.shape[1]) == lengths[:, None] - 1
        return 9 * self.head(torch.cat([(states * is_last[..., None]).sum(1), features], 1))


@pytest.fixture(scope="module")
def visits():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, lengths = Visits().requires_grad_(False), torch.randint(2, 7, (150,))
        X = {"codes": [torch.randint(9, (n,)) for n in lengths], "lengths": lengths}
        X["features"] = torch.randn(150, 2)
    padded = X | {"codes": pad_sequence(X["codes"], batch_first=True)}
    y = np.array(["low", "high", "none"])[module(**padded).argmax(1)]
    return dubito.wrap(module, X, y, classes=["low", "high", "none"], random_state=0), X, padded, y


def test_each_form_of_the_inputs_gives_the_modules_own_labels(visits, tmp_path):
    model, X, padded, y = visits
    model.save(tmp_path / "model.dubito")
    loaded, in_order = dubito.load(tmp_path / "model.dubito"), tuple(padded.values())
    expected = model.assess(X)
    assert expected["prediction"].tolist() == y.tolist()
    for rows in (
        dict(reversed(padded.items())),
        in_order,
        DataLoader(TensorDataset(*in_order), 64),
    ):
        found = loaded.assess(rows)
        for column in ("confidence", "epistemic", "novelty_score"):
            np.testing.assert_allclose(found[column], expected[column], atol=1e-4)
    np.testing.assert_allclose(model.to_torch()(*in_order).exp(), model.predict_proba(X), atol=1e-5)


def test_the_export_takes_each_input_by_name_at_any_length(visits, tmp_path):
    model, _, padded, _ = visits
    model.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [(x.name, x.type, x.shape) for x in session.get_inputs()] == [
        ("codes", "tensor(int64)", ["row", "length"]),
        ("lengths", "tensor(int64)", ["row"]),
        ("features", "tensor(float)", ["row", 2]),
    ]
    module = model.to_torch()
    for length in (1, 6, 40):
        codes = torch.arange(3 * length).view(3, -1) % 9
        rows = dict(zip(padded, (codes, torch.full((3,), length), torch.eye(3, 2)), strict=True))
        (found,) = session.run(["probabilities"], {name: x.numpy() for name, x in rows.items()})
        np.testing.assert_allclose(found, module(*rows.values()).exp(), atol=1e-5)
    with pytest.raises(InputError, match="does not cover named inputs"):
        model.export_c(tmp_path / "model.c")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda X: X["codes"], "had the inputs 'codes', 'lengths', 'features'"),
        (lambda X: X | {"mask": X["codes"]}, "X has .*'mask'"),
        (lambda X: X | {"lengths": X["lengths"][:9]}, "have 9, 150 rows"),
        (lambda X: X | {"features": X["features"][:, :1]}, r"X\['features'\] has shape"),
    ],
)
def test_other_inputs_than_the_fits_are_refused(visits, change, complaint):
    with pytest.raises(InputError, match=complaint):
        visits[0].predict(change(visits[2]))


class Packing(Visits):
    def forward(self, codes, lengths, features):
        return self.lstm(pack_padded_sequence(self.embed(codes), lengths, True, False))[1][0][0]


def test_a_refusal_names_its_rule(visits):
    _, X, padded, y = visits
    images, masks = torch.rand(20, 1, 8, 8), torch.zeros(20, 8, 8).long()
    for arguments, complaint in [
        ((Packing(), padded, y), "packs its rows"),
        ((Visits(), pack_sequence(X["codes"], enforce_sorted=False), y), "packed sequence"),
        ((nn.Linear(2, 2), X["features"], X["features"]), "For several targets"),
        ((nn.Conv2d(1, 2, 1), images, masks), "label for each pixel"),
        ((nn.Conv2d(1, 2, 1), images, np.arange(20) % 2), "not for each pixel"),
    ]:
        with pytest.raises(InputError, match=complaint):
            dubito.wrap(*arguments)
    with pytest.raises(InputError, match="network's classes are 'a', 'b', 'c'"):
        dubito.Classifier(network=nn.Linear(2, 3), classes=[*"abc"]).fit(X["features"], y)


class Heteroscedastic(nn.Module):
    """Knows the mean, and the variance but for a factor."""

    def forward(self, x):
        return 100 + 3 * x[:, 0], 5 * (0.2 + x[:, 1].abs()) ** 2


@pytest.mark.parametrize("method", ["wrap", "laplace"])
def test_a_regressors_own_variance_is_its_noise(method):
    x, noise = torch.randn(1500, 3, generator=torch.Generator().manual_seed(0)).split([2, 1], 1)
    mean, std = 100 + 3 * x[:, 0], 0.2 + x[:, 1].abs()
    config = Config(epochs=1) if method == "laplace" else None
    model = dubito.Regressor(
        method=method, network=Heteroscedastic(), config=config, random_state=0
    )
    found = model.fit(x, mean + std * noise[:, 0], calibration="split").predict(x, return_std=True)
    np.testing.assert_allclose(found[0], mean, atol=1e-3 if method == "wrap" else 0.2)
    np.testing.assert_allclose(found[1], std, rtol=0.15)
