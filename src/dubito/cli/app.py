"""The commands put together, and how each kind of ending reaches the user."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

import dubito
from dubito.cli.messages import answer, drop_unwritable_output, plain_warnings, tell
from dubito.errors import ExportError, InputError, TrainingError, not_installed

COMMANDS = (
    "demo",
    "fit",
    "compare",
    "calibrate",
    "predict",
    "explain",
    "drift",
    "evaluate",
    "show",
    "export",
    "bench",
)
"""Each is the function of that name in the module of that name."""


def needed_commands(arguments: Sequence[str] | None) -> Sequence[str]:
    """The command that is called, or all of them for help or a correction."""
    first = (sys.argv[1:] if arguments is None else arguments)[:1]
    return first if first and first[0] in COMMANDS else COMMANDS


def build_app(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    """The program with these commands. The others are not imported."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_introduction)
    for name in commands:
        app.command()(getattr(import_module(f"dubito.cli.{name}"), name))
    return app


def _print_version(asked: bool) -> None:
    if asked:
        answer(f"dubito {dubito.__version__}")
        raise typer.Exit


def _introduction(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find a small neural network for tables or images that knows when it doesn't know."""


def run(app: typer.Typer, arguments: Sequence[str] | None, started: float) -> int:
    """The exit status of one command. An unforeseen error keeps its traceback."""
    try:
        with plain_warnings():
            app(arguments, prog_name="dubito", obj=started)
    except SystemExit as ending:
        return int(ending.code or 0)
    except InputError as error:
        tell(f"Error: {error}")
        return 2
    except ModuleNotFoundError as error:
        tell(f"Error: {not_installed(error.name)}")
        return 2
    except (TrainingError, ExportError) as error:
        tell(f"Error: {error}")
        return 1
    except OSError as error:
        drop_unwritable_output()
        tell(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
        return 1
    except MemoryError:
        tell("Error: out of memory. Try fewer rows or columns, or a smaller --image-size.")
        return 1
    return 0
