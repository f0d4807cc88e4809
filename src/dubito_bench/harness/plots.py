"""What the suites' plots share. A plot raises `NotRun` if it has nothing to show."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dubito.config import METHODS
from dubito_bench.harness.results import NotRun, Results


def colour(method: str) -> str:
    """The same in every plot."""
    return f"C{METHODS.index(method)}" if method in METHODS else "C7"


def panels(
    rows: int, columns: int, size: tuple[float, float] = (3.6, 2.9)
) -> tuple[Figure, list[Axes]]:
    """A figure and its axes, row by row."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def having(groups: Mapping[str, Results], *figures: str) -> dict[str, Results]:
    """The groups of records that have all these figures."""
    found = {name: group for name, group in groups.items() if all(map(group.has, figures))}
    if not found:
        raise NotRun(", ".join(figures))
    return found


def curves(axes: Axes, groups: Mapping[str, Results], x: Sequence[float], figure: str) -> None:
    """A line for each method."""
    for method, group in having(groups, figure).items():
        axes.plot(x, group.curve(figure), color=colour(method), label=method)
    axes.set_ylabel(figure.replace("_", " "))


def points(axes: Axes, groups: Mapping[str, Results], x: str, y: str) -> None:
    """A named point for each group."""
    for name, group in having(groups, x, y).items():
        place = group.mean(x), group.mean(y)
        axes.scatter(*place, color=colour(name))
        axes.annotate(name, place, xytext=(4, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel=x.replace("_", " "), ylabel=y.replace("_", " "))
    axes.margins(0.15)
