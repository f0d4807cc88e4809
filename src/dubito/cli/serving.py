"""`predict` and `export`. They must start quickly, so they import no torch and no scikit-learn."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from typer import Option

from dubito.cli import options as shared
from dubito.cli.output import check_outputs, csv_destination, in_pieces, tell, write_csv
from dubito.data.table import TableSchema
from dubito.errors import InputError, counted, warn
from dubito.io.datasets import stream_dataset
from dubito.io.tables import ReadOptions
from dubito.predictive.policy import Policy
from dubito.runtime.file import load_model
from dubito.runtime.model import Model

_MOST_CELLS = 2_000_000  # of output at a time: a model of many labels has many columns

Quantiles = Annotated[
    str | None, Option(metavar="LEVELS", help="Add a regressor's quantiles, as in 0.05,0.5,0.95.")
]


@shared.grouping(reading=shared.reading, asked=shared.decisions)
def predict(
    model_file: shared.ModelFile,
    data: shared.Data,
    output: shared.CsvOutput = None,
    reasons: Annotated[
        bool, Option("--reasons", help="Add a sentence on why each row was not accepted.")
    ] = False,
    quantiles: Quantiles = None,
    quiet: shared.Quiet = False,
    *,
    reading: ReadOptions,
    asked: dict[str, Any],
) -> None:
    """Give each row or image a prediction and a decision, as CSV."""
    destination = csv_destination(output, inputs=[model_file, data])
    model = load_model(model_file)
    policy = _policy(model, asked, quantiles, quiet)
    if not model.is_calibrated:
        warn(model.why_uncalibrated)
    decisions = Counter(accept=0, refer=0, unfamiliar=0)

    def answers_for(rows: Any) -> pd.DataFrame:
        if not model.is_calibrated:
            return model.predictions(rows, policy)
        answers = model.assess(rows, **asdict(policy), reasons=reasons, probabilities=True)
        decisions.update(answers["decision"].tolist())
        return answers

    chunks, most = stream_dataset(data, reading, model.schema), _MOST_CELLS // model.task.outputs
    if not isinstance(model.schema, TableSchema):  # a table comes in chunks, and images do not
        most = min(most, model.schema.blank().batch_size)
    with destination as file:
        write_csv(in_pieces(chunks, model.schema, answers_for, most), file)
    if model.is_calibrated:
        counts = ", ".join(f"{count:,} {decision}" for decision, count in decisions.items())
        tell(f"{counted(decisions.total(), 'row')}: {counts}.", quiet)


@shared.grouping(asked=shared.decisions)
def export(
    model_file: shared.ModelFile,
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="FILE", help="Where to write it: FILE.onnx or FILE.c."),
    ],
    quantiles: Quantiles = None,
    quiet: shared.Quiet = False,
    *,
    asked: dict[str, Any],
) -> None:
    """Write a model as one ONNX file, or as C, for a service that has no Python."""
    from dubito.export.compiling import export_c
    from dubito.export.onnx_file import export_onnx

    is_c = output.suffix == ".c"
    written = [output, output.with_suffix(".h")] if is_c else [output]
    check_outputs(written, inputs=[model_file])
    model = load_model(model_file)
    policy, checked = _policy(model, asked, quantiles, quiet), "it"
    if not is_c:
        export_onnx(model, output, policy)
    elif not export_c(model, output, policy):
        checked = "its graph, which no C compiler was found to build,"
    names = " and ".join(map(str, written))
    tell(f"Wrote {names}. On made-up rows {checked} gives the answers of the model.", quiet)


def _policy(model: Model, asked: dict[str, Any], quantiles: str | None, quiet: bool) -> Policy:
    """Under costs or a limit, it also says how many rows are accepted, or that none can be."""
    try:
        levels = [] if quantiles is None else [float(level) for level in quantiles.split(",")]
    except ValueError:
        message = f"--quantiles takes levels, as in 0.05,0.5,0.95, not {quantiles!r}."
        raise InputError(message) from None
    policy = model.policy(**asked, quantiles=levels)
    if model.is_calibrated and (policy.max_error or policy.max_width or policy.costs):
        acceptance = model.task.acceptance(policy)
        if acceptance.is_reachable:
            tell(acceptance.sentence, quiet)
        else:
            warn(acceptance.sentence)  # shown once, though `assess` may warn of the same
    return policy
