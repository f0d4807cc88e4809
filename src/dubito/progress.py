"""How a fit tells what it is doing: bars on a terminal or in a notebook, and lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from html import escape
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from dubito.display import printable
from dubito.errors import InputError, in_python

if TYPE_CHECKING:
    import rich.progress

Verbosity: TypeAlias = bool | Literal["auto"]

_SECONDS_BETWEEN_LINES = 15.0
_SECONDS_BETWEEN_DRAWS = 0.25


class Progress(Protocol):
    """Receives the notes of a fit, and the progress of one stage after another."""

    def note(self, message: str) -> None:
        """Something that the user should read."""

    def update(self, stage: str, done: float) -> None:
        """`stage` is `done` of the way through, from 0 to 1. Called often; ends with 1."""


@contextmanager
def progress_display(verbose: Verbosity) -> Iterator[Progress]:
    """The display that suits a notebook, or standard error.

    `"auto"` shows progress only where a person is watching, on a terminal or in a notebook, so
    that a cross-validation in a batch job leaves its log alone.
    """
    if verbose != "auto" and not isinstance(verbose, int):
        raise InputError(f"verbose must be 'auto', True or False, not {verbose!r}.")
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if verbose == "auto":
        verbose = on_terminal or _in_notebook()
    if not verbose:
        yield Silent()
    elif _in_notebook():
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


class Silent:
    """Says nothing."""

    def note(self, message: str) -> None:
        pass

    def update(self, stage: str, done: float) -> None:
        pass


class Lines:
    """A line when a stage starts and ends, and a few in between if it is long."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._stage: str | None = None
        self._began = self._printed = 0.0
        self._done_at_start = 0.0  # above 0 in a resumed fit
        self._finished = False

    def note(self, message: str) -> None:
        print(printable(message), file=sys.stderr, flush=True)

    def update(self, stage: str, done: float) -> None:
        now = self._clock()
        if stage != self._stage or (self._finished and done < 1):
            self._stage, self._done_at_start, self._finished = stage, done, False
            self._began = self._printed = now
            if done < 1:
                self.note(f"{stage}: started")
        if self._finished:
            return
        if done >= 1:
            self._finished = True
            self.note(f"{stage}: done in {_duration(now - self._began)}")
        elif now - self._printed >= _SECONDS_BETWEEN_LINES and done > self._done_at_start:
            self._printed = now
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


class NotebookBar:
    """One output that is drawn again and again: the notes so far, and the current stage's bar."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._began = clock, clock()
        self._notes: list[str] = []
        self._stage, self._done, self._drawn = "reading", 0.0, self._began
        display: Any = sys.modules["IPython.display"]
        self._handle = display.display(self, display_id=True)

    def note(self, message: str) -> None:
        """A note of several lines is folded up under its first."""
        first, _, rest = escape(in_python(message)).partition("\n")
        folded = f"<details><summary>{first}</summary><pre>{rest}</pre></details>"
        self._notes.append(folded if rest else f"<div>{first}</div>")
        self._draw()

    def update(self, stage: str, done: float) -> None:
        is_due = stage != self._stage or self._clock() - self._drawn >= _SECONDS_BETWEEN_DRAWS
        self._stage, self._done = stage, done
        if is_due:
            self._draw()

    def close(self, *, is_finished: bool) -> None:
        """Fill the bar or, after a fault, leave it where the fit stopped."""
        stopped = f"stopped in {self._stage}", self._done
        self._stage, self._done = ("fitted", 1.0) if is_finished else stopped
        self._draw()

    def _draw(self) -> None:
        self._drawn = self._clock()
        self._handle.update(self)

    def __repr__(self) -> str:
        return f"{self._stage}, {self._drawn - self._began:.0f} s"

    def _repr_html_(self) -> str:
        bar = f'<progress value="{self._done:.3f}"></progress> {escape(repr(self))}'
        return "".join([*self._notes, f"<div>{bar}</div>"])


def _in_notebook() -> bool:
    """Whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else str(timedelta(seconds=round(seconds)))
