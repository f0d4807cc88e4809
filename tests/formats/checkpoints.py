"""The fits whose checkpoints are kept. Run it to keep those of the current format."""

import json
import re
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import safetensors.torch

import dubito
from dubito.fit import checkpoints, run
from dubito.fit.training import Training

BROKEN_AFTER = 30
_DIGEST_BYTES = 32
_SETTINGS = {"random_state": 0, "false_alarm": 0.2}  # few rows are held out


def table():
    """Whole numbers, so that every machine takes the same digest of them."""
    count = np.arange(128)
    X = pd.DataFrame({"a": count % 16, "b": count // 16, "kind": np.where(count % 3, "x", "y")})
    return X, X["a"] > 7


def images():
    pixels = (np.arange(64 * 12 * 12) ** 2 % 251).astype(np.uint8).reshape(64, 12, 12)
    return pixels, np.arange(64) % 2


def small_fit(folder):
    config = dubito.Config(epochs=150, widths=[0.25])
    model = dubito.Classifier(method="bayes", config=config, checkpoint_dir=folder, **_SETTINGS)
    return model.fit(*table())


def small_auto_fits(folder):
    """Fit `auto` to a table and to images, and yield the name and the file of each stage."""
    one_path = {"widths": [0.5], "activations": ["relu"], "bayesian_layers": 1, "max_depth": 1}
    for kind, data, more in (
        ("table", table(), {"members": 2, "controller": "score"}),
        ("images", images(), {"controller": "score"}),
    ):
        config = dubito.Config(epochs=2, **one_path, **more)
        dubito.Classifier(config=config, checkpoint_dir=folder / kind, **_SETTINGS).fit(*data)
        for path in sorted((folder / kind).glob("*.stage")):
            yield f"{kind}/{path.stem}", path


def layouts(folder):
    """The shape of each tensor that `auto` saves. A search's checkpoint is too large to keep."""
    shapes = {}
    for stage, path in small_auto_fits(folder):
        tensors = safetensors.torch.load(path.read_bytes()[_DIGEST_BYTES:])
        # On a table the later stages take the shape of whichever trial won.
        is_fixed = stage not in ("table/search", "table/training")
        shapes[stage] = " ".join(
            f"{name}{list(tensor.shape) if is_fixed else ''}"
            for name, tensor in sorted(tensors.items())
        )
    return shapes


def default_layouts(folder):
    """The kinds of stage of the default searches, and of tensor in each. Winners vary in shape."""
    names = defaultdict(set)
    for kind, data, epochs in (("table", table(), 2), ("images", images(), 400)):
        config = dubito.Config(epochs=epochs, widths=[0.25, 0.5], activations=["relu"], max_depth=1)
        dubito.Classifier(config=config, checkpoint_dir=folder / kind, **_SETTINGS).fit(*data)
        for path in (folder / kind).glob("*.stage"):
            tensors = safetensors.torch.load(path.read_bytes()[_DIGEST_BYTES:])
            stage = f"{kind}/{path.stem.partition('-')[0]}"
            names[stage] |= {re.sub("[0-9]+", "N", name) for name in tensors}
    return {stage: " ".join(sorted(names[stage])) for stage in sorted(names)}


def main():
    folder, step = Path(__file__).parent / str(checkpoints.FORMAT), Training.step

    def break_off(job, index, done):
        if index == BROKEN_AFTER:
            raise KeyboardInterrupt
        step(job, index, done)

    (folder / "checkpoint").mkdir(parents=True)  # never over a kept one
    with (
        patch.object(Training, "step", break_off),
        patch.object(run, "SAVE_INTERVAL", 0.0),
        suppress(KeyboardInterrupt),
    ):
        small_fit(folder / "checkpoint")
    for name, describe in (("checkpoint", layouts), ("default", default_layouts)):
        with tempfile.TemporaryDirectory() as scratch:
            described = json.dumps(describe(Path(scratch)), indent=1)
        (folder / f"{name}-layouts.json").write_text(described)


if __name__ == "__main__":
    main()
