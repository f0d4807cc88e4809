"""What dubito raises on purpose, and how it passes on what other libraries say."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_LONGEST_GIST = 200
_CHATTY_LOGGERS = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")


class InputError(ValueError):
    """A fault in the data, a file or an option. The message names the cause and the remedy."""


class TrainingError(RuntimeError):
    """Training could not produce a usable model."""


class ExportError(RuntimeError):
    """An exported graph did not give the answers of its model."""


class DubitoWarning(UserWarning):
    """The answer stands, but is weaker than what was asked for."""


def warn(message: str) -> None:
    """Issue a `DubitoWarning`."""
    warnings.warn(message, DubitoWarning, stacklevel=2)


def not_installed(module: str | None) -> InputError:
    """For a module that an install for serving leaves out."""
    return InputError(
        f"This needs the module {module}, which an install for serving leaves out. "
        "For all of dubito, run `pip install .` in its source folder."
    )


def require(module: str) -> None:
    """Refuse at once, and not after the data has been read. The module is not imported."""
    if find_spec(module) is None:
        raise not_installed(module)


def gist(error: BaseException) -> str:
    """The first line of the error that began it all."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = str(error).strip().partition("\n")[0] or type(error).__name__
    return line[:_LONGEST_GIST].rstrip(".: ")


@contextmanager
def quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and of each optional library that is absent."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _CHATTY_LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
