"""Finds a small neural network that knows when it doesn't know, and answers in one pass.

The public names load on first use, so that a prediction never waits for torch to be imported.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from dubito import errors
from dubito.errors import DubitoWarning, InputError, TrainingError

if TYPE_CHECKING:
    from dubito import metrics, nn
    from dubito.architecture import Architecture
    from dubito.comparison import compare
    from dubito.config import Config
    from dubito.estimators import Classifier, Regressor, load, wrap
    from dubito.io.datasets import read_images

    __version__: str

# ONNX Runtime reads this when it is imported. Its telemetry thread uses the network, and makes a
# forked child hang at exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "Architecture",
    "Classifier",
    "Config",
    "DubitoWarning",
    "InputError",
    "Regressor",
    "TrainingError",
    "__version__",
    "compare",
    "load",
    "metrics",
    "nn",
    "read_images",
    "wrap",
]

_HOMES = {
    "Architecture": "architecture",
    "Classifier": "estimators",
    "Config": "config",
    "Regressor": "estimators",
    "compare": "comparison",
    "load": "estimators",
    "read_images": "io.datasets",
    "wrap": "estimators",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"dubito.{_HOMES[name]}"), name)
    if name in ("metrics", "nn"):
        errors.require("torch" if name == "nn" else "sklearn")
        return import_module(f"dubito.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("dubito")
    raise AttributeError(f"module 'dubito' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
