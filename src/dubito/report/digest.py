"""A digest of the data: each column in training, beside the same in the rows that judge."""

from dataclasses import dataclass

from dubito.arrays import Floats
from dubito.data.columns import CategoryColumn, NumberColumn
from dubito.data.encoded import UNSEEN
from dubito.data.schema import TableSchema
from dubito.predictive.profile import Tally
from dubito.report.evidence import Evidence
from dubito.review.drift import ANSWERS
from dubito.review.shapley import free_name
from dubito.runtime.reasons import usual_range


@dataclass
class ColumnDigest:
    """One line of the table. What is not known is None."""

    name: str
    kind: str
    remark: str
    usual: str = ""  # in training
    gaps: float | None = None  # the share missing in training
    gaps_here: float | None = None  # of a category, with the values that training never saw
    psi: float | None = None
    drifted: bool = False


def column_digests(evidence: Evidence) -> list[ColumnDigest]:
    """In the order of the training table."""
    model, table = evidence.model, evidence.sample.inputs.table
    schema, profile = model.schema, None if model.profile is None else model.profile.table
    lines = [ColumnDigest(*column) for column in schema.describe()]
    if not isinstance(schema, TableSchema) or profile is None or table is None:
        return lines
    by_name = {line.name: line for line in lines}
    tallies, slot, start = (profile.tally, Tally.of(table, schema, profile.edges)), 0, 0
    for measured in schema.measured:
        line = by_name[measured.name]
        line.gaps, line.gaps_here = (t.bins[slot, -1] / t.bins[slot].sum() for t in tallies)
        if isinstance(measured, NumberColumn):
            line.usual = usual_range(profile, slot, measured)
        slot += measured.width
    for category in schema.categories:
        line, own = by_name[category.name], slice(start, start := start + category.cardinality)
        trained, here = (t.levels[own] / t.levels[own].sum() for t in tallies)
        line.gaps, line.gaps_here = (
            s[UNSEEN] + s[-1] * category.has_missing for s in (trained, here)
        )
        line.usual = _commonest(category, trained)
    if evidence.drift is not None:
        verdicts = evidence.drift.to_dict("index")
        for line in lines:
            if verdict := verdicts.get(free_name(line.name, ANSWERS, schema.names)):
                line.psi, line.drifted = verdict["psi"], verdict["drifted"]
    return lines


def _commonest(column: CategoryColumn, shares: Floats) -> str:
    if not column.levels:
        return ""
    level = int(shares[1 : 1 + len(column.levels)].argmax())
    return f"{shares[1 + level]:.0%} {column.levels[level]}"
