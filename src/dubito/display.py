"""Showing a fit's progress on standard error: bars on a terminal, plain lines in a log."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Literal, TypeAlias

from dubito.errors import InputError
from dubito.notebook import NotebookBar, in_notebook
from dubito.progress import Progress, Silent

if TYPE_CHECKING:
    import rich.progress

Verbosity: TypeAlias = bool | Literal["auto"]

SECONDS_BETWEEN_LINES = 15.0


@contextmanager
def progress_display(verbose: Verbosity) -> Iterator[Progress]:
    """The display that suits a notebook, or standard error.

    `True` always speaks, `False` never does, and `"auto"` speaks where a person is watching: on a
    terminal or in a notebook. So a cross-validation in a batch job leaves its log alone.
    """
    if verbose != "auto" and not isinstance(verbose, int):
        raise InputError(f"verbose must be 'auto', True or False, not {verbose!r}.")
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if verbose == "auto":
        verbose = on_terminal or in_notebook()
    if not verbose:
        yield Silent()
    elif in_notebook():
        bar, is_finished = NotebookBar(), False
        try:
            yield bar
            is_finished = True
        finally:
            bar.close(is_finished=is_finished)
    elif on_terminal:
        with closing(Bars()) as bars:
            yield bars
    else:
        yield Lines()


class Lines:
    """A line when a stage starts and ends, and a few in between if it is long."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._stage: str | None = None
        self._began = self._spoke = 0.0
        self._done_at_start = 0.0  # above 0 in a resumed fit
        self._finished = False

    def note(self, message: str) -> None:
        print(printable(message), file=sys.stderr, flush=True)

    def update(self, stage: str, done: float) -> None:
        now = self._clock()
        if stage != self._stage or (self._finished and done < 1):
            self._stage, self._done_at_start, self._finished = stage, done, False
            self._began = self._spoke = now
            if done < 1:
                self.note(f"{stage}: started")
        if self._finished:
            return
        if done >= 1:
            self._finished = True
            self.note(f"{stage}: done in {_duration(now - self._began)}")
        elif now - self._spoke >= SECONDS_BETWEEN_LINES and done > self._done_at_start:
            self._spoke = now
            left = (now - self._began) * (1 - done) / (done - self._done_at_start)
            self.note(f"{stage}: {done:.0%}, {_duration(left)} left")


class Bars:
    """A bar for each stage, with the time left. Close it to give the cursor back."""

    def __init__(self) -> None:
        # Rich takes a while to import, and only a terminal needs it.
        from rich.console import Console

        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bar: rich.progress.Progress | None = None
        self._stage: str | None = None

    def note(self, message: str) -> None:
        self._console.print(printable(message), soft_wrap=True)

    def update(self, stage: str, done: float) -> None:
        if stage != self._stage or (self._bar is None and done < 1):
            self.close()
            self._stage, self._bar = stage, self._open(stage, done)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done)
        if done >= 1:
            self.close()

    def close(self) -> None:
        """Leave the current bar as it stands."""
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _open(self, stage: str, done: float) -> "rich.progress.Progress":
        from rich import progress

        bar = progress.Progress(
            progress.TextColumn("{task.description:<24}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            refresh_per_second=4,
            # The streams belong to the caller, who may run several fits in threads.
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.update(bar.add_task(printable(stage), total=1), completed=done)
        bar.start()
        return bar


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a column name cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def aligned(rows: Sequence[Sequence[str]], indent: str = "  ") -> str:
    """Rows of cells as lines whose columns line up."""
    cells = [[printable(cell.replace("\n", " ")) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in cells)
    return "\n".join(indent + line.rstrip() for line in lines)


def column_table(columns: Sequence[tuple[str, str, str]], most: int | None = None) -> str:
    """Name, kind and remark. Of more than `most`, plain numbers are the first to be left out."""
    if most is None or len(columns) <= most:
        return aligned(columns)
    shown = set(sorted(columns, key=lambda column: column[1] == "number")[:most])
    rest = Counter(column[1] for column in columns if column not in shown)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in rest.items())
    table = aligned([column for column in columns if column in shown])
    return f"{table}\n  and more ({counts}), which `dubito show` lists"


def format_score(value: float, digits: int = 4) -> str:
    """So many significant digits, or all the digits before the point where there are more."""
    is_long = 10 ** (digits - 1) <= abs(value) < 1e15
    return f"{value:,.0f}" if is_long or value == 0 else f"{value:#.{digits}g}"


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else str(timedelta(seconds=round(seconds)))
