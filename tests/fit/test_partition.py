import numpy as np
import pytest

from dubito.errors import InputError
from dubito.fit.partition import ROWS_TO_CALIBRATE_APART, partition


@pytest.mark.parametrize("rows", [200, ROWS_TO_CALIBRATE_APART])
@pytest.mark.parametrize("by_folds", [True, False])
def test_no_member_trains_on_a_group_that_judges_it(rows, by_folds):
    rng = np.random.default_rng(0)
    groups = rng.integers(rows // 3, size=rows)
    split = partition(groups, rng.integers(2, size=rows), 4, by_folds, rng)
    held_out = split.held_out
    for member, (trains, validates) in enumerate(zip(split.trains, split.validates, strict=True)):
        judges = held_out.rows
        if held_out.members is not None:
            judges = judges[held_out.members[:, 0] == member]
        assert len(judges) > 0.05 * rows
        assert not set(groups[trains]) & {*groups[validates], *groups[judges]}


def test_a_large_table_calibrates_on_rows_that_nothing_saw():
    groups = np.arange(ROWS_TO_CALIBRATE_APART)
    split = partition(groups, None, 4, True, np.random.default_rng(0))
    assert not (split.trains | split.validates)[:, split.held_out.rows].any()


def test_a_class_of_one_row_is_trained_on():
    strata = np.r_[np.zeros(40, dtype=int), 1:9]
    split = partition(np.arange(48), strata, 1, False, np.random.default_rng(0))
    assert split.trains[0, 40:].all()


def test_more_folds_than_groups_are_refused():
    with pytest.raises(InputError, match="10 groups"):
        partition(np.arange(100) % 10, None, 12, True, np.random.default_rng(0))
