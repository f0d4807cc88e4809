"""Errors and warnings, the wording that they share, and what other libraries have to say."""

import logging
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import takewhile

_LONGEST_GIST = 200
_CHATTY_LOGGERS = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")
_RELAYS = ("contextlib", "joblib", "sklearn")  # they call dubito on the user's behalf
# The two ways in which a message names a flag beside Python's argument.
_FLAG_FIRST = re.compile(r"(?<= )--[a-z-]+(?:[ =](?:'[^']*'|[^\s()]+))? \((?:in Python, )?(.+?)\)")
_FLAG_LAST = re.compile(r" \((?:--|dubito )[a-z][^()]*\)")


class InputError(ValueError):
    """A fault in the data, a file or an option. The message names the cause and the remedy."""


class TrainingError(RuntimeError):
    """Training could not produce a usable model."""


class ExportError(RuntimeError):
    """An exported graph did not give the answers of its model."""


class DubitoWarning(UserWarning):
    """The answer stands, but is weaker than what was asked for."""

    def __str__(self) -> str:
        return in_python(super().__str__())  # the commands show `args[0]`, which has their flags


def warn(message: str) -> None:
    """Issue a `DubitoWarning`, from the line on which the user's code called dubito."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames]
    outermost = len(packages) - packages[::-1].index("dubito")
    relays = [*takewhile(_RELAYS.__contains__, packages[outermost:])]
    warnings.warn(DubitoWarning(message), stacklevel=outermost + len(relays) + 1)


def in_python(message: str) -> str:
    """The message without the flags that it gives beside Python's arguments."""
    return _FLAG_LAST.sub("", _FLAG_FIRST.sub(r"`\1`", message))


def listed(values: Sequence[object], limit: int = 8) -> str:
    """The first few values, for a message."""
    shown = ", ".join(repr(value) for value in values[:limit])
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit:,} more"


def counted(count: int, noun: str) -> str:
    """As in "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def not_installed(module: str | None) -> InputError:
    """The refusal for a module that an install for serving leaves out."""
    return InputError(
        f"This needs the module {module}, which an install for serving leaves out. "
        "For all of dubito, run `pip install .` in its source folder."
    )


def require(module: str) -> None:
    """Refuse at once, and not after the data has been read. The module is not imported."""
    if find_spec(module) is None:
        raise not_installed(module)


def gist(error: BaseException) -> str:
    """The first line of the root cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = str(error).strip().partition("\n")[0] or type(error).__name__
    return line[:_LONGEST_GIST].rstrip(".: ")


@contextmanager
def quietly() -> Iterator[None]:
    """Silences PyTorch's exporter, which warns of its own internals and of absent libraries."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _CHATTY_LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
