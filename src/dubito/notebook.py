"""What a notebook shows: one progress bar for a whole fit, and a page in a frame of its own."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from html import escape
from typing import Any

from dubito.errors import in_python

_SECONDS_BETWEEN_DRAWS = 0.25


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@dataclass(frozen=True)
class Report:
    """A page of HTML, which a notebook displays."""

    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles and the notebook's leave each other alone.
        style = "width: 100%; height: 80vh; min-height: 40em; border: 0; background: white"
        page = escape(self.html)
        return f'<iframe title="Model report" sandbox style="{style}" srcdoc="{page}"></iframe>'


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
