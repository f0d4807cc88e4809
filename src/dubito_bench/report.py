"""Markdown tables and plots from results. A plot raises `NotRun` if it has nothing to show."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dubito_bench.results import NotRun, Results
from dubito_bench.suite import METHODS

NOT_RUN, MISSED = "not run", "**missed**"
_COLOURS = (0, 1, 2, 3, 4, 5, 6, 8, 9)  # 7 is grey, for whatever is not a method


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


def with_published(ours: str, published: float | None, decimals: int = 3) -> str:
    """Our figure, and after it in brackets the published one if there is one."""
    return ours if published is None else f"{ours} [{published:,.{decimals}f}]"


def means_table(rows: Mapping[str, Results], figures: Sequence[str], decimals: int = 3) -> str:
    """A table with a row for each group of records, and a column for each figure."""
    places = {f: min(decimals, 2) if f.endswith("_ms") else decimals for f in figures}
    return table(
        ["", *(figure.replace("_", " ") for figure in figures)],
        ([name, *(cell(group, f, places[f]) for f in figures)] for name, group in rows.items()),
    )


def against_aim(
    measure: Callable[[], float],
    least: float | None = None,
    most: float | None = None,
    spec: str = ".3g",
) -> list[str]:
    """Three cells: the aim, whether it is met, and the value in the format `spec`."""
    aim = f"at most {most:,g}" if least is None else f"at least {least:g}"
    try:
        value = measure()
    except NotRun:
        return [aim, NOT_RUN, NOT_RUN]
    is_met = (least is None or value >= least) and (most is None or value <= most)
    return [aim, "met" if is_met else MISSED, format(value, spec)]


def some_aims(rows: Iterable[Sequence[str]], *titles: str) -> str:
    """A table of those rows, each a title and `against_aim`, whose title has one of these words."""
    chosen = [row for row in rows if any(words in row[0] for words in titles)]
    if absent := [words for words in titles if not any(words in row[0] for row in chosen)]:
        raise ValueError(f"No aim's title has the words {absent}.")
    return table(["Figure", "Aim", "Outcome", "Here"], chosen, text_columns=3)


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


def with_figures(groups: Mapping[str, Results], *figures: str) -> dict[str, Results]:
    """The groups of records that have all these figures."""
    found = {name: group for name, group in groups.items() if all(map(group.has, figures))}
    if not found:
        raise NotRun(", ".join(figures))
    return found


def draw_curves(axes: Axes, groups: Mapping[str, Results], x: Sequence[float], figure: str) -> None:
    """A line for each method."""
    for method, group in with_figures(groups, figure).items():
        axes.plot(x, group.curve(figure), color=colour(method), label=method)
    axes.set_ylabel(figure.replace("_", " "))


def draw_points(axes: Axes, groups: Mapping[str, Results], x: str, y: str) -> None:
    """A named point for each group."""
    for name, group in with_figures(groups, x, y).items():
        place = group.mean(x), group.mean(y)
        axes.scatter(*place, color=colour(name))
        axes.annotate(name, place, xytext=(4, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel=x.replace("_", " "), ylabel=y.replace("_", " "))
    axes.margins(0.15)
