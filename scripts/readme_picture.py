"""Draws docs/promise.png from two real fits on made-up data. It takes under a minute."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from sklearn.datasets import make_moons

import dubito
from dubito.review.plots import BLUE, INK, ORANGE, house_style

SHADES = {"accept": "#cfe8dd", "refer": "#fbe3a8", "unfamiliar": "#e4e7eb"}


def shade(axes: Axes, decisions: np.ndarray, extent: tuple[float, ...]) -> None:
    """`decisions` is a grid [y, x]."""
    codes = np.vectorize([*SHADES].index)(decisions)
    colours = ListedColormap([*SHADES.values()])
    axes.imshow(codes, colours, vmin=0, vmax=2, extent=extent, origin="lower", aspect="auto")
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def regression(axes: Axes) -> None:
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-3, -1, 250), rng.uniform(1, 3, 250)])
    y = np.sin(1.6 * x) + rng.normal(0, np.where(x < 0, 0.07, 0.18))
    model = dubito.Regressor(effort="quick", random_state=0).fit(x[:, None], y)
    grid = np.linspace(-4.2, 4.2, 600)
    answers = model.assess(grid[:, None])
    shade(axes, answers["decision"].to_numpy()[None], (-4.2, 4.2, -2.6, 2.6))
    axes.fill_between(grid, answers["lower"], answers["upper"], color=BLUE, alpha=0.25, lw=0)
    axes.scatter(x, y, s=3, color=INK, alpha=0.6, lw=0)
    axes.plot(grid, answers["prediction"], color=BLUE)
    axes.set(title="A 90% interval widens where there was no data", ylim=(-2.6, 2.6))


def classification(axes: Axes) -> None:
    X, y = make_moons(1500, noise=0.2, random_state=0)
    model = dubito.Classifier(effort="quick", random_state=0)
    extent = (-2.1, 3.1, -1.4, 1.9)
    grid = np.stack(np.meshgrid(np.linspace(*extent[:2], 400), np.linspace(*extent[2:], 280)), -1)
    decisions = model.fit(X, y).assess(grid.reshape(-1, 2))["decision"].to_numpy()
    shade(axes, decisions.reshape(grid.shape[:2]), extent)
    axes.scatter(*X.T, s=4, c=np.where(y, ORANGE, BLUE), lw=0)
    axes.set_title("Close calls are referred, and strangers are flagged")


if __name__ == "__main__":
    with house_style():
        figure = Figure(figsize=(9, 3.1), layout="constrained")
        for draw, axes in zip((regression, classification), figure.subplots(1, 2), strict=True):
            draw(axes)
        keys = [Patch(color=colour, label=decision) for decision, colour in SHADES.items()]
        figure.legend(handles=keys, loc="outside lower center", ncols=3, fontsize=10)
        figure.savefig(Path(__file__).parents[1] / "docs/promise.png", dpi=130)
