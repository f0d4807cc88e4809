"""The pieces of a suite's report."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from dubito_bench.harness.results import NotRun, Results

NOT_RUN = "not run"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> str:
    """A table whose first columns are text, and whose others are aligned as numbers."""
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    lines = ([cell.replace("|", r"\|") for cell in row] for row in (header, rule, *rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(results: Results, figure: str, decimals: int = 3, *, spread: bool = False) -> str:
    """The mean over the records, and if asked their standard deviation."""
    try:
        values = results.values(figure)
    except NotRun:
        return NOT_RUN
    mean = f"{statistics.fmean(values):,.{decimals}f}"
    if spread and len(values) > 1:
        return f"{mean} ± {statistics.stdev(values):,.{decimals}f}"
    return mean


def beside(ours: str, published: float | None, decimals: int = 3) -> str:
    """Our figure, and after it in brackets the published one if there is one."""
    return ours if published is None else f"{ours} [{published:,.{decimals}f}]"


def means(rows: Mapping[str, Results], figures: Sequence[str], decimals: int = 3) -> str:
    """A table with a row for each group of records, and a column for each figure."""
    places = {f: min(decimals, 2) if f.endswith("_ms") else decimals for f in figures}
    return table(
        ["", *(figure.replace("_", " ") for figure in figures)],
        ([name, *(cell(group, f, places[f]) for f in figures)] for name, group in rows.items()),
    )


def paragraphs(*parts: str) -> str:
    """The parts that are not empty, with a blank line between them."""
    return "\n\n".join(part.strip("\n") for part in parts if part.strip())
