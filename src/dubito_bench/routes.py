"""Made-up rows, and each route from rows to a model. Only the public interface is used."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from torch import nn

from dubito import Classifier, Config, Regressor, wrap
from dubito.arrays import Array, Floats, Ints

ROUTES = ("student", "members", "plain", "images", "backbone", "wrap", "adapted")
TASKS = {"classification": Classifier, "regression": Regressor}
ROWS = {"few": 300, "many": 2_000, "groups": 300, "weights": 600, "time": 600}
"""The rows that a fit is given under each condition."""

GROUP_SIZE = 10

_NUMBERS, _CLASSES = 4, 3
_OWN_CODES = 0.02  # the share of rows whose category no other row has
_HEAVY_ROWS, _HEAVY_WEIGHT = 0.25, 5.0
_SHORT = Config(epochs=5)


@dataclass(frozen=True)
class Rows:
    """A sample of a made-up population, before it takes the form that a route reads."""

    numbers: Floats  # [row, number], which float32 holds exactly
    codes: Array
    y: Array
    chances: Floats  # [row, class], the true probabilities of a classification
    groups: Ints  # outside the condition `groups`, each row is its own
    weights: Floats

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.numbers).add_prefix("x").assign(code=self.codes)


@dataclass(frozen=True)
class Simulation:
    """One route to a model, under one condition, for one task."""

    route: str
    condition: str
    task: str

    def draw(self, rng: np.random.Generator, count: int, *, from_start: bool = False) -> Rows:
        """Rows of new groups. Under `time`, those `from_start` begin with a calmer period."""
        size = GROUP_SIZE if self.condition == "groups" else 1
        groups = np.arange(count) // size
        # With groups, half of the variance of each input and of the noise is the group's.
        shared, own = rng.normal(size=(2, count, _NUMBERS + _CLASSES))
        numbers, effects = np.split((shared[groups] + own) / np.sqrt(2), [_NUMBERS], axis=1)
        # Heavy rows lie further out and are noisier, so the weighted population is a harder one.
        is_heavy = (rng.random(count) < _HEAVY_ROWS) & (self.condition == "weights")
        numbers = (numbers * (1 + 0.3 * is_heavy[:, None])).astype(np.float32).astype(float)
        is_calm = (np.arange(count) < count / 2) & (from_start and self.condition == "time")
        noise = np.select([is_heavy, is_calm], [2.0, 0.5], 1.0)
        # On a nearly noiseless target no student comes close, so `auto` serves its members.
        noise *= 0.001 if self.route == "members" else 1.0

        a, b, c, d = numbers.T
        signal = (a + b + c + d) / 2 + 0.5 * np.sin(a * b)
        # One class is clear and two are close, so that a limit on errors binds but can be met.
        logits = np.c_[(a - b) / 3, (b - a) / 3, 10 * signal] / noise[:, None] + effects
        chances = softmax(logits, axis=1)
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        y = labels if self.task == "classification" else signal + 0.5 * noise * effects[:, 0]

        codes = rng.choice(np.array(["north", "south", "east"], dtype=object), count)
        has_own = rng.random(count) < _OWN_CODES
        codes[has_own] = [f"own-{number:x}" for number in rng.integers(2**60, size=has_own.sum())]
        return Rows(numbers, codes, y, chances, groups, np.where(is_heavy, _HEAVY_WEIGHT, 1.0))

    def inputs(self, rows: Rows) -> Any:
        """A tensor; images of 8 pixels a side, with a quarter for each number; or a table."""
        if self.route in ("wrap", "adapted"):
            return torch.tensor(rows.numbers).float()
        if self.route in ("images", "backbone"):
            quarters = np.kron(rows.numbers.reshape(-1, 2, 2), np.ones((4, 4)))
            grain = np.random.default_rng(0).normal(0, 5, quarters.shape)
            return (128 + 30 * quarters + grain).clip(0, 255).astype(np.uint8)
        return rows.table

    def fit(self, rng: np.random.Generator) -> tuple[Classifier | Regressor, list[Rows]]:
        """A model, and the samples that it was given."""
        count, seed = ROWS[self.condition], int(rng.integers(2**31))
        rows = self.draw(rng, count, from_start=True)
        X, given = self.inputs(rows), self._keywords(rows)
        if self.condition == "time":
            given["time"] = np.arange(count)
        options: dict[str, Any] = {"random_state": seed, "n_jobs": 1, "verbose": False}
        model = TASKS[self.task](**options, effort="standard" if self.route == "wrap" else "quick")
        match self.route:
            case "plain":
                model.set_params(method="plain")
            case "images":
                model.set_params(config=_SHORT)
            case "backbone":
                with seeded(seed):
                    backbone = nn.Sequential(nn.Conv2d(1, 4, 4, stride=4), nn.Tanh(), nn.Flatten())
                model.set_params(backbone=backbone, config=_SHORT)
                given["calibration"] = "split"
            case "wrap":
                network = self._overfitted(self.draw(rng, count), seed)
                if not given:
                    return wrap(network, X, rows.y, **options), [rows]
                model.set_params(method="wrap", network=network)
            case "adapted":
                model.set_params(network=self._overfitted(rows, seed), config=_SHORT)
                fresh = self.draw(rng, count)
                pair = self.inputs(fresh), fresh.y
                if keywords := self._keywords(fresh):  # which `calibration` has no place for
                    return model.fit(X, rows.y, **given).calibrate(*pair, **keywords), [rows, fresh]
                return model.fit(X, rows.y, **given, calibration=pair), [rows, fresh]
        return model.fit(X, rows.y, **given), [rows]

    def _keywords(self, rows: Rows) -> dict[str, Any]:
        """What `fit` and `calibrate` are told of the rows."""
        if self.condition == "groups":
            return {"groups": rows.groups}
        return {"sample_weight": rows.weights} if self.condition == "weights" else {}

    def _overfitted(self, rows: Rows, seed: int) -> nn.Module:
        """A user's network, trained until it does better on these rows than on any others."""
        x, y = self.inputs(rows), torch.tensor(rows.y)
        if self.task == "classification":
            outputs, loss = _CLASSES, nn.functional.cross_entropy
        else:
            outputs, loss, y = 1, nn.functional.mse_loss, y.float()[:, None]  # type: ignore[assignment]
        with seeded(seed):
            network = nn.Sequential(nn.Linear(_NUMBERS, 64), nn.ReLU(), nn.Linear(64, outputs))
            optimiser = torch.optim.Adam(network.parameters(), lr=0.02)
            for _ in range(300):
                optimiser.zero_grad()
                loss(network(x), y).backward()
                optimiser.step()
        return network.eval()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """PyTorch's own layers draw from its global generator. One thread makes sums repeatable."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)
