"""What a novelty signal sees, and what it must give."""

from dataclasses import dataclass, replace
from typing import Protocol, Self, runtime_checkable

from dubito.arrays import Array, Floats
from dubito.data.encoded import EncodedTable


@dataclass(frozen=True)
class Evidence:
    """What one pass through the network shows of some rows."""

    features: Floats  # [row, feature]
    disagreement: Floats  # [row]
    uncertainty: Floats  # [row]
    table: EncodedTable | None = None  # the inputs, if they are a table
    feature_groups: tuple[int, ...] = ()  # the features' widths, layer by layer; empty for one
    statistics: Floats | None = None  # [row, statistic] of the pixels, if the rows are images

    def __len__(self) -> int:
        return len(self.features)

    def take(self, rows: Array) -> Self:
        """The rows at these positions."""
        return replace(
            self,
            features=self.features[rows],
            disagreement=self.disagreement[rows],
            uncertainty=self.uncertainty[rows],
            table=None if self.table is None else self.table.take(rows),
            statistics=None if self.statistics is None else self.statistics[rows],
        )

    def cells(self) -> EncodedTable:
        """The table, for the signals that are fitted only where there is one."""
        assert self.table is not None
        return self.table


class Signal(Protocol):
    """One way for a row to be strange, fitted on reference rows."""

    def measure(self, evidence: Evidence) -> Floats:
        """[row, measure] higher for stranger rows, on a roughly logarithmic scale."""


@runtime_checkable
class ColumnSignal(Signal, Protocol):
    """A signal that can point at columns."""

    def blame(self, table: EncodedTable) -> Floats:
        """[row, encoded column] at least 0, numbers before categories; only ratios matter."""
