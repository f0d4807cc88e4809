"""What a network was trained on, as far as its answers depend on that."""

from dataclasses import dataclass

from dubito.data.encoded import Encoded, EncodedTable
from dubito.predictive.calendar import Calendar


@dataclass(frozen=True)
class Domain:
    """The training period of any dates. A model of format 1 has none."""

    calendar: Calendar | None = None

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
