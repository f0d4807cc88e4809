"""How a table spells numbers and dates, and the choice between two readings of one cell."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np
import pandas as pd

from dubito.arrays import Bools, Floats

_ATTRIBUTE = "dubito"


@dataclass(frozen=True)
class Notation:
    """What the reader knows of a file. It travels in the `attrs` of the frame and its columns."""

    from_file: bool = False
    separator: str | None = None
    decimal: str | None = None  # as the user stated it
    date_order: str | None = None
    seen_decimal: str | None = None  # as the first rows of the file show it, in any column
    seen_date_order: str | None = None

    @classmethod
    def of(cls, data: pd.DataFrame | pd.Series) -> Self:
        """The notation that came with a frame or a column; empty if no reader made it."""
        return cls(**data.attrs.get(_ATTRIBUTE, {}))

    def attach(self, frame: pd.DataFrame) -> None:
        """As a plain dict, since pandas writes `attrs` to Parquet as JSON."""
        frame.attrs[_ATTRIBUTE] = asdict(self)


@dataclass(frozen=True)
class Readings:
    """Each spelling's value under two rival conventions; NaN where one does not allow it."""

    conventions: tuple[str, str]
    values: Floats  # [spelling, convention]

    @property
    def readable(self) -> Bools:
        """[spelling] valid under some convention."""
        return np.asarray(~np.isnan(self.values).all(axis=1))

    @property
    def ambiguous(self) -> Bools:
        """[spelling] valid under both conventions, with two different values."""
        first, second = self.values.T
        return np.asarray((first < second) | (first > second))

    def shown(self) -> list[str]:
        """The conventions that some spelling needs."""
        valid = ~np.isnan(self.values)
        needed = np.asarray((valid & ~valid[:, ::-1]).any(axis=0))
        return [name for name, is_needed in zip(self.conventions, needed, strict=True) if is_needed]

    def settle(self, *, presumed: str | None, seen: str | None) -> str | None:
        """The convention that all the evidence agrees on, if there is one.

        A presumption comes from outside the rows. The rows can veto it but never replace it, so a
        cell's neighbours may cause a refusal, but not another value.
        """
        evidence: Sequence[str | None] = self.shown() or (seen,)
        candidates = {*evidence, presumed} - {None}
        return candidates.pop() if len(candidates) == 1 else None

    def under(self, convention: str | None) -> Floats:
        """[spelling] the value under this convention, or else the only one that it has."""
        preferred = int(convention == self.conventions[1])
        values = self.values[:, preferred]
        return np.where(np.isnan(values), self.values[:, 1 - preferred], values)
