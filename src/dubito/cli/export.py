"""`dubito export`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dubito.cli import options as shared
from dubito.cli.files import check_outputs
from dubito.cli.messages import say_what_is_left, tell
from dubito.runtime.file import load_model


@shared.grouping(asked=shared.decisions)
def export(
    model_file: shared.ModelFile,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE.onnx", help="Where to write the graph.")
    ],
    quantiles: shared.Quantiles = None,
    quiet: shared.Quiet = False,
    *,
    asked: dict[str, Any],
) -> None:
    """Write a model as one ONNX file, for a service that has only ONNX Runtime."""
    from dubito.export.file import export_model  # onnx is slow to import

    check_outputs([output], inputs=[model_file])
    model = load_model(model_file)
    policy = model.policy(**asked, quantiles=shared.levels(quantiles))
    say_what_is_left(model, policy, quiet)
    export_model(model, output, policy)
    if not quiet:
        tell(f"Wrote {output}. On made-up rows it gives the answers of the model.")
