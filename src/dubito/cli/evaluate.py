"""`dubito evaluate`"""

from typing import Annotated, Any

from typer import Option

from dubito.cli import options as shared
from dubito.cli.files import check_outputs, read_with_targets
from dubito.cli.messages import answer, answer_in_json, score_table, tell
from dubito.data.inputs import Schema
from dubito.errors import InputError
from dubito.io.datasets import holds_images, read_dataset
from dubito.io.tables import ReadOptions
from dubito.report.evidence import Evidence
from dubito.runtime.file import load_model


@shared.grouping(reading=shared.reading, asked=shared.decisions)
def evaluate(
    model_file: shared.ModelFile,
    data: shared.Data,
    target: shared.KnownTarget = None,
    ood: Annotated[
        str | None,
        Option(
            metavar="DATA", help="Foreign rows or images, which the model should call unfamiliar."
        ),
    ] = None,
    as_json: shared.Json = False,
    report: shared.Report = None,
    positive_label: shared.PositiveLabel = None,
    quiet: shared.Quiet = False,
    *,
    reading: ReadOptions,
    asked: dict[str, Any],
) -> None:
    """Score a model on rows that it did not train on."""
    if data == ood == "-":
        raise InputError("Standard input can be read only once. Give --ood a file.")
    check_outputs([report], inputs=[model_file, data, ood])
    model = load_model(model_file)
    policy = model.policy(**asked)
    X, y = read_with_targets(data, reading, model, target)
    foreign = None if ood is None else _read_foreign(ood, reading, model.schema)
    evidence = Evidence.of_new_rows(
        model, X, y, policy=policy, positive_label=positive_label, ood=foreign
    )
    if report is not None:
        from dubito.report.page import write_report  # Matplotlib is slow to import

        write_report(report, model, evidence)
        if not quiet:
            tell(f"Wrote the report to {report}.")
    scores = evidence.new_scores or {}
    if as_json:
        answer_in_json({"rows": evidence.rows} | scores)
    else:
        answer(f"Scores on {evidence.rows:,} rows:\n{score_table(scores)}")


def _read_foreign(source: str, reading: ReadOptions, schema: Schema) -> Any:
    """The options for reading may be meant for the other source alone."""
    options = ReadOptions() if holds_images(source) else reading
    return read_dataset(source, options, schema=schema, labelled=False).X
