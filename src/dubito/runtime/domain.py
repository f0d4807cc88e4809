"""What a network was trained on, as far as its answers depend on that."""

from dataclasses import dataclass

from dubito.arrays import Floats
from dubito.data.encoded import Encoded, EncodedTable
from dubito.predictive.calendar import Calendar
from dubito.predictive.fallback import Region


@dataclass(frozen=True)
class Domain:
    """The period and the region of the training rows. A model of format 1 has neither."""

    calendar: Calendar | None = None  # None without dates
    region: Region | None = None  # None where answers never fall back

    def held(self, inputs: Encoded) -> Encoded:
        """The rows as the network is to see them."""
        if self.calendar is None or inputs.table is None:
            return inputs
        return self.calendar.held(inputs.table)

    def timeless(self, inputs: Encoded) -> EncodedTable | None:
        """The rows as distances are to see them, if they are a table."""
        if self.calendar is None or inputs.table is None:
            return inputs.table
        return self.calendar.timeless(inputs.table)

    def remoteness(self, timeless: EncodedTable | None) -> Floats | None:
        """[row] of rows as `timeless` gives them."""
        if self.region is None or timeless is None:
            return None
        return self.region.remoteness_of_batch(timeless)
