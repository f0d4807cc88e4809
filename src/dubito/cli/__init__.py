"""The `dubito` command. Results go to standard output and all else to standard error."""

import time
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0, 2 for a fault in the input, 130 for Ctrl-C, and else 1."""
    started = time.monotonic()  # before the imports, since --time-limit counts them too
    try:
        from dubito.cli.app import run

        return run(arguments, started)
    except KeyboardInterrupt:
        return 130
