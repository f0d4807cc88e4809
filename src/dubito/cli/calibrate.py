"""`dubito calibrate`"""

from dataclasses import replace
from typing import Annotated

from typer import Option

from dubito.cli import options as shared
from dubito.cli.files import Counted, check_outputs, read_with_targets
from dubito.cli.messages import score_table, tell
from dubito.io.tables import ReadOptions
from dubito.job import keeps_rate, with_rate
from dubito.runtime.file import load_model, save_model


@shared.grouping(reading=shared.reading, counted=shared.counting)
def calibrate(
    model_file: shared.ModelFile,
    data: shared.Data,
    output: shared.ModelOutput,
    target: shared.KnownTarget = None,
    coverage: shared.Coverage = None,
    false_alarm: shared.FalseAlarm = None,
    drop_unlabelled: Annotated[
        bool, Option("--drop-unlabelled", help="Leave out rows without a target, on purpose.")
    ] = False,
    quiet: shared.Quiet = False,
    *,
    reading: ReadOptions,
    counted: Counted,
) -> None:
    """Set calibration, coverage and novelty again from fresh rows. The network stays."""
    check_outputs([output], inputs=[data])  # the model may be replaced: the write is atomic
    model = load_model(model_file)
    policy = model.policy(coverage, false_alarm)
    model = replace(model, coverage=policy.coverage)
    model = model if false_alarm is None else with_rate(model, policy.false_alarm)
    dataset, targets = read_with_targets(data, reading, model, target)
    columns = counted.columns(dataset, model.counting)
    sample, _ = model.labelled(dataset.X, targets, **columns, whole=not drop_unlabelled)
    model = model.recalibrated(sample, keeps_rate=keeps_rate(model))
    save_model(model, output)
    if not quiet:
        tell(f"Scores on {model.held_out_rows:,} of these rows, once calibrated:")
        tell(score_table(model.held_out_scores))
        tell(f"Wrote the model to {output}.")
