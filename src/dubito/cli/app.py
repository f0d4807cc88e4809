"""The commands put together, and how each kind of ending reaches the user."""

from collections.abc import Sequence
from typing import Annotated

import typer

import dubito
from dubito.cli.bench import bench
from dubito.cli.calibrate import calibrate
from dubito.cli.demo import demo
from dubito.cli.evaluate import evaluate
from dubito.cli.fit import fit
from dubito.cli.messages import plain_warnings, tell
from dubito.cli.predict import predict
from dubito.cli.show import show
from dubito.errors import InputError, TrainingError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (demo, fit, calibrate, predict, evaluate, show, bench):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dubito {dubito.__version__}")
        raise typer.Exit


@app.callback()
def _introduction(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find a small neural network for tables or images that knows when it doesn't know."""


def run(arguments: Sequence[str] | None, started: float) -> int:
    """The exit status of one command. An unforeseen error keeps its traceback."""
    try:
        with plain_warnings():
            app(arguments, prog_name="dubito", obj=started)
    except SystemExit as ending:
        return int(ending.code or 0)
    except InputError as error:
        tell(f"Error: {error}")
        return 2
    except (TrainingError, OSError) as error:
        tell(f"Error: {error}")
        return 1
    except MemoryError:
        tell("Error: out of memory. Try fewer rows or columns, or a smaller --image-size.")
        return 1
    return 0
