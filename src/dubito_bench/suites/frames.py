"""Frames from a broken camera, put to small fits from scratch and on a backbone."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from dubito import Classifier
from dubito.arrays import Array
from dubito_bench.datasets import load_images
from dubito_bench.image_scores import HARMLESS
from dubito_bench.report import cell, paragraphs, table
from dubito_bench.results import Results
from dubito_bench.suite import Figures, Run, Schedule, Suite, Workspace

_AIM = 0.95
_BACKBONE = {"backbone": "facebook/dinov2-small", "image_size": 84}
_FITS: dict[str, tuple[str, dict[str, Any], int, int]] = {  # training images, and of each fault
    "mnist-auto": ("mnist", {"method": "auto"}, 2_000, 500),
    "cifar10-plain": ("cifar10", {"method": "plain"}, 1_000, 500),
    "cifar10-dun": ("cifar10", {"method": "dun", "augment": "none"}, 300, 500),
    "cifar10-backbone": ("cifar10", _BACKBONE, 300, 100),
}


def _each(low: float, high: float, images: Array, rng: np.random.Generator) -> Array:
    """One number for each image."""
    return rng.uniform(low, high, (len(images),) + (1,) * (images.ndim - 1))


def _blank(images: Array, rng: np.random.Generator) -> Array:
    """By turns black, white, a grey and any colour."""
    colours = rng.uniform(0, 255, (len(images), 1, 1, *images.shape[3:]))
    colours[0::4], colours[1::4], colours[2::4] = 0, 255, _each(0, 255, images[2::4], rng)
    return np.broadcast_to(colours, images.shape)


def _saturated(images: Array, rng: np.random.Generator) -> Array:
    return _each(6, 12, images, rng) * (images + 16.0)


def _nearly_black(images: Array, rng: np.random.Generator) -> Array:
    return rng.normal(_each(0.02, 0.08, images, rng) * images, 1)


def _noise(images: Array, rng: np.random.Generator) -> Array:
    """Uniform or Gaussian, and in colour or the same in every channel."""
    spread = _each(10, 60, images, rng) * rng.normal(size=images.shape)
    noise = _each(64, 192, images, rng) + spread
    noise[::2] = rng.uniform(0, 255, images[::2].shape)
    if images.ndim == 4:
        noise[::3] = noise[::3, ..., :1]
    return noise


def _half(images: Array, rng: np.random.Generator) -> Array:
    """The top, the bottom, the left or the right is blank."""
    down, across = np.indices(images.shape[1:3]) / np.reshape(images.shape[1:3], (2, 1, 1))
    lost = rng.choice([down < 0.5, down >= 0.5, across < 0.5, across >= 0.5], len(images))
    return np.where(lost[..., None] if images.ndim == 4 else lost, _blank(images, rng), images)


FAULTS: dict[str, Callable[[Array, np.random.Generator], Array]] = {
    "blank": _blank,
    "saturated": _saturated,
    "nearly_black": _nearly_black,
    "noise": _noise,
    "half": _half,
}


def broken(images: Array, fault: str, rng: np.random.Generator) -> Array:
    """`images` [row, height, width] or [row, height, width, 3] under one of `FAULTS`."""
    frames: Array = FAULTS[fault](images, rng).round().clip(0, 255).astype(np.uint8)
    return frames


def flagged(
    workspace: Workspace, seed: int, dataset: str, fit: Mapping[str, Any], train: int, test: int
) -> Figures:
    """The share of test images that is unfamiliar: as they are, harmlessly changed, and broken."""
    X, y = load_images(workspace.data, dataset, "train")
    model = Classifier(**fit, effort="quick", random_state=seed, verbose=False)
    model.fit(X[:train], y[:train])
    images = load_images(workspace.data, dataset, "test")[0][:test]
    rng = np.random.default_rng(seed)
    sets = {"sound": images, "dim": HARMLESS["dim"](images)}
    sets |= {fault: broken(images, fault, rng) for fault in FAULTS}
    return {
        name: float((model.assess(frames)["decision"] == "unfamiliar").mean())
        for name, frames in sets.items()
    }


def _runs(_: Schedule) -> Iterator[Run]:
    for name, (dataset, fit, train, test) in _FITS.items():
        settings = {"dataset": dataset, "fit": fit, "train": train, "test": test}
        yield Run(flagged, {"fit": name}, 0, settings, (dataset,), minutes=1)


def _report(results: Results) -> str:
    columns = ("sound", "dim", *FAULTS)
    return paragraphs(
        "The share of test images that is called unfamiliar, at 5% false alarms. The aim for each "
        f"fault is {_AIM}. A dim image has 0.7 of its brightness, and should pass.",
        table(
            ["", "training images", "images of each", *(c.replace("_", " ") for c in columns)],
            [
                [name, f"{train:,}", f"{test:,}"]
                + [cell(results.where(fit=name), column) for column in columns]
                for name, (_, _, train, test) in _FITS.items()
            ],
        ),
        f"The fits have the quick effort. The backbone is `{_BACKBONE['backbone']}` at "
        f"{_BACKBONE['image_size']} pixels, and `dun` trains without augmentation. No fit sees a "
        "broken frame, but the pixels' statistics were designed with these faults in view, on "
        "other images.",
    )


SUITE = Suite(title="Broken frames", runs=_runs, report=_report, summary=_report)
