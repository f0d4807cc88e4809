"""Small modules, each written in a way that people do write them.

Exporting to ONNX is most of a tiny fit's time. Where the method is not what is tested, tests use
`laplace`, whose graph is the one that the fit has already exported to check the module.
"""

import warnings
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional

import dubito


@pytest.fixture(scope="session", autouse=True)
def _one_table_of_onnx_operators():
    """PyTorch builds it anew for each export, which takes half a second."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        cached = staticmethod(cache(ONNXRegistry.from_torchlib))
        patch.setattr(ONNXRegistry, "from_torchlib", cached)
        yield


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.down = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else None

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x if self.down is None else self.down(x)
        return self.relu(out)


class ResNet(nn.Module):
    """Its output layer is defined first."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 3)
        self.stem = nn.Conv2d(2, 8, 3, padding=1)
        self.blocks = nn.ModuleList([Block(8, 8), Block(8, 16), Block(16, 16)])

    def forward(self, x):
        x = self.stem(x).relu_()
        for block in self.blocks:
            x = block(x)
        x = functional.avg_pool2d(x, x.size(3))
        return self.fc(x.view(x.size(0), -1))


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(2, 4, 3), nn.Conv2d(4, 6, 2, padding="same")
        self.fc1, self.fc2 = nn.Linear(54, 12), nn.Linear(12, 3, bias=False)

    def forward(self, x):
        x -= 0.5
        x = functional.relu(functional.max_pool2d(self.conv1(x), 2))
        x = functional.dropout2d(self.conv2(x).tanh(), 0.1, self.training).view(-1, 54)
        x = functional.dropout(functional.gelu(self.fc1(x)), 0.5, self.training)
        return functional.log_softmax(self.fc2(x), dim=1)


class Tokens(nn.Module):
    """Its sequence comes first, and a mask of the padding reaches every layer and the pooling."""

    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(11, 8, padding_idx=0), nn.Embedding(6, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 12)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens):
        is_padding = tokens == 0
        x = self.embed(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        x = self.encoder(x.transpose(0, 1), src_key_padding_mask=is_padding).transpose(0, 1)
        kept = (~is_padding).unsqueeze(-1)
        return {"logits": self.head((x * kept).sum(1) / kept.sum(1).clamp(min=1)), "states": x}


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch, self.token = nn.Conv2d(2, 8, 4, 4), nn.Parameter(torch.randn(1, 1, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), enable_nested_tensor=False)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.patch(x).flatten(2).transpose(1, 2)
        x = self.encoder(torch.cat([self.token.expand(x.shape[0], -1, -1), x], dim=1))
        return self.head(x[:, 0]), x


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Shared(nn.Module):
    """One layer used twice, a frozen part, a write through a view, and a second way out."""

    def __init__(self):
        super().__init__()
        self.first, self.twice = nn.Linear(4, 6), nn.Linear(6, 6)
        self.deep, self.wide = nn.Linear(6, 3), nn.Linear(4, 3)

    def forward(self, x):
        with torch.no_grad():
            hidden = self.first(x)
        hidden = self.twice(self.twice(hidden).relu())
        hidden[:, 0] = 1.0
        return (self.deep(hidden).softmax(1) + self.wide(x).softmax(1)) / 2


def signals():
    depthwise = nn.Conv1d(8, 8, 3, padding=1, groups=8, bias=False)
    layers = [nn.Conv1d(4, 8, 3), nn.SiLU(), depthwise, nn.GroupNorm(2, 8), nn.ELU()]
    return nn.Sequential(*layers, nn.Conv1d(8, 3, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten())


def mlp(outputs=3):
    hidden = [nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 12), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Dropout(0.1), nn.Linear(12, outputs))


def hugging_face(kind):
    transformers = pytest.importorskip("transformers")
    shared = {"num_channels": 2, "num_labels": 3}
    if kind == "vit":
        sizes = {"hidden_size": 8, "intermediate_size": 12, "image_size": 8, "patch_size": 4}
        config = transformers.ViTConfig(
            num_hidden_layers=2, num_attention_heads=2, **sizes, **shared
        )
        return transformers.ViTForImageClassification(config)
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    config = transformers.ResNetConfig(layer_type="basic", **sizes, **shared)
    return transformers.ResNetForImageClassification(config)


ZOO = {
    "resnet": (ResNet, (2, 8, 8)),
    "lenet": (LeNet, (2, 8, 8)),
    "tokens": (Tokens, None),
    "patches": (Patches, (2, 8, 8)),
    "recurrent": (Recurrent, (4, 6)),
    "shared": (Shared, (4,)),
    "signals": (signals, (4, 6)),
    "mlp": (mlp, (4,)),
    "float64": (lambda: nn.Sequential(mlp(), nn.Softmax(1)).double(), (4,)),
    "linear": (lambda: nn.Linear(4, 3), (4,)),
    "vit": (lambda: hugging_face("vit"), (2, 8, 8)),
    "hub resnet": (lambda: hugging_face("resnet"), (2, 8, 8)),
}


@pytest.fixture(scope="session")
def zoo():
    """By name, a module in training mode and some rows for it."""

    def build(name, rows=7):
        make, shape = ZOO[name]
        with torch.random.fork_rng():
            torch.manual_seed(0)
            x = torch.randint(11, (rows, 6)) if shape is None else torch.randn(rows, *shape)
            module = make()
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                module(x.double() if name == "float64" else x.clone())  # moves the batch norms
        return module, x

    return build


def pytest_generate_tests(metafunc):
    if "any_name" in metafunc.fixturenames:
        metafunc.parametrize("any_name", ZOO)


@pytest.fixture(scope="session")
def noisy_classes():
    """An MLP that has overfitted its 150 rows, and 3,000 rows that it has not seen."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        x = torch.randn(3150, 4)
        y = (2 * x[:, :3] * x[:, 3:].sign() + torch.randn(3150, 3)).argmax(1)
        layers = [nn.Linear(4, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 3)]
        module = nn.Sequential(*layers)
        optimiser = torch.optim.Adam(module.parameters(), 0.01)
        for _ in range(150):
            optimiser.zero_grad()
            functional.cross_entropy(module(x[:150]), y[:150]).backward()
            optimiser.step()
    return module, (x[:150], y[:150]), (x[150:1150], y[150:1150]), (x[1150:], y[1150:])


@pytest.fixture(scope="session")
def wrapped(noisy_classes):
    module, _, unseen, _ = noisy_classes
    with warnings.catch_warnings(action="error", category=dubito.DubitoWarning):
        return dubito.wrap(module, *unseen, random_state=0)
