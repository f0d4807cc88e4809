"""`dubito predict`. It must start quickly, so it imports neither torch nor scikit-learn."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import pandas as pd
from typer import Option

from dubito.atomic import replacing
from dubito.cli import options as shared
from dubito.cli.csv_output import write_header, write_rows
from dubito.cli.files import check_outputs
from dubito.cli.messages import say_what_is_left, standard_output, tell
from dubito.data.schema import TableSchema
from dubito.errors import InputError
from dubito.io.datasets import Dataset, stream_dataset
from dubito.io.tables import ReadOptions
from dubito.predictive.policy import Policy, warn
from dubito.runtime.file import load_model
from dubito.runtime.model import Model

_NOT_CSV = (".parquet", ".xlsx", ".xls", ".json", ".jsonl", ".tsv", ".gz", ".zip", ".dubito")
_MOST_CELLS = 2_000_000  # of output at a time: a model of many labels has many columns

CsvOutput = Annotated[
    Path | None,
    Option("--output", "-o", metavar="FILE", help="Write here, not to standard output."),
]


@shared.grouping(reading=shared.reading, asked=shared.decisions)
def predict(
    model_file: shared.ModelFile,
    data: shared.Data,
    output: CsvOutput = None,
    reasons: Annotated[
        bool, Option("--reasons", help="Add a sentence on why each row was not accepted.")
    ] = False,
    quantiles: shared.Quantiles = None,
    quiet: shared.Quiet = False,
    *,
    reading: ReadOptions,
    asked: dict[str, Any],
) -> None:
    """Give each row or image a prediction and a decision, as CSV."""
    destination = csv_destination(output, inputs=[model_file, data])
    model = load_model(model_file)
    policy = model.policy(**asked, quantiles=shared.levels(quantiles))
    if model.is_calibrated:
        say_what_is_left(model, policy, quiet)
    else:
        warn(model.why_uncalibrated)
    chunks = stream_dataset(data, reading, model.schema)
    with destination as file:
        decisions = write_answers(model, chunks, policy, file, reasons)
    if not quiet and model.is_calibrated:
        counts = ", ".join(f"{count:,} {decision}" for decision, count in decisions.items())
        tell(f"{decisions.total():,} row{'s' * (decisions.total() != 1)}: {counts}.")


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


def write_answers(
    model: Model, chunks: Iterable[Dataset], policy: Policy, file: BinaryIO, reasons: bool = False
) -> Counter[str]:
    """Write the CSV a piece at a time, and count the decisions."""
    decisions = Counter(accept=0, refer=0, unfamiliar=0)
    step = _MOST_CELLS // model.task.outputs
    if not isinstance(model.schema, TableSchema):  # a table comes in chunks, and images do not
        step = min(step, model.schema.blank().batch_size)
    for number, rows in enumerate(in_pieces(chunks, step)):
        if model.is_calibrated:
            answers = model.assess(rows, **asdict(policy), reasons=reasons, probabilities=True)
            decisions.update(answers["decision"].tolist())
        else:
            answers = model.predictions(rows, policy)
        add_identifiers(answers, rows, model)
        if number == 0:
            write_header(answers, file)
        write_rows(answers, file)
    return decisions


def in_pieces(chunks: Iterable[Dataset], rows: int) -> Iterator[Any]:
    """The inputs, at most so many rows at a time. An empty chunk gives an empty piece."""
    for chunk in chunks:
        for start in range(0, max(len(chunk), 1), rows):
            yield chunk.take(slice(start, start + rows)).X


def add_identifiers(answers: pd.DataFrame, rows: Any, model: Model) -> None:
    """Append the identifier columns that the rows have."""
    for name, values in model.schema.passed_through(rows).items():
        while name in answers:
            name = f"input_{name}"
        answers[name] = values
