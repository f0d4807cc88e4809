"""How a fit tells the outside what it is doing."""

from typing import Protocol


class Progress(Protocol):
    """Hears of one stage after another."""

    def note(self, message: str) -> None:
        """Something that the user should read."""

    def update(self, stage: str, done: float) -> None:
        """`stage` is `done` of the way through, from 0 to 1. Called often; ends with 1."""


class Silent:
    """Says nothing."""

    def note(self, message: str) -> None:
        pass

    def update(self, stage: str, done: float) -> None:
        pass
