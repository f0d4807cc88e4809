"""Fits small models on made-up data, and keeps them with their answers under the current format."""

import json
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import dubito

ROWS, ASKED = 300, 12
WORDS = ["parked", "in", "the", "street", "garage", "at", "night", "for", "work", "only"]


def table(rng, rows):
    frame = pd.DataFrame(
        {
            "size": rng.lognormal(size=rows).round(3),
            "score": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows).round(3)),
            "kind": rng.choice(["red", "green", "blue"], rows),
            "day": (np.datetime64("2024-01-01") + rng.integers(365, size=rows)).astype(str),
        }
    )
    amount = frame["size"] * np.exp((frame["kind"] == "red") + 0.2 * rng.normal(size=rows))
    return frame, amount


def bars(rng, rows):
    """A bright row or a bright column, on dark noise."""
    pixels = rng.integers(60, size=(rows, 12, 12, 3), dtype=np.uint8)
    labels = rng.choice(["across", "down"], rows)
    for image, label, place in zip(pixels, labels, rng.integers(2, 10, size=rows), strict=True):
        (image if label == "across" else image.swapaxes(0, 1))[place] = 230
    return pixels, labels


def models(rng):
    """Each name, fitted estimator and rows to ask about. The last of the rows is strange."""
    settings = {"random_state": 0, "verbose": False}
    small = settings | {"config": dubito.Config(epochs=20, members=2, max_depth=1, widths=[0.5])}
    (X, amount), (asked, _) = table(rng, ROWS), table(rng, ASKED)
    asked.loc[ASKED - 1, ["size", "kind"]] = 1e4, "purple"
    grade = np.array(["low", "middle", "high"])[np.digitize(amount, [0.8, 2])]
    yield "table-classifier", dubito.Classifier(**small).fit(X, grade), asked
    yield "table-regressor", dubito.Regressor(**small).fit(X, amount), asked

    (images, labels), (asked, _) = bars(rng, ROWS), bars(rng, ASKED)
    asked[-1] = rng.integers(256, size=asked.shape[1:])
    config = dubito.Config(epochs=10, template="lenet", widths=[0.5])
    yield "images", dubito.Classifier(config=config, **settings).fit(images, labels), asked

    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(2)
    backbone = torch.nn.Sequential(*layers, torch.nn.Flatten())
    on_features = dubito.Classifier(backbone=backbone, image_size=12, **small)
    yield "backbone", on_features.fit(images, labels, calibration="split"), asked

    config = dubito.Config(epochs=10, template="lenet", max_depth=1)
    with_depths = dubito.Classifier(method="dun", config=config, **settings)
    yield "images-dun", with_depths.fit(images, labels), asked

    config = dubito.Config(epochs=20, widths=[0.5])
    bayesian = dubito.Regressor(method="bayes", config=config, **settings)
    yield "table-bayes", bayesian.fit(X, amount), table(rng, ASKED)[0]

    X, amount = table(rng, 2 * ROWS)
    claims, asked = amount * (rng.random(len(X)) < 0.5), table(rng, ASKED)[0]
    asked.loc[ASKED - 1, "size"] = 1e4
    binned = dubito.Regressor(method="dropout", config=config, bounds=(0, 1e4), **settings)
    yield "table-histogram", binned.fit(X, claims), asked

    is_bad = (X["kind"] == "blue") & (X["score"].abs() < 0.3)
    taught = dubito.Regressor(method="plain", config=config, **settings)
    asked.loc[0, ["kind", "score"]] = "blue", 0.0
    yield "table-known-bad", taught.fit(X[~is_bad], amount[~is_bad], unfamiliar=X[is_bad]), asked

    own = torch.nn.Sequential(torch.nn.Conv1d(2, 4, 3), torch.nn.Flatten(), torch.nn.Linear(16, 2))
    signals, asked = (rng.normal(size=(rows, 2, 6)).astype(np.float32) for rows in (ROWS, ASKED))
    asked[-1] *= 50
    adapted = dubito.Classifier(network=own, config=dubito.Config(epochs=20), **settings)
    yield "own-network", adapted.fit(signals, signals[:, 0].sum(axis=1) > 0), asked
    yield "wrapped", dubito.wrap(own, signals, own(torch.tensor(signals)).argmax(1)), asked

    (X, amount), (asked, _) = table(rng, 2 * ROWS), table(rng, ASKED)
    for frame in X, asked:
        frame["years"] = rng.uniform(0.1, 1, len(frame)).round(2)
        frame["note"] = [" ".join(rng.choice(WORDS, 5)) for _ in range(len(frame))]
    quick = settings | {"method": "plain", "config": config}
    priced = dubito.Regressor(monotone={"size": +1}, always_familiar=["score"], **quick)
    counts = rng.poisson(amount * X["years"])
    yield "table-pricing", priced.fit(X, counts, exposure="years", subgroups=["kind"]), asked
    grades = pd.cut(amount, [0, 0.8, 2, np.inf], labels=["low", "middle", "high"])
    yield "table-grades", dubito.Classifier(**quick).fit(X, grades), asked


def main():
    for name, model, asked in models(np.random.default_rng(0)):
        with tempfile.TemporaryDirectory() as scratch:
            model.save(saved := Path(scratch, "model"))
            with zipfile.ZipFile(saved) as archive:
                version = json.loads(archive.read("manifest.json"))["version"]
            folder = Path(__file__).parent / str(version)
            folder.mkdir(exist_ok=True)
            if (kept := folder / f"{name}.dubito").exists():
                continue
            kept.write_bytes(saved.read_bytes())
        if isinstance(asked, pd.DataFrame):
            asked.to_csv(folder / f"{name}.rows.csv", index=False)
        else:
            np.save(folder / f"{name}.rows.npy", asked)
        model.assess(asked).to_json(folder / f"{name}.answers.json", orient="records", lines=True)


if __name__ == "__main__":
    main()
