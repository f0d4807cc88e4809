"""The `dubito` command. Results go to standard output and all else to standard error."""

import gc
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Annotated

import typer

import dubito
from dubito.errors import ExportError, InputError, TrainingError, not_installed

_MODULES = {
    **dict.fromkeys(("demo", "fit", "compare", "calibrate"), "training"),
    **dict.fromkeys(("predict", "export"), "serving"),
    **dict.fromkeys(("explain", "drift", "evaluate", "show"), "reviewing"),
    "bench": "bench",
}
"""The module that has each command's function. Only that of the command in use is imported."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0, 2 for bad input, 130 for Ctrl-C, 143 for SIGTERM, else 1."""
    started = time.monotonic()  # before the imports, since --time-limit counts them too
    if owns_process := arguments is None:
        # As an exception, so that half-written files are removed.
        signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
        gc.disable()  # modules last as long as the process, so the collector need not walk them
    words = sys.argv[1:] if arguments is None else arguments
    try:
        app = build_app(words[:1] if words and words[0] in _MODULES else _MODULES)
        if owns_process:
            gc.freeze()
            gc.enable()
        return _run(app, words, started)
    except KeyboardInterrupt:
        return 130


def build_app(commands: Iterable[str] = _MODULES) -> typer.Typer:
    """The program with these commands."""
    app = typer.Typer(
        callback=_introduction,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name in commands:
        app.command()(getattr(import_module(f"dubito.cli.{_MODULES[name]}"), name))
    return app


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"dubito {dubito.__version__}")
        raise typer.Exit


def _introduction(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find a small neural network for tables or images that knows when it doesn't know."""


def _run(app: typer.Typer, words: Sequence[str], started: float) -> int:
    """The exit status of one command. An unforeseen error keeps its traceback."""
    from dubito.cli.output import drop_unwritable_output, plain_warnings, tell

    try:
        with plain_warnings():
            app(words, prog_name="dubito", obj=started)
        return 0
    except SystemExit as ending:
        return int(ending.code or 0)
    except InputError as error:
        status, message = 2, str(error)
    except ModuleNotFoundError as error:
        status, message = 2, str(not_installed(error.name))
    except (TrainingError, ExportError) as error:
        status, message = 1, str(error)
    except OSError as error:
        drop_unwritable_output()
        status = 1
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except MemoryError:
        status, message = 1, "out of memory. Try fewer rows or columns, or a smaller --image-size."
    tell(f"Error: {message}")
    return status
