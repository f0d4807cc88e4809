import numpy as np
import pytest
import torch
from torch import nn

from dubito.backbones.graphs import freeze
from dubito.backbones.pretrained import load_models
from dubito.progress import Silent

SIDE = 16
COLOURS = {"red": (200, 60, 60), "green": (60, 200, 60), "blue": (60, 60, 200)}


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DUBITO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def make_module():
    """A tiny network that is left in training mode, where it would be random."""

    def make_module():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return nn.Sequential(nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.Tanh(), nn.Dropout())

    return make_module


@pytest.fixture(scope="session")
def load_backbone():
    """Freezes a source as it is, with no search."""

    def load_backbone(source, size=(SIDE, SIDE)):
        return freeze(*load_models(source, np.array([[*size, 3]]), None, Silent()))

    return load_backbone


@pytest.fixture(scope="session")
def backbone(make_module, load_backbone):
    """Frozen once, since that is slow. A fit takes it in place of the module."""
    return load_backbone(make_module(), (SIDE, SIDE))


@pytest.fixture(scope="session")
def photos():
    """Makes noisy images whose label is their colour."""

    def photos(count, seed=0, side=SIDE):
        rng = np.random.default_rng(seed)
        labels = np.resize(list(COLOURS), count)
        tints = np.array([COLOURS[label] for label in labels]) + rng.normal(0, 15, (count, 3))
        pixels = tints[:, None, None] + rng.normal(0, 20, (count, side, side, 3))
        return pixels.clip(0, 255).astype(np.uint8), labels

    return photos


class Notes(list):
    """A `Progress` that keeps what it is told."""

    note = list.append

    def update(self, stage, done):
        pass


@pytest.fixture
def notes():
    return Notes()
