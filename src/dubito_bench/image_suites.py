"""What the `mnist` and `cifar10` suites share: their runs, tables, plots and kinds of claim."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dubito_bench import image_scores
from dubito_bench.datasets import FOREIGN
from dubito_bench.depths import PRUNING_CLAIM, draw_depths, pruning_is_free
from dubito_bench.image_scores import DEGREES, LEVELS, REJECTION_RATES
from dubito_bench.report import (
    cell,
    colour,
    log_x,
    means_table,
    panels,
    paragraphs,
    table,
    with_figures,
    with_published,
)
from dubito_bench.results import Results
from dubito_bench.suite import (
    METHODS,
    SEEDS,
    WANG_METHODS,
    Claim,
    Run,
    Schedule,
    Suite,
    Verdict,
    above_zero,
    leads,
    listed,
    together,
)

DEPTH_SEARCH = "depth-search"

_SIZES = {
    "reduced": {"rotated": 1_000, "corrupted": 100},
    "paper": {"rotated": 10_000, "corrupted": 10_000},
}
_PAPERS_FIGURES = (
    *("accuracy", "certainty", "nll"),
    *("rotated_accuracy", "rotated_nll", "rotated_delta_certainty"),
    *("level_1_accuracy", "level_1_nll", "level_1_delta_certainty"),
    *("level_3_accuracy", "level_3_nll", "level_3_delta_certainty"),
    *("foreign_delta_certainty", "batch_ms"),
)
_OUR_FIGURES = (
    *("accuracy", "nll", "ece", "false_alarms", "rotated_nll", "blurred_accuracy"),
    *(f"foreign_{name}" for name in ("auroc", "entropy_auroc", "unfamiliar", "delta_certainty")),
    *("mean_rejection_accuracy", "mean_rotation_nll", "mean_corruption_nll"),
    *("training_images", "fit_minutes", "cpu_minutes", "peak_mb"),
)
_DECIMALS = {"batch_ms": 1, "fit_minutes": 1, "cpu_minutes": 1, "peak_mb": 0, "training_images": 0}
_DEPTH_FIGURES = (
    *("blocks", "chosen_depth"),
    *("pruned_accuracy", "whole_accuracy", "pruned_nll", "whole_nll"),
)

_HOW_TO_READ = """
`bayes` is the paper's LRT; at the reduced schedule its KL term, like that of `nas`, is tempered by
0.1. `rotated` is by 30 degrees. A `level` pools the 15 common corruptions of
Michaelis et al. Delta certainty is the drop in the mixture's mean top probability from the test
set. The paper's accuracy of 0.10 at level 1, for every method, suggests a fault in its scaling:
mild corruptions cost a few points. Our probabilities are calibrated, except those of `nas` at the
published schedule. `dun` and `auto` have templates of their own. Unlike the DUN paper, the
published schedule trains with Adam and not SGD, and has no ensemble of ResNet-50s.

`batch ms` is processor time in ONNX Runtime on one thread, with the ensemble in the faster of two
forms, one grouped graph or one network after another. The paper's is on an RTX 2080 Ti. The
baselines are timed after a token training, since their graphs do not depend on it. Each model has a
run of its own, and a virtual machine's speed can drift 1.7 times between runs.
"""
_SPEED_UPS = """
The ensemble, which is ten networks of the paper's template, takes {1} ms for the probabilities of
{0} images, in the faster of its two forms. With `{2}`, `predict_proba` is {3} times as fast and
`assess` {4} times. They take turns on one thread, and a ratio is the median of 31 rounds.
"""
_ABOUT_NOVELTY = """
`foreign` is `{foreign}`, which takes no part in any fit. `auroc` is of `novelty_score`. The blur
is Gaussian, of 0.7 pixels. Each fit has one thread, so `cpu minutes` is what it takes on a quiet
machine.
"""


class ModelSpec(NamedTuple):
    """A model of a suite: the arguments of its fit, and a run's minutes."""

    fit: Mapping[str, Any]
    minutes: float

    @property
    def effort(self) -> str:
        epochs = self.fit.get("config", {}).get("epochs")
        return f"{epochs} epochs" if epochs else str(self.fit["effort"])


