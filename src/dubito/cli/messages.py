"""The two streams: results on standard output, and plain messages on standard error."""

import json
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import BinaryIO

import typer

from dubito.display import aligned, format_score, printable
from dubito.errors import DubitoWarning
from dubito.predictive.policy import Policy, warn
from dubito.runtime.model import Model


def tell(message: str) -> None:
    """Say something to the person, outside the results."""
    print(printable(message), file=sys.stderr, flush=True)


def say_what_is_left(model: Model, policy: Policy, quiet: bool) -> None:
    """Under costs or a limit: how many rows are accepted, or that the limit cannot be met."""
    if policy.max_error is None and policy.max_width is None and policy.costs is None:
        return
    left = model.task.acceptance(policy)
    if not left.is_reachable:
        warn(left.sentence)  # shown once, though `assess` may warn of the same
    elif not quiet:
        tell(left.sentence)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each warning once, as one line without Python's file and line number."""
    seen: set[str] = set()

    def show(message: Warning | str, *_where: object) -> None:
        text = " ".join(str(message).split())
        # Each chunk of a long file repeats a warning with its own counts. Quoted names differ.
        kind = re.sub(r"('[^']*')|\d[\d,.]*", r"\1", text)
        if kind not in seen:
            seen.add(kind)
            tell(f"Warning: {text}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", DubitoWarning)
        warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # an error follows
        warnings.showwarning = show  # type: ignore[assignment]
        yield


@contextmanager
def standard_output() -> Iterator[BinaryIO]:
    """Standard output as bytes. A reader that leaves early, as `head` does, is no fault."""
    try:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        drop_unwritable_output()
        raise typer.Exit from None
    except OSError as error:
        error.filename = error.filename or "standard output"
        raise


def drop_unwritable_output() -> None:
    """Python flushes once more at exit, and would then print a traceback and exit with 120."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def answer(text: str) -> None:
    """Write a command's result, as UTF-8 whatever the locale."""
    with standard_output() as output:
        output.write(f"{text}\n".encode())


def answer_in_json(record: Mapping[str, object]) -> None:
    """Write a command's result for a program to read."""
    answer(json.dumps(record, indent=2, ensure_ascii=False, default=str))


def score_table(scores: Mapping[str, float], baseline: Mapping[str, float] | None = None) -> str:
    """A name and a value on each line, and beside it the linear baseline's if there is one."""
    linear = {name: f"(linear: {format_score(value)})" for name, value in (baseline or {}).items()}
    return aligned(
        [(name, format_score(value), linear.get(name, "")) for name, value in scores.items()]
    )
