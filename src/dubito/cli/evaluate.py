"""`dubito evaluate`"""

from typing import Annotated, Any

from typer import Option

from dubito.cli import options as shared
from dubito.cli.files import (
    Counted,
    check_contact_sheet,
    check_outputs,
    check_sources,
    read_foreign,
    read_with_targets,
)
from dubito.cli.messages import answer, answer_in_json, score_table, tell
from dubito.display import aligned, format_score, printable
from dubito.io.tables import ReadOptions, find_column
from dubito.report.concerns import concerns
from dubito.report.evidence import Evidence
from dubito.report.glossary import slice_columns
from dubito.runtime.file import load_model


@shared.grouping(reading=shared.reading, asked=shared.decisions, counted=shared.counting)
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
    by: Annotated[
        list[str] | None,
        Option(metavar="COL", help="Also score each subgroup of this column. Can be repeated."),
    ] = None,
    time: Annotated[
        str | None,
        Option(metavar="COL", help="Also score each period. By default, the fit's --time."),
    ] = None,
    as_json: shared.Json = False,
    report: shared.Report = None,
    contact_sheet: shared.ContactSheet = False,
    positive_label: shared.PositiveLabel = None,
    quiet: shared.Quiet = False,
    *,
    reading: ReadOptions,
    asked: dict[str, Any],
    counted: Counted,
) -> None:
    """Score a model on rows that it did not train on."""
    check_sources(data, ood, "--ood")
    check_contact_sheet(contact_sheet, report)
    check_outputs([report], inputs=[model_file, data, ood])
    model = load_model(model_file)
    policy = model.policy(**asked)
    dataset, y = read_with_targets(data, reading, model, target)
    columns = dataset.columns
    if time is None and model.time_column in columns:
        time = model.time_column
    foreign = None if ood is None else read_foreign(ood, reading, model.schema)
    evidence = Evidence.of_new_rows(
        model,
        dataset.X,
        y,
        **counted.columns(dataset, model.counting),
        policy=policy,
        positive_label=positive_label,
        ood=foreign,
        by=[columns[find_column(columns, name)] for name in by or ()],
        time=None if time is None else columns[find_column(columns, time)],
    )
    if contact_sheet:
        evidence = evidence.showing(dataset.X)
    if report is not None:
        from dubito.report.page import write_report  # Matplotlib is slow to import

        write_report(report, evidence)
        if not quiet:
            tell(f"Wrote the report to {report}.")
    if as_json:
        answer_in_json(_record(evidence))
    else:
        answer(_description(evidence))


def _record(evidence: Evidence) -> dict[str, Any]:
    record: dict[str, Any] = {"rows": evidence.rows, **evidence.scores}
    if evidence.subgroups:
        record["by"] = {by.name: evidence.slice_scores[by] for by in evidence.subgroups}
    if evidence.periods:
        record["periods"] = evidence.slice_scores[evidence.periods]
    return record


def _description(evidence: Evidence) -> str:
    sections = [f"Scores on {evidence.rows:,} rows:\n{score_table(evidence.scores)}"]
    names = slice_columns(evidence.scores)
    for slicing, parts in evidence.slice_scores.items():
        lines = [
            (
                part,
                f"{scores['rows']:,}",
                *(format_score(scores[n], 3) if n in scores else "" for n in names),
            )
            for part, scores in parts.items()
        ]
        table = aligned([("", "rows", *names), *lines])
        rest = f"\n  Too rare to score: {slicing.left_out} of the rows." * bool(slicing.left_out)
        sections.append(f"By {slicing.name!r}:\n{table}{rest}")
    if found := concerns(evidence):
        sections.append("\n- ".join(["What is wrong:", *found]))
    return printable("\n\n".join(sections))
