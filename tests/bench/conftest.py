import gzip
import json

import numpy as np
import pandas as pd
import pytest

from dubito_bench import timing
from dubito_bench.datasets import UCI
from dubito_bench.suite import Workspace


def _images(rng, count, *shape):
    labels = np.arange(count, dtype=np.uint8) % 2
    noise = rng.integers(100, size=(count, *shape))
    return (noise + 150 * labels.reshape(-1, *[1] * len(shape))).astype(np.uint8), labels


@pytest.fixture(scope="session")
def synthetic_data(tmp_path_factory):
    """A few made-up rows under the name of each public set."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for name in ("mnist", "fashion-mnist", "cifar10", "svhn", "uci", "tables"):
        (folder / name).mkdir()
    for part, prefix, count in (("train", "train", 64), ("test", "t10k", 16)):
        for name in ("mnist", "fashion-mnist"):
            images, labels = _images(rng, count, 28, 28)
            for kind, header, array in (("images-idx3", 16, images), ("labels-idx1", 8, labels)):
                content = gzip.compress(bytes(header) + array.tobytes())
                (folder / name / f"{prefix}-{kind}-ubyte.gz").write_bytes(content)
        for name in ("cifar10", "svhn"):
            images, labels = _images(rng, count, 32, 32, 3)
            np.savez(folder / name / f"{part}.npz", images=images, labels=labels)

    X = pd.DataFrame(rng.normal(size=(100, 2)), columns=["a", "b"])
    score = X["a"] + rng.normal(size=len(X))
    for name in UCI:
        X.assign(y=score).to_csv(folder / "uci" / f"{name}.csv", index=False)
        for kind in ("splits", "gap-splits"):
            (folder / "uci" / f"{name}.{kind}.json").write_text(json.dumps([list(range(20))] * 20))
    table = X.assign(c=rng.choice(["p", "q"], len(X)), y=np.where(score > 0, "Y", "N"))
    table.to_csv(folder / "tables" / "loan.csv", index=False)
    pd.concat([table] * 3).to_csv(folder / "tables" / "heart.csv", index=False)
    adult = pd.concat([X] * 6 + [table[["c", "c", "y"]]], axis=1)  # has 15 columns
    for part in ("data", "test"):
        adult.to_csv(folder / "tables" / f"adult.{part}", index=False, header=False)
    return folder


@pytest.fixture
def workspace(synthetic_data, tmp_path):
    return Workspace(data=synthetic_data, work=tmp_path)


@pytest.fixture
def short_turns(monkeypatch):
    """One call a turn and no pause, for tests that judge no time."""
    monkeypatch.setattr(timing, "_TURN_SECONDS", 1e-9)
    monkeypatch.setattr(timing, "_PAUSE_SECONDS", 0)
