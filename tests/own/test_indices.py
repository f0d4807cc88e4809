"""An index that the module cannot take makes its row unfamiliar."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import dubito
from dubito import Config, InputError
from dubito.nn.adapter import Adapter
from dubito.nn.program import missed_rows, trace

pytestmark = pytest.mark.slow


class Coded(nn.Module):
    """The first column is one of five categories."""

    def __init__(self, look_up=functional.embedding):
        super().__init__()
        self.look_up, self.table = look_up, nn.Parameter(torch.randn(5, 5))
        self.layers = nn.Sequential(nn.Linear(7, 8), nn.ReLU(), nn.Linear(8, 2))

    def forward(self, x):
        return self.layers(torch.cat([self.look_up(x[:, 0].long(), self.table), x[:, 1:]], 1))


@pytest.fixture
def coded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, x = Coded(), torch.cat([torch.randint(5, (300, 1)), torch.randn(300, 2)], 1)
    odds = module(x).diff()[:, 0].detach()
    module.layers[2].bias.data[1] -= odds.median()
    return module, x, odds > odds.median()


ASKED = torch.tensor([[code, 0.1, 0.2] for code in (0, 4, -1, 5, 1e6)])
IS_UNKNOWN = [False, False, True, True, True]


@pytest.mark.parametrize("method", ["wrap", "nas"])
def test_it_is_unfamiliar_in_the_file_and_in_the_export(coded, method, tmp_path):
    module, x, y = coded
    brief = {} if method == "wrap" else {"effort": "quick", "config": Config(epochs=2)}
    model = dubito.Classifier(method=method, network=module, random_state=0, **brief)
    model.fit(x, y, calibration="split").save(tmp_path / "model.dubito")
    answers = dubito.load(tmp_path / "model.dubito").assess(ASKED, reasons=True)
    assert (answers["decision"] == "unfamiliar").tolist() == IS_UNKNOWN
    assert answers["confidence"].nunique() == 3  # neither the first category nor the last
    assert np.mean(model.assess(x)["decision"] == "unfamiliar") < 0.1
    model.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (decisions,) = session.run(["decision"], {"inputs": ASKED.numpy()})
    assert decisions.tolist() == answers["decision"].tolist()


@pytest.mark.parametrize(
    ("look_up", "expected"),
    [
        (lambda codes, table: functional.one_hot(codes, 5).float(), IS_UNKNOWN),
        (lambda codes, table: table.index_select(0, codes), IS_UNKNOWN),
        (lambda codes, table: functional.embedding(codes[None], table)[0], IS_UNKNOWN),
        (lambda codes, table: table[codes], [False, False, False, True, True]),  # as in PyTorch
    ],
)
def test_each_kind_of_lookup_is_guarded(coded, look_up, expected):
    program = trace(Adapter.of(Coded(look_up)), [coded[1][:5]])
    assert program(ASKED).isfinite().all()
    (call,) = program.misses
    assert missed_rows(program.ending_at(call.name)(ASKED), call, 5).tolist() == expected


def test_the_rows_of_a_fit_must_be_in_range(coded):
    module, x, y = coded
    x[200, 0] = -1
    with pytest.raises(InputError, match=r"Row 201 of X .* outside 0 to 4"):
        dubito.wrap(module, x, y)


class Offsets(nn.Module):
    """Looks up a constant after its last layer, with codes that a buffer shifts."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))
        self.register_buffer("table", torch.randn(7, 2))
        self.register_buffer("shift", torch.tensor([2]))

    def forward(self, x):
        return self.layers(x[:, 1:]) + functional.embedding(x[:, 0].long() + self.shift, self.table)


def test_a_lookup_counts_wherever_it_lies(coded):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, x = Offsets(), coded[1]
    model = dubito.wrap(module, x, module(x).argmax(1), random_state=0)
    assert (model.assess(ASKED)["novelty"] == 1).tolist() == [False, False, False, True, True]
