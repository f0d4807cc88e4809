"""Depth search: what pruning a depth-uncertainty classifier at each depth would give."""

import numpy as np
from matplotlib.axes import Axes

from dubito import metrics
from dubito.arrays import Array
from dubito.predictive.mixture import ClassMixture
from dubito_bench.results import Results
from dubito_bench.suite import Figures, Verdict, above_zero, listed, together

_NEAR_MAX = 0.95
_ALLOWED_LOSS = 0.005  # of accuracy

PRUNING_CLAIM = (
    f"the posterior chooses fewer blocks than there are, and pruning to them costs under "
    f"{_ALLOWED_LOSS} of accuracy"
)


def depth_figures(mixture: ClassMixture, labels: Array) -> Figures:
    """The components are the depths. Pruning gives the deeper mass to the last one kept."""
    q = mixture.weights
    pruned = [
        ClassMixture(mixture.logits[: depth + 1], np.r_[q[:depth], q[depth:].sum()]).probabilities
        for depth in range(len(q))
    ]
    accuracy = [metrics.accuracy(labels, probabilities) for probabilities in pruned]
    nll = [metrics.nll(labels, probabilities) for probabilities in pruned]
    chosen = int(np.argmax(q > _NEAR_MAX * q.max()))
    return {
        "posterior": q,
        "accuracy_by_depth": accuracy,
        "blocks": len(q) - 1,
        "chosen_depth": chosen,
        "pruned_accuracy": accuracy[chosen],
        "whole_accuracy": accuracy[-1],
        "pruned_nll": nll[chosen],
        "whole_nll": nll[-1],
    }


def pruning_is_free(results: Results) -> Verdict:
    figures = ("chosen_depth", "blocks", "pruned_accuracy", "whole_accuracy")
    chosen, blocks, pruned, whole = each = [results.by_seed(figure) for figure in figures]
    margins = (blocks - chosen, pruned - whole + _ALLOWED_LOSS)
    return together(map(above_zero, margins), listed(dict(zip(figures, each, strict=True))))


def draw_depths(posterior: Axes, accuracy: Axes, results: Results) -> None:
    q = results.curve("posterior")
    posterior.bar(range(len(q)), q)
    posterior.set(xlabel="depth", ylabel="posterior")
    accuracy.plot(results.curve("accuracy_by_depth"), label="pruned to this depth")
    accuracy.axvline(results.mean("chosen_depth"), color="C7", linestyle=":", label="chosen")
    accuracy.set(xlabel="depth", ylabel="test accuracy")
    accuracy.legend()
