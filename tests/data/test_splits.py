import numpy as np
import pandas as pd
import pytest

from dubito.data.splits import assign_folds


@pytest.mark.parametrize("rows", [23, 500, 30_000])
def test_single_rows_are_dealt_evenly_within_each_stratum(rows):
    rng = np.random.default_rng(rows)
    strata = rng.choice(4, rows, p=[0.7, 0.2, 0.09, 0.01])
    counts = pd.crosstab(assign_folds(np.arange(rows), strata, 5, rng), strata)
    assert len(counts) == 5
    assert (counts.max() - counts.min()).max() <= 1
    assert np.ptp(counts.sum(axis=1)) <= len(counts.columns)


@pytest.mark.parametrize("rows", [2000, 60_000])
def test_groups_stay_whole_and_folds_alike(rows):
    rng = np.random.default_rng(0)
    groups = (rng.random(rows) ** 2 * rows / 5).astype(int) * 3
    strata = (rng.random(rows) < 0.1).astype(int)
    fold = assign_folds(groups, strata, 5, rng)
    assert pd.Series(fold).groupby(groups).nunique().max() == 1
    np.testing.assert_allclose(np.bincount(fold), rows / 5, rtol=0.05)
    np.testing.assert_allclose(pd.Series(strata).groupby(fold).mean(), strata.mean(), rtol=0.1)


@pytest.mark.parametrize("seed", range(10))
def test_no_fold_is_empty(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(5), [100, 1, 1, 2, 1])
    assert set(assign_folds(groups, rng.integers(0, 3, 105), 5, rng)) == set(range(5))


def test_the_generator_decides():
    def together(seed):
        fold = assign_folds(np.arange(50), None, 5, np.random.default_rng(seed))
        return (fold == fold[0]).tolist()

    assert together(0) == together(0) != together(1)
