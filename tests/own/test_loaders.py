"""A loader gives what its plain tensors give, or is refused."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import dubito
from dubito import Config, InputError
from dubito.data.loaders import unstreamed

X, Y = torch.arange(20.0).view(10, 2), torch.arange(10)
PAIRS = data.TensorDataset(X, Y)
EVERY, SOME = list(range(10)), [7, 2, 5]


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class Buckets:
    def __iter__(self):
        return iter(torch.randperm(10).split(3))


@pytest.mark.filterwarnings("ignore:.*(worker processes|use of fork)")
@pytest.mark.parametrize(
    ("source", "options", "rows"),
    [
        (PAIRS, {"batch_size": 4, "shuffle": True, "drop_last": True}, EVERY),
        (PAIRS, {"batch_size": None, "shuffle": True}, EVERY),
        (PAIRS, {"batch_sampler": data.BatchSampler(data.RandomSampler(PAIRS), 4, True)}, EVERY),
        (PAIRS, {"batch_sampler": Buckets()}, EVERY),
        (PAIRS, {"sampler": data.SubsetRandomSampler(SOME)}, SOME),
        (PAIRS, {"sampler": data.SubsetRandomSampler(SOME[:2])}, SOME[:2]),
        (PAIRS, {"sampler": SOME, "batch_size": 2, "drop_last": True}, SOME),
        (Stream(), {"batch_size": 4, "drop_last": True, "num_workers": 2}, EVERY),
    ],
)
def test_each_row_comes_once_and_in_order(source, options, rows):
    loader, state = DataLoader(source, **options), torch.get_rng_state()
    before = dict(vars(loader))
    x, y = unstreamed(loader, keeps_order=True)
    np.testing.assert_array_equal(x, X[rows])
    np.testing.assert_array_equal(y, Y[rows])
    assert torch.get_rng_state().equal(state)
    assert vars(loader) == before


def test_a_loaders_own_steps_are_kept():
    class Halving(DataLoader):
        def __iter__(self):
            return ((x / 2, y) for x, y in super().__iter__())

    def shifted(items):
        x, y = data.default_collate(items)
        return x + 1, y

    x, _ = unstreamed(Halving(PAIRS, 4, shuffle=True, collate_fn=shifted))
    np.testing.assert_array_equal(x, (X + 1) / 2)


@pytest.mark.parametrize(
    ("sampler", "complaint"),
    [
        (data.WeightedRandomSampler(Y + 1, 10), "WeightedRandomSampler repeats rows"),
        (data.WeightedRandomSampler(Y + 1, 5, replacement=False), "picks them at random"),
        (data.DistributedSampler(PAIRS, 1, 0), "DistributedSampler changes the order"),
    ],
)
def test_a_sampler_that_would_bend_the_answers_is_refused(sampler, complaint):
    with pytest.raises(InputError, match=f"{complaint}.*loader.dataset"):
        unstreamed(DataLoader(PAIRS, sampler=sampler), keeps_order=True)


class Jittered(data.Dataset):
    def __len__(self):
        return 300

    def __getitem__(self, i):
        return torch.randn(2) + random.random() + np.random.rand() + i % 2, i % 2  # noqa: NPY002


def global_states():
    legacy = np.random.get_state()  # noqa: NPY002
    return torch.get_rng_state().tolist(), legacy[1].tolist(), legacy[2], random.getstate()


def test_reading_with_a_seed_leaves_the_generators_as_they_were():
    states = global_states()
    unstreamed(DataLoader(Jittered(), 32, shuffle=True), seed=0)
    assert global_states() == states


@pytest.mark.slow
def test_one_seed_gives_one_model_and_no_generator_is_touched(monkeypatch):
    monkeypatch.delattr("torch.cuda.manual_seed_all")
    module = nn.Sequential(nn.LazyLinear(2))
    model = dubito.Classifier(
        method="laplace", network=module, config=Config(epochs=10), random_state=0
    )
    answers = []
    for _ in range(2):
        Jittered()[0]  # moves every generator on
        states = global_states()
        model.fit(DataLoader(Jittered(), 32, shuffle=True), calibration="split")
        answers.append(model.predict_proba(X))
        assert global_states()[:-1] == states[:-1]  # importing rich draws from the last
    np.testing.assert_array_equal(*answers)


class Brightness(nn.Module):
    def __init__(self, white):
        super().__init__()
        self.white = white

    def forward(self, x):
        return 200 * (x.flatten(1).float().mean(1) / self.white - 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "white"), [(torch.tensor, 255), (Image.fromarray, 1)])
def test_bytes_reach_the_module_as_they_are_and_pictures_from_0_to_1(kind, white):
    pixels = np.random.default_rng(0).integers(256, size=(100, 8, 8), dtype=np.uint8)
    rows = data.StackDataset([*map(kind, pixels)], pixels.mean((1, 2)) > 127.5)
    assert dubito.wrap(Brightness(white), rows, random_state=0).score(rows) > 0.95
