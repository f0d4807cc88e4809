"""How much work each effort buys. It is counted in steps, so that a seed gives one model."""

import math
from dataclasses import dataclass

_EFFORT_FACTORS = {"quick": 0.25, "standard": 1.0, "thorough": 3.0}
_PAPER_EPOCHS = 100
_SMALL_TABLE = 2_000  # rows; from here on the steps grow, more slowly than the rows


@dataclass(frozen=True)
class Budget:
    """Batch size and steps for a table of `rows`. `epochs` overrules the effort."""

    rows: int
    effort: str
    epochs: int | None

    @property
    def as_published(self) -> bool:
        return self.effort == "paper"

    @property
    def is_large(self) -> bool:
        return self.rows >= 3 * _SMALL_TABLE

    @property
    def batch_size(self) -> int:
        if self.as_published:  # the published rates are low, and need the steps
            return 128 if self.is_large else 32
        return 256 if self.is_large else 128

    @property
    def published_epochs(self) -> int:
        return self.epochs or _PAPER_EPOCHS

    def steps(self, standard: int, *, growth: float = 0.4) -> int:
        """For a stage that takes `standard` steps on a small table at the standard effort."""
        if self.epochs or self.as_published:
            return self.published_epochs * math.ceil(self.rows / self.batch_size)
        size_factor = math.pow(max(1.0, self.rows / _SMALL_TABLE), growth)
        return round(standard * _EFFORT_FACTORS[self.effort] * size_factor)
