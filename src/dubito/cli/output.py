"""What the commands write: plain messages on standard error, and results as text, JSON or CSV."""

import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import typer

from dubito.atomic import check_writable, replacing
from dubito.data.encoded import Schema
from dubito.display import aligned, format_score, printable
from dubito.errors import DubitoWarning, InputError
from dubito.io.datasets import Dataset

_NOT_CSV = (".parquet", ".xlsx", ".xls", ".json", ".jsonl", ".tsv", ".gz", ".zip", ".dubito")
_FORMULA = r"^([\t\r]|\s*[=+\-@])"
_PLAIN_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_NEEDS_QUOTES = r'[",\r\n]'
# A spreadsheet that splits at semicolons or tabs starts a new cell there, quoted or not.
_FORMULA_AFTER_SPLIT = r'([;\t])([ "]*[=+\-@])'


def tell(message: str, quiet: bool = False) -> None:
    """Say something to the person, outside the results."""
    if not quiet:
        print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each warning once, as one line without Python's file and line number."""
    seen: set[str] = set()

    def show(message: Warning | str, *_where: object) -> None:
        with_flags = message.args[0] if isinstance(message, DubitoWarning) else str(message)
        text = " ".join(with_flags.split())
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
        output.write(f"{printable(text)}\n".encode())


def answer_in_json(record: Mapping[Any, object]) -> None:
    """Write a command's result for a program to read."""
    with standard_output() as output:
        output.write(f"{json.dumps(record, indent=2, ensure_ascii=False, default=str)}\n".encode())


def score_table(scores: Mapping[str, float], baseline: Mapping[str, float] | None = None) -> str:
    """A name and a value on each line, and beside it the linear baseline's if there is one."""
    linear = {name: f"(linear: {format_score(value)})" for name, value in (baseline or {}).items()}
    return aligned(
        [(name, format_score(value), linear.get(name, "")) for name, value in scores.items()]
    )


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[str | Path | None]) -> None:
    """Refuse, before any work, a path that cannot be written or that another file needs."""
    taken = [Path(path) for path in inputs if path and path != "-"]
    for output in filter(None, outputs):
        if str(output) == "-":
            raise InputError("This output cannot go to standard output ('-'). Give a file name.")
        check_writable(output)
        if any(_same_file(output, other) for other in taken):
            raise InputError(
                f"Writing {output} would overwrite another file of this command. "
                "Choose another path."
            )
        taken.append(output)


def _same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.is_file() and first.samefile(second)  # a terminal can be read and written
    return first.resolve() == second.resolve()


def csv_destination(
    output: Path | None, inputs: Sequence[str | Path]
) -> AbstractContextManager[BinaryIO]:
    """Standard output, or a file that is checked now and replaced once it is whole."""
    if output is None or str(output) == "-":
        return standard_output()
    if output.suffix.lower() in _NOT_CSV:
        raise InputError(f"The answers are CSV, which {output.name} would hide. End it in .csv.")
    check_outputs([output], inputs)
    return replacing(output)


def in_pieces(
    chunks: Iterable[Dataset], schema: Schema, answers_for: Callable[[Any], pd.DataFrame], most: int
) -> Iterator[pd.DataFrame]:
    """The answers and identifiers of at `most` so many rows at a time, and of an empty table."""
    for chunk in chunks:
        for start in range(0, max(len(chunk), 1), most):
            rows = chunk.inputs(slice(start, start + most))
            answers = answers_for(rows)
            for name, values in schema.passed_through(rows).items():
                while name in answers:
                    name = f"input_{name}"
                answers[name] = values
            yield answers


def write_csv(frames: Iterable[pd.DataFrame], output: BinaryIO) -> None:
    """A header, and a line for each row. No cell can act as a spreadsheet formula.

    Numbers read back exactly, and a tuple becomes a JSON list.
    """
    for number, frame in enumerate(frames):
        if number == 0:
            names = _harmless(pa.array([str(name) for name in frame.columns], pa.string()))
            output.write(f"{','.join(names.to_pylist())}\n".encode())
        if len(frame):
            columns = [pc.fill_null(_cells(column), "") for _, column in frame.items()]
            lines = pc.binary_join_element_wise(*columns, ",")
            text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
            output.write(text[0].as_buffer())
            output.write(b"\n")


def _cells(column: pd.Series) -> pa.Array:
    if column.dtype.kind in "fiu" or isinstance(column.dtype, pd.StringDtype):
        cells = pa.table({"cells": column})["cells"].combine_chunks()
        return cells.cast(pa.string()) if column.dtype.kind in "fiu" else _harmless(cells)
    # Labels, sets and decisions take few values, so each is spelled once.
    positions, values = pd.factorize(column)
    spellings = _harmless(pa.array([_spelling(value) for value in values], pa.string()))
    return spellings.take(pa.array(positions, mask=positions < 0))


def _spelling(value: object) -> str:
    if isinstance(value, tuple):
        items = [item.item() if isinstance(item, np.generic) else item for item in value]
        return json.dumps(items, ensure_ascii=False, default=str)
    return str(value)


def _harmless(text: pa.Array) -> pa.Array:
    """Put an apostrophe before what would start a formula, then quote as RFC 4180 asks."""
    text = text.cast(pa.string())
    is_formula = pc.and_not(
        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _PLAIN_NUMBER)
    )
    text = pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
    text = pc.replace_substring_regex(text, _FORMULA_AFTER_SPLIT, r"\1'\2")
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, _NEEDS_QUOTES), quoted, text)
