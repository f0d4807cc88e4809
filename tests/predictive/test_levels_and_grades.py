"""Thresholds within subgroups, thresholds that take more rows, and sets without holes."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.stats import norm

from dubito.predictive.classification import without_holes
from dubito.predictive.conformal import Design, LevelThresholds, Thresholds

CELLS = np.array([*product([1, 2], [3, 4, 5])])  # two columns, of two levels and of three
MEANS = np.array([0.0, 0.2, 1.5, 0.4, 0.3, 2.3])  # of each cell's Gaussian scores; not additive


def true_coverage(thresholds, share):
    """[level] from 1."""
    of_cells = norm.cdf(thresholds.bars(share, CELLS) - MEANS)
    return [of_cells[(level == CELLS).any(axis=1)].mean() for level in range(1, 6)]


def drawn(rng, rows, size=1):
    cells, noise = rng.integers(6, size=rows).repeat(size), rng.normal(size=rows).repeat(size)
    design = replace(Design.simple(rows * size), groups=np.arange(rows).repeat(size))
    return MEANS[cells] + noise, replace(design, levels=CELLS[cells], level_count=6)


@pytest.mark.parametrize("size", [1, 5])
def test_overlapping_levels_are_each_covered_and_not_much_more(size):
    rng = np.random.default_rng(0)
    fits = [LevelThresholds.of(*drawn(rng, 300, size), 0.1) for _ in range(60)]
    asked, other = (np.mean([true_coverage(f, share) for f in fits], 0) for share in (0.1, 0.3))
    assert 0.893 < asked.min() < asked.max() < 0.925  # the highest of two thresholds gives 0.97
    assert other.min() > 0.69
    assert fits[0].own[1].rows < 200  # a group's rows count as one


def test_a_level_is_covered_by_weight():
    rng = np.random.default_rng(0)
    scores, design = drawn(rng, 20_000)
    is_heavy = rng.random(len(scores)) < 0.2
    scores, weights = scores + is_heavy * (design.levels[:, 1] == 3), 1 + 9.0 * is_heavy
    thresholds = LevelThresholds.of(scores, replace(design, weights=weights), 0.1)
    is_covered, own = scores <= thresholds.bars(0.1, design.levels), design.levels[:, 1] == 3
    assert np.average(is_covered[own], weights=weights[own]) == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("share", [0.01, 0.1, 0.3])
def test_batches_that_are_added_give_the_thresholds_of_all_their_rows(share):
    batches, added = np.random.default_rng(0).normal(size=(24, 100)), None
    batches[12:] += 0.5
    for scores in batches:
        added = Thresholds.of(scores, Design.simple(100), 0.1, added)
    assert added.rows == 2400
    assert share - 0.005 < (batches > added.bar(share)).mean() <= share + 0.001


@pytest.mark.parametrize("classes", [3, 4, 9])
def test_filling_holes_gives_the_shortest_run_of_grades_around_each_set(classes):
    rng = np.random.default_rng(0)
    values, grades = rng.random((200, classes)), 2 * rng.permutation(classes)
    for row, filled in zip(values, without_holes(values, grades), strict=True):
        for bar in row:
            chosen = grades[row >= bar]
            run = (chosen.min() <= grades) & (grades <= chosen.max())
            assert (filled >= bar).tolist() == run.tolist()
