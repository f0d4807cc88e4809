import numpy as np
import pandas as pd
import pytest

import dubito
from dubito.data.splits import Times
from dubito.data.targets import Quantity
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.fit.partition import partition_in_time


def sales(rows=700):
    """Noise that grows threefold over the year."""
    rng = np.random.default_rng(0)
    days = np.sort(rng.integers(365, size=rows))
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
    X = pd.DataFrame({"day": dates.strftime("%d/%m/%Y"), "price": rng.normal(size=rows)})
    return X, 3 * X["price"] + rng.normal(size=rows) * (1 + 3 * (days > 300)), days


def prepared(X, y, **options):
    return TrainingSet.prepare(X, y, target_type=Quantity, **options)


@pytest.mark.parametrize("rows", [700, 14_000])
def test_no_member_trains_on_a_row_later_than_a_held_out_one(rows):
    rng = np.random.default_rng(0)
    times = Times(rng.integers(200, size=rows).astype(float), False, None)
    split = partition_in_time(times, np.arange(rows), None, 5, rng)
    held = split.validates.any(axis=0) | np.isin(np.arange(rows), split.held_out.rows)
    assert (split.trains == ~held).all()
    assert held.sum() == rows / 7
    assert times.values[held].min() >= times.values[~held].max()
    assert split.validates[:, split.held_out.rows].any() == (rows < 10_000)


def test_groups_stay_whole_and_every_class_is_trained_on():
    groups, labels = np.arange(300) // 3, np.r_[np.arange(299) % 2, 2]
    times = Times(np.arange(300.0), False, None)
    (trains,) = partition_in_time(times, groups, labels, 1, np.random.default_rng(0)).trains
    assert not set(groups[trains]) & set(groups[~trains])
    assert trains[:250].all()
    assert set(labels[trains]) == {0, 1, 2}


def test_a_name_and_an_array_give_the_same_order():
    X, y, days = sales()
    y[3] = np.nan
    named, given = (prepared(X, y, time=time).times.values for time in ("day", days))
    np.testing.assert_array_equal((named - named[0]) / 86_400, given - given[0])


def test_time_is_suggested_only_where_a_date_orders_the_rows():
    X, y, _ = sales()
    assert "in the order of 'day'" in " ".join(prepared(X, y).notes)
    shuffled = X.sample(frac=1, random_state=0)
    assert not prepared(shuffled, y.loc[shuffled.index]).notes
    assert not prepared(X, y, time="day").notes
    panel = prepared(X, y, time="day", groups=np.arange(len(X)) % 50)
    assert "not among the latest" in " ".join(panel.notes)


@pytest.mark.parametrize(
    ("time", "words"),
    [
        ("days", "Did you mean 'day'"),
        (np.r_[np.arange(698.0), np.nan, np.nan], "has 2 gaps"),
        (["2024-01-01"] * 699 + [None], "has 1 gap, first in"),
        (["soon"] * 700, "not a date"),
        (np.arange(5), "time has 5"),
        (np.ones(700), "none is later"),
    ],
)
def test_bad_times_are_refused(time, words):
    with pytest.raises(InputError, match=words):
        prepared(*sales()[:2], time=time)


@pytest.mark.slow
def test_intervals_follow_the_latest_rows_and_a_checkpoint_knows_its_times(tmp_path):
    X, y, days = sales(2000)
    X, past = X[["price"]], days < 345
    config = dubito.Config(epochs=5, learning_rate=0.02)
    model = dubito.Regressor(effort="quick", config=config, random_state=0)

    def coverage(**options):
        model.fit(X[past], y[past], **options)
        return y[~past].between(*model.predict_interval(X[~past]).T).mean()

    assert coverage() < 0.7
    model.set_params(checkpoint_dir=tmp_path)
    assert coverage(time=days[past]) > 0.8
    with pytest.raises(InputError, match="data"):
        coverage()
