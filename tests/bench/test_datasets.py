import pytest

from dubito_bench.datasets import count_splits, load_split, row_hashes


@pytest.mark.parametrize(
    ("name", "sizes"), [("yacht", (277, 31)), ("loan", (491, 123)), ("adult", (32_561, 16_281))]
)
def test_splits_have_their_known_sizes_and_do_not_overlap(data_dir, name, sizes):
    split = load_split(data_dir, name, 0)
    assert (len(split.X_train), len(split.X_test)) == sizes
    assert split.X_train.index.intersection(split.X_test.index).empty


def test_a_gap_split_tests_on_the_middle_of_its_column(data_dir):
    last = count_splits("power", gap=True) - 1
    split = load_split(data_dir, "power", last, gap=True)
    training, test = split.X_train.iloc[:, last], split.X_test.iloc[:, last]
    assert not training.between(test.min(), test.max(), inclusive="neither").any()


def test_only_the_leaky_heart_split_leaks(data_dir):
    def leaked(name):
        split = load_split(data_dir, name, 0)
        return row_hashes(split.X_test).isin(row_hashes(split.X_train)).mean()

    assert leaked("heart") == 0
    assert leaked("heart-leaky") > 0.9
