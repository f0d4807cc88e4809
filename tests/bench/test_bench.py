import pytest

from dubito.bench import peers
from dubito.bench.datasets import load_split
from dubito.bench.images import HARMLESS_SHIFTS, load_images
from dubito.bench.records import Records
from dubito.bench.tables import TABLES


def test_a_finished_run_is_not_run_again(tmp_path):
    records, calls = Records(tmp_path / "new" / "uci.jsonl"), []

    def measure():
        calls.append(None)
        return {"nll": len(calls), "coverage": 0.9}

    for split in (0, 1, 0):
        records.once(measure, table="yacht", split=split, method="auto")
    assert [row["nll"] for row in records.rows()] == [1, 2]
    assert "| yacht | 1.500 | 2.420 | 1.180 |" in TABLES["uci"](records.frame())


@pytest.mark.parametrize(
    ("name", "sizes"), [("yacht", (277, 31)), ("loan", (491, 123)), ("adult", (32_561, 16_281))]
)
def test_splits_have_their_known_sizes_and_do_not_overlap(data_dir, name, sizes):
    split = load_split(data_dir, name, 0)
    assert (len(split.X_train), len(split.X_test)) == sizes
    assert split.X_train.index.intersection(split.X_test.index).empty


def test_the_linear_peer_beats_the_base_rate(data_dir):
    assert peers.logistic_regression(load_split(data_dir, "heart-cleveland", 0), 0) < 0.5


def test_harmless_shifts_change_images_a_little(data_dir):
    images, labels = load_images(data_dir, "mnist", "test")
    assert labels[:3].tolist() == [7, 2, 1]
    for shift in HARMLESS_SHIFTS.values():
        assert 0 < abs(shift(images[:50]).astype(int) - images[:50]).mean() < 30
