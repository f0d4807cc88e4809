import numpy as np
import pandas as pd
import pytest

from dubito.data.targets import Labels, Quantity
from dubito.data.training import TrainingSet
from dubito.errors import InputError

X = np.random.default_rng(0).normal(size=(20, 2))
Y = np.arange(20) % 2


def test_rows_without_a_target_or_a_weight_are_left_out_before_anything_is_learned():
    y = [None, "?", *map(str, range(18))]
    weights = [1, 1, 0, *[2] * 16, 4]
    data = TrainingSet.prepare(X, y, target_type=Quantity, sample_weight=weights)
    assert data.kept.tolist() == list(range(3, 20))
    assert data.targets.tolist() == list(range(1, 18))
    assert data.notes == ("Left out 2 rows without a target.", "Left out 1 row of zero weight.")
    np.testing.assert_allclose(data.weights, np.array(weights[3:]) * 17 / 36)
    np.testing.assert_allclose(np.median(data.inputs.numbers, axis=0), 0, atol=0.1)


def test_repeats_and_groups_are_joined_transitively():
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(id=[f"R{row}" for row in range(20)])
    frame.loc[[1, 2], ["a", "b"]] = [0.5, np.nan]
    owners = ["ann", "ann", "bob", "bob", None, None, *range(14)]
    kinds = {"id": "id"}
    data = TrainingSet.prepare(frame, Y, target_type=Labels, groups=owners, column_types=kinds)
    assert data.groups.tolist() == [0, 0, 0, 0, *range(1, 17)]
    assert data.repeated_rows == 1


def test_a_table_of_few_patterns_is_split_by_row_and_says_so():
    data = TrainingSet.prepare(X > 0, Y, target_type=Labels)
    assert data.groups.tolist() == list(range(20))
    assert "Too few differ" in data.notes[0]


def test_repeats_by_chance_are_split_by_row_but_copies_and_replicates_are_not():
    rng = np.random.default_rng(0)
    trial, noise = rng.integers(0, 4, size=(200, 2)), rng.normal(size=200)

    def groups(inputs, y):
        return len(set(TrainingSet.prepare(inputs, y, target_type=Quantity).groups))

    assert groups(trial, noise) == 200
    assert groups(trial, trial.sum(axis=1)) == 16  # the targets repeat too
    assert groups(rng.normal(size=(20, 4)).repeat(10, axis=0), noise) == 20


def test_ten_rows_and_a_class_of_one_are_enough():
    data = TrainingSet.prepare(X[:10], [0] * 9 + [1], target_type=Labels)
    assert np.bincount(data.targets).tolist() == [9, 1]


def test_doubtful_spellings_and_a_row_of_totals_are_noted():
    frame = pd.DataFrame({"grade": ["Aa", "AA"] * 9 + ["B", "Total"], "x": X[:, 0]})
    twins, total = TrainingSet.prepare(frame, Y, target_type=Labels).notes
    assert "'AA', 'Aa'" in twins
    assert "'Total' in row 19" in total


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": X[:7], "y": Y[:7]}, "n_samples=7"),
        ({"X": X[:0], "y": Y[:0]}, "n_samples=0"),
        ({"X": X[:, :0]}, r"0 feature\(s\)"),
        ({"X": X * 1j}, "Complex data not supported"),
        ({"y": [None] * 20}, "20 rows without a target"),
        ({"y": Y[:5]}, "20 rows but y has 5"),
        ({"y": Y * 0}, "1 class"),
        ({"sample_weight": -Y}, "weight in row 1"),
        ({"sample_weight": Y * 0}, "weight is zero"),
        ({"groups": Y}, "2 groups"),
    ],
)
def test_unusable_data_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        TrainingSet.prepare(**{"X": X, "y": Y, **change}, target_type=Labels)
