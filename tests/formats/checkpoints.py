"""The fit whose checkpoints are kept. Run it to keep that of the current format."""

from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import dubito
from dubito.fit import checkpoints, run
from dubito.fit.training import Training

BROKEN_AFTER = 30
_SETTINGS = {"random_state": 0, "false_alarm": 0.2}  # few rows are held out


def table():
    """Whole numbers, so that every machine takes the same digest of them."""
    count = np.arange(128)
    X = pd.DataFrame({"a": count % 16, "b": count // 16, "kind": np.where(count % 3, "x", "y")})
    return X, X["a"] > 7


def small_fit(folder):
    config = dubito.Config(epochs=150, widths=[0.25])
    model = dubito.Classifier(method="bayes", config=config, checkpoint_dir=folder, **_SETTINGS)
    return model.fit(*table())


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
    (folder / "checkpoint" / "checkpoint.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
