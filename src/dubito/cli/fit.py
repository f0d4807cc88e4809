"""`dubito fit`"""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer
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
from dubito.cli.messages import score_table, tell
from dubito.cli.networks import find_network
from dubito.cli.roles import Roles
from dubito.config import AUGMENTATIONS, METHODS, Config, FitOptions
from dubito.data.images.schema import ImageSize, checked_size
from dubito.display import progress_display
from dubito.errors import InputError
from dubito.findings import comparable_baseline
from dubito.io.datasets import read_dataset
from dubito.io.tables import ReadOptions
from dubito.job import FreshRows, Parameters, train
from dubito.report.evidence import Evidence, image_schema, positive_class
from dubito.runtime.file import save_model
from dubito.runtime.labelled import Counting

_DEFAULTS = FitOptions()
_REPORT_SECONDS = 5.0  # kept back from --time-limit


@shared.grouping(reading=shared.reading, roles=shared.roles)
def fit(
    context: typer.Context,
    data: shared.Data,
    output: shared.ModelOutput,
    unfamiliar: Annotated[
        str | None,
        Option(metavar="DATA", help="Examples of rows or images that must be called unfamiliar."),
    ] = None,
    calibration: Annotated[
        str | None,
        Option(
            metavar="DATA",
            help="Rows to calibrate on, which no part of the network has seen. Or split, if a "
            "trained --network or --backbone has seen no row of the fit.",
        ),
    ] = None,
    method: Annotated[
        str, Option(metavar="NAME", help=f"{', '.join(METHODS)}; or wrap, for a trained --network.")
    ] = _DEFAULTS.method,
    effort: shared.Effort = _DEFAULTS.effort,
    time_limit: shared.TimeLimit = None,
    max_latency_ms: Annotated[
        float | None,
        Option(metavar="MS", help="The most that one row may take, as timed on this machine."),
    ] = None,
    coverage: shared.Coverage = _DEFAULTS.coverage,
    false_alarm: shared.FalseAlarm = None,
    bounds: Annotated[
        str,
        Option(
            metavar="LOW,HIGH",
            help="What a regressor's answers stay within, as in 0,1 or 0,none; auto to find them.",
        ),
    ] = "auto",
    image_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="Resize images to this side, or to HEIGHTxWIDTH as in 48x64."),
    ] = None,
    augment: Annotated[
        str,
        Option(
            metavar="NAMES",
            help=f"How to vary training images: auto, none, or some of {','.join(AUGMENTATIONS)}.",
        ),
    ] = "auto",
    backbone: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="A pretrained network for images: a Hugging Face name, a folder, or auto.",
        ),
    ] = None,
    network: Annotated[
        str | None,
        Option(
            metavar="FILE.py:NAME",
            help="Adapt your own PyTorch module, or what this function returns. Runs the file.",
        ),
    ] = None,
    device: Annotated[
        str, Option(metavar="NAME", help="Where to train: auto, cpu, cuda or cuda:N.")
    ] = _DEFAULTS.device,
    config: Annotated[
        Path | None, Option(metavar="FILE.toml", help="The methods' own settings.")
    ] = None,
    n_jobs: shared.Jobs = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Train candidates on this Dask cluster.")
    ] = None,
    checkpoint_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Save progress here, and carry on from it.")
    ] = None,
    seed: shared.Seed = None,
    report: shared.Report = None,
    contact_sheet: shared.ContactSheet = False,
    positive_label: shared.PositiveLabel = None,
    quiet: shared.Quiet = False,
    *,
    roles: Roles,
    reading: ReadOptions,
) -> None:
    """Find, train and calibrate a network for a table or for images."""
    check_sources(data, unfamiliar, "--unfamiliar")
    check_sources(data, None if calibration == "split" else calibration, "--calibration")
    check_contact_sheet(contact_sheet, report)
    check_outputs([output, report], inputs=[data, unfamiliar, calibration, config, checkpoint_dir])
    options = FitOptions(
        method=method,
        effort=effort,
        time_limit=time_limit,
        max_latency_ms=max_latency_ms,
        coverage=_DEFAULTS.coverage if coverage is None else coverage,
        false_alarm=false_alarm,
        config=Config() if config is None else Config.from_toml(config),
        augment=augment if augment in ("auto", "none") else augment.replace(",", " ").split(),
        device=device,
        n_jobs=n_jobs,
        scheduler=scheduler,
        checkpoint_dir=checkpoint_dir,
        bounds="auto" if bounds == "auto" else _parse_bounds(bounds),
        network=None if network is None else find_network(network),
        seed=seed,
    )
    size = None if image_size is None else _parse_size(image_size)
    parameters = Parameters(options, None, verbose="auto", image_size=size, backbone=backbone)
    started = context.obj - (0 if report is None else _REPORT_SECONDS)
    with (
        _saying_how_to_resume(checkpoint_dir),
        parameters.checkpoint_lock(),
        progress_display(not quiet) as progress,
    ):
        extractor = parameters.extractor(progress, started)
        dataset = read_dataset(data, reading)
        rows, kinds = roles.apply(dataset, size, progress, extractor, parameters.reader())
        if unfamiliar is not None:
            rows = rows.with_unfamiliar(read_foreign(unfamiliar, reading, rows.schema))
        if contact_sheet:
            image_schema(rows.schema)  # refuses a table now, before the fit
        positive = positive_class(rows.target, positive_label)
        parameters = replace(parameters, column_types=kinds, missing=reading.missing)
        fresh: FreshRows | Literal["split"] | None = "split" if calibration else None
        if calibration not in (None, "split"):
            others, y = read_with_targets(str(calibration), reading, rows, None)
            fresh = FreshRows(others.X, y, **Counted().columns(others, Counting.of(rows)))
        model, held_out = train(rows, parameters, progress, started=started, calibration=fresh)
        model = model.with_positive(positive)
        save_model(model, output)
    summary = [f"\n{model.architecture}\n"]
    if model.is_calibrated:
        summary.append(f"Held-out scores, on {model.held_out_rows:,} rows:")
        summary.append(f"{score_table(model.held_out_scores, comparable_baseline(model))}\n")
    summary.append(f"Wrote the model to {output} (seed {model.record.seed}).")
    if not quiet:
        tell("\n".join(summary))
    if report is not None:
        from dubito.report.page import write_report  # Matplotlib is slow to import

        if isinstance(fresh, FreshRows):
            evidence = Evidence.of_new_rows(model, **fresh._asdict())
        else:
            evidence = Evidence.of_held_out(model, rows.with_target(model.target), held_out)
        if contact_sheet:
            evidence = evidence.showing(fresh.X if isinstance(fresh, FreshRows) else dataset.X)
        write_report(report, evidence)
        if not quiet:
            tell(f"Wrote the report to {report}.")


def _parse_bounds(text: str) -> tuple[float | None, float | None]:
    try:
        ends = (end.strip().lower() for end in text.split(","))
        low, high = (None if end in ("", "none") else float(end) for end in ends)
    except ValueError:
        raise InputError(f"--bounds takes LOW,HIGH, as in 0,1 or 0,none, not {text!r}.") from None
    return low, high


def _parse_size(text: str) -> ImageSize:
    match = re.fullmatch(r"(\d{1,9})(?:\s*[xX,]\s*(\d{1,9}))?", text.strip())
    if match is None:
        raise InputError(f"--image-size takes a side or HEIGHTxWIDTH, as in 48x64, not {text!r}.")
    size = (int(match[1]), int(match[2])) if match[2] else int(match[1])
    checked_size(size)
    return size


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
