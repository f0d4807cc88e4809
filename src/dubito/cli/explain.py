"""`dubito explain`"""

from typing import Annotated

import numpy as np
from typer import Option

from dubito.cli import options as shared
from dubito.cli.csv_output import write_header, write_rows
from dubito.cli.predict import CsvOutput, add_identifiers, csv_destination, in_pieces
from dubito.data.targets import Labels
from dubito.io.datasets import stream_dataset
from dubito.io.tables import ReadOptions
from dubito.review import shapley
from dubito.runtime.file import load_model

_ROWS = 500  # at a time, so that the first lines appear within seconds


@shared.grouping(reading=shared.reading)
def explain(
    model_file: shared.ModelFile,
    data: shared.Data,
    output: CsvOutput = None,
    label: Annotated[
        str | None,
        Option(
            "--label",
            metavar="LABEL",
            help="The label whose probability to explain. By default, each row's prediction.",
        ),
    ] = None,
    *,
    reading: ReadOptions,
) -> None:
    """Give each column's signed part in each row's answer, as CSV."""
    destination = csv_destination(output, inputs=[model_file, data])
    model = load_model(model_file)
    chunks = stream_dataset(data, reading, model.schema)
    unused = [name for name, kind, _ in model.schema.describe() if kind in ("id", "ignore")]
    with destination as file:
        for number, rows in enumerate(in_pieces(chunks, _ROWS)):
            parts = shapley.explain(model, rows, label)
            parts = parts.drop(columns=[name for name in unused if name != shapley.BASE])
            if isinstance(model.target, Labels):
                name = shapley.free_name("label", ("label",), tuple(parts.columns))
                parts = parts.rename(columns={"label": name})
                labels = model.predict(rows) if label is None else np.full(len(parts), label)
                parts.insert(0, "label", labels)
            add_identifiers(parts, rows, model)
            if number == 0:
                write_header(parts, file)
            write_rows(parts, file)
