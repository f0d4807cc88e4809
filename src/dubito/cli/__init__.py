"""The `dubito` command. Results go to standard output and all else to standard error."""

import gc
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0, 2 for bad input, 130 for Ctrl-C, 143 for SIGTERM, else 1."""
    started = time.monotonic()  # before the imports, since --time-limit counts them too
    if arguments is None:  # as an exception, so that half-written files are removed
        signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        with _long_lived() if arguments is None else nullcontext():
            from dubito.cli.app import build_app, needed_commands, run

            app = build_app(needed_commands(arguments))
        return run(app, arguments, started)
    except KeyboardInterrupt:
        return 130


@contextmanager
def _long_lived() -> Iterator[None]:
    """Modules last as long as the process, so the collector need not walk them, now or at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