@dataclass(frozen=True, kw_only=True)
class ImageExperiment:
    """The methods on one set of images."""

    dataset: str
    models: Mapping[Schedule, Mapping[str, ModelSpec]]
    batch: int  # for latency
    published: Mapping[str, Mapping[str, float]]  # by figure, then by model
    notes: str
    default: str = "auto"  # the model that has the default settings

    def suite(self, title: str, claims: Sequence[Claim]) -> Suite:
        levels = [f"level_{{}}_{name}" for name in ("accuracy", "nll", "delta_certainty")]
        rejected = "share of test and foreign images\nrejected, by entropy"
        plots: dict[str, Callable[[Results], Figure]] = {
            "rotation": lambda r: _curves(
                r, "degrees", DEGREES, "rotation_accuracy", "rotation_nll"
            ),
            "corruption": lambda r: _curves(r, "level of corruption", LEVELS, *levels),
            "rejection": lambda r: _curves(r, rejected, REJECTION_RATES, "rejection_accuracy"),
            "compute": _compute,
            "depths": _depths,
        }
        return Suite(title, self.runs, self.report, self.summary, plots, claims)

    def nas_claim(
        self, source: str, statement: str, figure: str, places: int = 1, cause: str = ""
    ) -> Claim:
        decide = leads(figure, "model", "nas", WANG_METHODS, places, self.published[figure]["nas"])
        return Claim(source, statement, decide, cause)

    def runs(self, schedule: Schedule) -> Iterator[Run]:
        needs = (self.dataset, FOREIGN[self.dataset])
        for model, spec in self.models[schedule].items():
            fit = {"fit": {"dataset": self.dataset, **spec.fit}}
            measure, settings = (
                (image_scores.depth_search, fit)
                if model == DEPTH_SEARCH
                else (image_scores.all_scores, fit | _SIZES[schedule])
            )
            for seed in range(SEEDS):
                labels = {"part": "scores", "model": model}
                yield Run(measure, labels, seed, settings, needs, spec.minutes)
                if model != DEPTH_SEARCH:
                    labels, timed = labels | {"part": "latency"}, fit | {"batch": self.batch}
                    yield Run(image_scores.latency, labels, seed, timed, needs, 0.2, alone=True)
        if schedule == "reduced":
            fits = {m: {"dataset": self.dataset, **s.fit} for m, s in self.models[schedule].items()}
            for (part, model), seed in product(self._sped_up.items(), range(SEEDS)):
                sides = {"fit": fits[model], "rival": fits["ensemble"], "batch": self.batch}
                labels = {"part": part, "rival": "ensemble"}
                yield Run(image_scores.speed_ups, labels, seed, sides, needs, 0.5, alone=True)

    def report(self, results: Results) -> str:
        models = self.models[results.schedule]
        groups = results.by("model", (model for model in models if model != DEPTH_SEARCH))
        efforts = ["effort", *(models[model].effort for model in groups)]
        seeds = ["seeds", *(str(len(group.where(part="scores"))) for group in groups.values())]
        papers = self._rows(groups, _PAPERS_FIGURES, self.published)
        return paragraphs(
            "### The paper's table",
            table(["", *groups], [efforts, seeds, *papers]),
            _HOW_TO_READ,
            "### Novelty and cost",
            table(["", *groups], self._rows(groups, _OUR_FIGURES, {})),
            _ABOUT_NOVELTY.format(foreign=FOREIGN[self.dataset]),
            self.notes,
            *(self._speed_ups(results, part) for part in self._sped_up),
            "### Depth search",
            "`dun` with a prior that decays with depth, pruned to the first depth within 95% of "
            "the likeliest.",
            means_table({"dun": results.where(model=DEPTH_SEARCH)}, _DEPTH_FIGURES, 4),
        )

    def summary(self, results: Results) -> str:
        models = self.models[results.schedule]
        names = [m for m in models if m != DEPTH_SEARCH and results.where(part="scores", model=m)]
        figures = {
            "accuracy": "accuracy",
            "nll": "NLL",
            "foreign_auroc": f"AUROC against {FOREIGN[self.dataset]}",
            "foreign_unfamiliar": "of those, flagged",
            "foreign_delta_certainty": "delta certainty",
            "cpu_minutes": "minutes to fit",
            "batch_ms": f"ms for {self.batch} images",
        }
        rows = (
            [name, models[name].effort, str(len(group.where(part="scores")))]
            + [cell(group, figure, _DECIMALS.get(figure, 4)) for figure in figures]
            for name, group in results.by("model", names).items()
        )
        header = ["", "effort", "seeds", *figures.values()]
        scores = table(header, rows, text_columns=2)
        return paragraphs(scores, self._speed_ups(results, "speed"))

    def _rows(
        self,
        groups: Mapping[str, Results],
        figures: Sequence[str],
        published: Mapping[str, Mapping[str, float]],
    ) -> Iterator[list[str]]:
        for figure in figures:
            decimals, theirs = _DECIMALS.get(figure, 4), published.get(figure, {})
            cells = (
                with_published(cell(group, figure, decimals), theirs.get(model), decimals)
                for model, group in groups.items()
            )
            yield [figure.replace("_", " "), *cells]

    @property
    def _sped_up(self) -> dict[str, str]:
        """The models that are timed beside the ensemble, by the label of that run."""
        return {"speed": self.default, "nas-speed": "nas"}

    def _speed_ups(self, results: Results, part: str) -> str:
        if not (timed := results.where(part=part)):
            return ""
        proba, assess = (cell(timed, f"{call}_speed_up", 1) for call in ("proba", "assess"))
        return _SPEED_UPS.format(
            self.batch, cell(timed, "rival_ms", 1), self._sped_up[part], proba, assess
        )


