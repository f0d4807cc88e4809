"""A suite's records as Markdown tables."""

from collections.abc import Callable

import pandas as pd

from dubito.bench.datasets import UCI

# Over all 20 splits (protein 5). The DUN's are from its authors' repository, cambridge-mlg/DUN.
_PUBLISHED = pd.DataFrame(
    {
        "published DUN": [2.60, 3.01, 1.04, -1.15, -4.25, 2.70, 2.66, 1.03, 2.42],
        "published ensemble": [2.41, 3.06, 1.38, -1.20, -5.63, 2.79, 2.83, 0.94, 1.18],
    },
    index=UCI,
)
_NOT_FIGURES = ["split", "seconds", "nll"]


def _nll(runs: pd.DataFrame) -> pd.DataFrame:
    return runs.pivot_table("nll", "table", "method").rename_axis(columns=None)


def _answers(runs: pd.DataFrame) -> str:
    """The other figures of the default method."""
    means = runs[runs["method"] == "auto"].groupby("table").mean(numeric_only=True)
    return _markdown(means.drop(columns=_NOT_FIGURES), 3)


def _images(runs: pd.DataFrame) -> str:
    figures = runs.drop(columns=["table", "method", "seconds", "commit"])
    return _markdown(figures.set_index(runs["table"] + " " + runs["method"]).T, 4)


def _cost(runs: pd.DataFrame) -> str:
    return _markdown(runs.set_index("run").drop(columns="commit"), 0)


def _markdown(frame: pd.DataFrame, decimals: int) -> str:
    header = ["", *(str(name).replace("_", " ") for name in frame.columns)]
    rows = [header, ["---", *["--:"] * len(frame.columns)]]
    rows += [
        [str(name).replace("_", " "), *(f"{x:,.{decimals}f}" for x in row)]
        for name, row in frame.iterrows()
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


TABLES: dict[str, Callable[[pd.DataFrame], str]] = {
    "uci": lambda runs: f"{_markdown(_nll(runs).join(_PUBLISHED), 3)}\n\n{_answers(runs)}",
    "classification": lambda runs: f"{_markdown(_nll(runs), 4)}\n\n{_answers(runs)}",
    "images": _images,
    "fits": _cost,
    "scaling": _cost,
}
