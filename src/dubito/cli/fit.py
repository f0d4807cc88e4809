"""`dubito fit`"""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from dubito.cli import options as shared
from dubito.cli.files import check_outputs
from dubito.cli.messages import score_table, tell
from dubito.cli.roles import Roles
from dubito.config import METHODS, Config, FitOptions
from dubito.data.files import ReadOptions, read_table
from dubito.display import progress_display
from dubito.job import Parameters, train
from dubito.report.evidence import Evidence, positive_class
from dubito.report.findings import Findings
from dubito.runtime.file import save_model

_DEFAULTS = FitOptions()
_REPORT_SECONDS = 3.0  # kept back from --time-limit


def fit(
    context: typer.Context,
    data: shared.Data,
    target: Annotated[str, Option(metavar="COL", help="The column to predict.")],
    output: shared.ModelOutput,
    task: Annotated[
        str, Option(metavar="NAME", help="classification, regression, or auto to go by the target.")
    ] = "auto",
    method: Annotated[
        str, Option(metavar="NAME", help=f"{', '.join(METHODS)}.")
    ] = _DEFAULTS.method,
    effort: shared.Effort = _DEFAULTS.effort,
    time_limit: shared.TimeLimit = None,
    coverage: shared.Coverage = _DEFAULTS.coverage,
    false_alarm: shared.FalseAlarm = _DEFAULTS.false_alarm,
    column_types: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=KIND",
            help="Read a column as number, category, date, id or ignore. Can be repeated.",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="COL", help="Leave a column out. Can be repeated.")
    ] = None,
    group: Annotated[
        str | None,
        Option(metavar="COL", help="Rows that share this, such as a patient, are never split up."),
    ] = None,
    weight: Annotated[str | None, Option(metavar="COL", help="The weight of each row.")] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE.toml", help="The methods' own settings.")
    ] = None,
    n_jobs: Annotated[int | None, Option(metavar="N", help="Threads for training.")] = None,
    checkpoint_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Save progress here, and carry on from it.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="One seed gives one model.")] = None,
    report: shared.Report = None,
    positive_label: shared.PositiveLabel = None,
    quiet: shared.Quiet = False,
    separator: shared.Separator = None,
    encoding: shared.Encoding = None,
    header: shared.Header = None,
    decimal: shared.Decimal = None,
    date_order: shared.DateOrder = None,
    sheet: shared.Sheet = None,
) -> None:
    """Find, train and calibrate a network for a table."""
    check_outputs([output, report], inputs=[data, config, checkpoint_dir])
    options = FitOptions(
        method=method,
        effort=effort,
        time_limit=time_limit,
        coverage=_DEFAULTS.coverage if coverage is None else coverage,
        false_alarm=_DEFAULTS.false_alarm if false_alarm is None else false_alarm,
        config=Config() if config is None else Config.from_toml(config),
        n_jobs=n_jobs,
        checkpoint_dir=checkpoint_dir,
        seed=seed,
    )
    reading = ReadOptions(
        separator=separator,
        encoding=encoding,
        header=header,
        decimal=decimal,
        date_order=date_order,
        sheet=sheet,
    )
    roles = Roles(target, task, group, weight, ignore or [], column_types or [])
    with _saying_how_to_resume(checkpoint_dir), progress_display(not quiet) as progress:
        rows, kinds = roles.apply(read_table(data, reading), progress)
        positive = positive_class(rows.target, positive_label)
        parameters = Parameters(options, kinds, verbose="auto")
        started = context.obj - (0 if report is None else _REPORT_SECONDS)
        model, held_out = train(rows, parameters, progress, started=started)
        save_model(model, output)
    findings = Findings.of(model).about(positive)
    summary = [
        f"\n{model.architecture}\n",
        f"Held-out scores:\n{score_table(findings.network, findings.baseline)}\n",
        f"Wrote the model to {output} (seed {model.record.seed}).",
    ]
    if not quiet:
        tell("\n".join(summary))
    if report is not None:
        from dubito.report.page import write_report  # Matplotlib is slow to import

        evidence = Evidence.of_held_out(model, rows, held_out, positive_label=positive_label)
        write_report(report, model, evidence)
        if not quiet:
            tell(f"Wrote the report to {report}.")


@contextmanager
def _saying_how_to_resume(checkpoint_dir: Path | None) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if checkpoint_dir is None:
            tell(
                "\nStopped, and nothing was saved. To be able to resume, add --checkpoint-dir DIR: "
                "the same command then carries on from where it stopped."
            )
        else:
            tell(
                "\nStopped. To resume, run the same command again, with "
                f"--checkpoint-dir {shlex.quote(str(checkpoint_dir))}."
            )
        raise typer.Exit(130) from None
