"""Four networks such as a user might bring, in plain PyTorch, with their data and training."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.atomic import write_atomically
from dubito_bench.datasets import load_images, load_split
from dubito_bench.suite import Workspace

_BATCH = 128
_SHIFT = 2  # pixels
# The test images before these served to choose dubito's settings.
_REPORTED, _REPORTED_FOREIGN = slice(3_000, None), slice(1_000, 5_000)


class Rows(NamedTuple):
    x: Tensor
    y: Tensor


class Parts(NamedTuple):
    train: Rows
    unseen: Rows  # by the network, and given to dubito
    test: Rows
    foreign: Tensor


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.shortcut(x) + self.branch(x))


def resnet(blocks: int) -> nn.Module:
    """Three stages. Any further blocks join the last."""

    def conv(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
        layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(outputs))

    def block(inputs: int, outputs: int) -> Residual:
        stride = outputs // inputs
        branch = [*conv(inputs, outputs, 3, stride), nn.ReLU(), *conv(outputs, outputs, 3, 1)]
        nn.init.constant_(branch[-1].get_parameter("weight"), 0.3)
        shortcut = conv(inputs, outputs, 1, stride) if stride > 1 else None
        return Residual(nn.Sequential(*branch), shortcut)

    widths = [16, 16, 32, *[64] * (blocks - 2)]
    stages = map(block, widths, widths[1:])
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return nn.Sequential(*conv(3, 16, 3, 2), nn.ReLU(), *stages, *head)


def mlp(blocks: int) -> nn.Module:
    branches = (
        nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)) for _ in range(blocks)
    )
    return nn.Sequential(nn.Linear(4, 64), nn.ReLU(), *map(Residual, branches), nn.Linear(64, 1))


def signal_network(blocks: int) -> nn.Module:
    """Depthwise-separable convolutions along one axis, with group norm."""

    def block() -> Residual:
        depthwise = nn.Conv1d(48, 48, 5, padding=2, groups=48, bias=False)
        pointwise = (nn.Conv1d(48, 96, 1), nn.ReLU(), nn.Conv1d(96, 48, 1))
        return Residual(nn.Sequential(depthwise, nn.GroupNorm(4, 48), *pointwise))

    stem = (nn.Conv1d(28, 48, 5, stride=2, padding=2), nn.ReLU())
    head = (nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(48, 10))
    return nn.Sequential(*stem, *(block() for _ in range(blocks)), *head)


class Transformer(nn.Module):
    """Each band of four lines is a token."""

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.embed, self.places = nn.Linear(112, 48), nn.Parameter(0.1 * torch.randn(7, 48))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(48, 4, 96, 0.0, batch_first=True, norm_first=True)
            for _ in range(blocks)
        )
        self.norm, self.head = nn.LayerNorm(48), nn.Linear(48, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x.view(x.size(0), 7, -1)) + self.places
        for layer in self.layers:
            x = layer(x)
        logits: Tensor = self.head(self.norm(x).mean(1))
        return logits


def _pictures(folder: Path, name: str, foreign: str, train: int, unseen: int) -> Parts:
    def read(name: str, part: str, rows: slice) -> Rows:
        images, labels = (array[rows] for array in load_images(folder, name, part))
        x = torch.tensor(images) / 64 - 2
        x = x.permute(0, 3, 1, 2).contiguous() if x.ndim == 4 else x
        return Rows(x, torch.tensor(labels.astype(np.int64)))

    x, y = read(name, "train", slice(train + unseen))
    tests = read(name, "test", _REPORTED), read(foreign, "test", _REPORTED_FOREIGN).x
    return Parts(Rows(x[:train], y[:train]), Rows(x[train:], y[train:]), *tests)


def _power_plant(folder: Path) -> Parts:
    """Standardised. The foreign rows are the test rows, with each column shuffled."""
    split, rng = load_split(folder, "power", 0), np.random.default_rng(0)
    known = np.column_stack([split.X_train, split.y_train])
    known, test = (
        ((rows - known.mean(0)) / known.std(0)).astype(np.float32)
        for rows in (rng.permutation(known), np.column_stack([split.X_test, split.y_test]))
    )
    parts = (torch.tensor(rows) for rows in (known[:6_000], known[6_000:], test))
    train, unseen, tested = (Rows(part[:, :-1], part[:, -1]) for part in parts)
    return Parts(train, unseen, tested, torch.tensor(rng.permuted(test[:, :-1], axis=0)))


@dataclass(frozen=True)
class Subject:
    """A network, and what it learns."""

    build: Callable[[int], nn.Module]
    blocks: int
    read: Callable[[Path], Parts]
    needs: tuple[str, ...]
    epochs: int
    rate: float


SUBJECTS = {
    "resnet": Subject(
        resnet,
        3,
        lambda folder: _pictures(folder, "cifar10", "svhn", 15_000, 5_000),
        ("cifar10", "svhn"),
        epochs=8,
        rate=1e-2,
    ),
    "mlp": Subject(mlp, 2, _power_plant, ("power",), epochs=30, rate=5e-3),
    "signal": Subject(
        signal_network,
        2,
        lambda folder: _pictures(folder, "mnist", "fashion-mnist", 8_000, 4_000),
        ("mnist", "fashion-mnist"),
        epochs=6,
        rate=1e-2,
    ),
    "transformer": Subject(
        Transformer,
        2,
        lambda folder: _pictures(folder, "fashion-mnist", "mnist", 8_000, 4_000),
        ("mnist", "fashion-mnist"),
        epochs=6,
        rate=5e-3,
    ),
}


def trained(workspace: Workspace, name: str, blocks: int, seed: int, rows: Rows) -> nn.Module:
    """Its weights are kept in the work folder."""
    subject = SUBJECTS[name]
    path = workspace.work / "adapt" / f"{name}-{blocks}-{subject.epochs}-{seed}.safetensors"
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = subject.build(blocks)
        if not path.exists():
            _train(network, rows, subject)
            path.parent.mkdir(parents=True, exist_ok=True)
            weights = {key: value.contiguous() for key, value in network.state_dict().items()}
            write_atomically(path, safetensors.torch.save(weights))
    network.load_state_dict(safetensors.torch.load_file(path))
    return network.eval()


def _train(network: nn.Module, rows: Rows, subject: Subject) -> None:
    """AdamW under a one-cycle schedule."""
    batches = len(rows.x) // _BATCH
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, subject.rate, subject.epochs * batches, pct_start=0.2, anneal_strategy="linear"
    )
    for _ in range(subject.epochs):
        for chosen in torch.randperm(len(rows.x)).split(_BATCH)[:batches]:
            x, y = rows.x[chosen], rows.y[chosen]
            outputs = network(_augmented(x) if x.ndim == 4 else x)
            if y.is_floating_point():
                loss = functional.mse_loss(outputs[:, 0], y)
            else:
                loss = functional.cross_entropy(outputs, y)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()


def _augmented(x: Tensor) -> Tensor:
    """Half of the images are mirrored, and all are shifted."""
    x = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x, x.flip(3))
    top, left = torch.randint(2 * _SHIFT + 1, (2,)).tolist()
    padded = functional.pad(x, [_SHIFT] * 4, mode="reflect")
    shifted = padded[..., top : top + x.shape[2], left : left + x.shape[3]]
    return shifted.contiguous(memory_format=torch.channels_last)
