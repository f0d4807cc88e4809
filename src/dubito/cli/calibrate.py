"""`dubito calibrate`"""

from dataclasses import replace

from dubito.cli import options as shared
from dubito.cli.files import check_outputs, read_with_targets
from dubito.cli.messages import score_table, tell
from dubito.io.tables import ReadOptions
from dubito.runtime.file import load_model, save_model


@shared.grouping(reading=shared.reading)
def calibrate(
    model_file: shared.ModelFile,
    data: shared.Data,
    output: shared.ModelOutput,
    target: shared.KnownTarget = None,
    coverage: shared.Coverage = None,
    false_alarm: shared.FalseAlarm = None,
    quiet: shared.Quiet = False,
    *,
    reading: ReadOptions,
) -> None:
    """Set calibration, coverage and novelty again from fresh rows. The weights stay."""
    check_outputs([output], inputs=[data])  # the model may be replaced: the write is atomic
    model = load_model(model_file)
    model = replace(
        model,
        coverage=model.coverage if coverage is None else coverage,
        false_alarm=model.false_alarm if false_alarm is None else false_alarm,
    )
    dataset, targets = read_with_targets(data, reading, model, target)
    model = model.recalibrated(dataset.X, targets)
    save_model(model, output)
    if not quiet:
        tell(f"Scores on {model.held_out_rows:,} of these rows, once calibrated:")
        tell(score_table(model.held_out_scores))
        tell(f"Wrote the model to {output}.")
