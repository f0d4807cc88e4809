"""`dubito drift`"""

from typing import Annotated

import typer
from typer import Option

from dubito.cli import options as shared
from dubito.cli.messages import answer, answer_in_json
from dubito.data.names import listed
from dubito.display import aligned, printable
from dubito.io.datasets import stream_dataset
from dubito.io.tables import ReadOptions
from dubito.review import FALSE_ALARM
from dubito.runtime.file import load_model

DRIFTED = 3
"""The exit status under `--fail-on-drift`. 1 and 2 mean that the command itself failed."""


@shared.grouping(reading=shared.reading)
def drift(
    model_file: shared.ModelFile,
    data: shared.Data,
    false_alarm: Annotated[
        float, Option(metavar="SHARE", help="Share of ordinary batches that may raise an alarm.")
    ] = FALSE_ALARM,
    fail_on_drift: Annotated[
        bool, Option("--fail-on-drift", help=f"Exit with status {DRIFTED} if anything has drifted.")
    ] = False,
    as_json: shared.Json = False,
    *,
    reading: ReadOptions,
) -> None:
    """Compare a batch with the training rows. It needs no labels."""
    from dubito.review import drift as comparing  # SciPy: `--help` does without it

    model = load_model(model_file)
    parts = (model.schema.read(c.X)[0] for c in stream_dataset(data, reading, model.schema))
    table = comparing.drift(model, parts, false_alarm)
    drifted = table.index[table["drifted"]].tolist()
    if as_json:
        answer_in_json({"drifted": drifted, "columns": table.to_dict("index")})
    else:
        lines = [
            (name, f"{psi:.3f}", f"{p_value:.2g}", "drifted" * has_drifted)
            for name, psi, p_value, has_drifted in table.itertuples()
        ]
        verdict = f"Drifted: {listed(drifted, 20)}." if drifted else "Nothing has drifted."
        answer(f"{aligned([('column', 'psi', 'p_value', ''), *lines])}\n{printable(verdict)}")
    if drifted and fail_on_drift:
        raise typer.Exit(DRIFTED)