def published_models(
    augment: str | Sequence[str], minutes: Mapping[str, float]
) -> dict[str, ModelSpec]:
    """The published schedule: each model that `minutes` names."""
    variants = {
        "dun-resnet50": {"template": "resnet50"},
        DEPTH_SEARCH: {"max_depth": 50, "depth_prior": "decaying"},
    }
    models = {}
    for name, cost in minutes.items():
        fit: dict[str, Any] = {"method": name, "effort": "paper"}
        if name != "auto":
            fit["augment"] = augment
        if name in variants:
            fit |= {"method": "dun", "config": variants[name]}
        models[name] = ModelSpec(fit, cost)
    return models


def pruning_claim(where: str) -> Claim:
    return Claim(
        "Antorán, depth search",
        f"{where} {PRUNING_CLAIM}",
        lambda results: pruning_is_free(results.where(model=DEPTH_SEARCH)),
    )


def scores_of(results: Results, figure: str, models: Sequence[str]) -> dict[str, pd.Series]:
    return {model: results.by_seed(figure, model=model) for model in models}


def nas_is_faster(results: Results, others: Sequence[str], factor: float) -> Verdict:
    took = results.by_seed("batch_ms", model="nas")
    ratios = {model: ms / took for model, ms in scores_of(results, "batch_ms", others).items()}
    margins = (above_zero(ratio - factor) for ratio in ratios.values())
    return together(margins, f"times as fast as: {listed(ratios)}")


def dun_is_efficient(results: Results, figure: str) -> Verdict:
    """Whether `dun` has a lower `figure` than one network, and no baseline beats it on both."""
    models = ("dun", "plain", "bayes", "dropout", "ensemble")
    loss, ms = scores_of(results, figure, models), scores_of(results, "batch_ms", models)
    rivals = (m for m in models if m == "plain" or ms[m].mean() < ms["dun"].mean())
    margins = (above_zero(loss[model] - loss["dun"]) for model in rivals)
    return together(margins, f"NLL: {listed(loss)}; ms: {listed(ms)}")


def _curves(results: Results, label: str, x: Sequence[float], *figures: str) -> Figure:
    """A panel for each figure, and a line for each method. `{}` in a figure stands for `x`."""
    plot, row = panels(1, len(figures))
    for axes, name in zip(row, figures, strict=True):
        points = dict.fromkeys(map(name.format, x))
        for model, group in with_figures(results.by("model", METHODS), *points).items():
            axes.plot(x, np.hstack([*map(group.curve, points)]), color=colour(model), label=model)
        axes.set(xlabel=label, ylabel=name.removeprefix("level_{}_").replace("_", " "))
    row[0].legend()
    return plot


def _compute(results: Results) -> Figure:
    plot, three = panels(1, 3)
    for axes, name in zip(three, ("nll", "mean_rotation_nll", "mean_corruption_nll"), strict=True):
        for model, group in with_figures(results.by("model", METHODS), "batch_ms", name).items():
            axes.scatter(group.mean("batch_ms"), group.mean(name), color=colour(model), label=model)
        log_x(axes)
        axes.set(xlabel="batch ms", ylabel=name.replace("_", " "))
    three[0].legend()
    return plot


def _depths(results: Results) -> Figure:
    plot, (posterior, accuracy) = panels(1, 2)
    draw_depths(posterior, accuracy, results.where(model=DEPTH_SEARCH))
    return plot


def wang_row(*values: float) -> dict[str, float]:
    """A row of table 3 or 4."""
    return dict(zip(WANG_METHODS, values, strict=True))
