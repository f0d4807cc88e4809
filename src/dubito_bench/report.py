"""Markdown tables and plots from results. A plot raises `NotRun` if it has nothing to show."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dubito_bench.results import NotRun, Results
from dubito_bench.suite import METHODS

NOT_RUN = "not run"
_COLOURS = (0, 1, 2, 3, 4, 5, 6, 8, 9)  # 7 is grey, for whatever is not a method


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> str:
    """A table whose first columns are text, and whose others are aligned as numbers."""
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    lines = ([cell.replace("|", r"\|") for cell in row] for row in (header, rule, *rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(results: Results, figure: str, decimals: int = 3) -> str:
    """The mean over the records."""
    if not results.has(figure):
        return NOT_RUN
    mean = results.mean(figure)
    return f"{mean:,.{decimals if abs(mean) < 1000 else 0}f}"


def with_published(ours: str, published: float | None, decimals: int = 3) -> str:
    """Our figure, and after it in brackets the published one if there is one."""
    return ours if published is None else f"{ours} [{published:,.{decimals}f}]"


def means_table(
    rows: Mapping[str, Results],
    figures: Sequence[str],
    decimals: int = 3,
    published: Mapping[str, Sequence[float]] | None = None,
) -> str:
    """A table with a row for each group of records, and a column for each figure.

    A row's `published` values are those of the first figures.
    """

    def cells(name: str) -> Iterator[str]:
        for figure, theirs in zip_longest(figures, (published or {}).get(name, ())):
            places = min(decimals, 2) if figure.endswith("_ms") else decimals
            yield with_published(cell(rows[name], figure, places), theirs, places)

    header = ["", *(figure.replace("_", " ") for figure in figures)]
    return table(header, ([name, *cells(name)] for name in rows))


def nll_table(
    results: Results, rows: tuple[str, Sequence[str]], columns: tuple[str, Sequence[str]]
) -> str:
    """By two labels, each given with its values."""
    lines = (
        [name, *(cell(each, "nll") for each in group.by(*columns).values())]
        for name, group in results.by(*rows).items()
    )
    return table(["Test NLL", *columns[1]], lines)


def paragraphs(*parts: str) -> str:
    """The parts that are not empty, with a blank line between them."""
    return "\n\n".join(part.strip("\n") for part in parts if part.strip())


def colour(method: str) -> str:
    """A method has the same colour in every plot."""
    return f"C{_COLOURS[METHODS.index(method)]}" if method in METHODS else "C7"


def panels(
    rows: int, columns: int, size: tuple[float, float] = (3.6, 2.9)
) -> tuple[Figure, list[Axes]]:
    """A figure and its axes, row by row."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def log_x(axes: Axes) -> None:
    """A logarithmic axis with plain numbers, since the house style parses no mathematics."""
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.xaxis.set_minor_formatter("")


def with_figures(groups: Mapping[str, Results], *figures: str) -> dict[str, Results]:
    """The groups of records that have all these figures."""
    found = {name: group for name, group in groups.items() if all(map(group.has, figures))}
    if not found:
        raise NotRun(", ".join(figures))
    return found
