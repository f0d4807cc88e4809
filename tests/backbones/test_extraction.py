import os
import tempfile
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from dubito import Classifier
from dubito.config import FitOptions
from dubito.data.features import Backbone
from dubito.data.pictures import pixel_statistics
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.fit import extraction, run
from dubito.fit.extraction import Extraction


@pytest.fixture
def runs(monkeypatch):
    """Grows by one for each image that goes through a backbone."""
    runs, features = [], Backbone.features
    monkeypatch.setattr(Backbone, "features", lambda *given: runs.append(1) or features(*given))
    return runs


@pytest.fixture
def prepare(backbone, notes):
    def prepare(X, y, source=backbone, groups=None, **options):
        extractor = Extraction(source, FitOptions(**options), notes, started=0.0)
        return TrainingSet.prepare(X, y, target_type=Labels, extractor=extractor, groups=groups)

    return prepare


@pytest.fixture
def set_clock(monkeypatch):
    """Starts a clock on which each image takes that many seconds, and nothing else any."""

    def set_clock(seconds):
        now = [0.0]

        def of_one_image(pixels):
            now[0] += seconds
            return pixel_statistics(pixels)

        monkeypatch.setattr(extraction, "pixel_statistics", of_one_image)
        for module in extraction, run:
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))

    return set_clock


def test_an_image_goes_through_the_backbone_once(prepare, photos, runs, notes):
    X, y = photos(30)
    first = prepare(X[:20], y[:20])
    again = prepare(X[:20], y[:20])
    assert len(runs) == 20
    np.testing.assert_array_equal(again.inputs.numbers, first.inputs.numbers)
    prepare(X, y)
    assert len(runs) == 30
    assert notes[-1] == "The features of 20 images came from the cache."


def test_another_backbone_has_features_of_its_own(prepare, backbone, photos, runs):
    prepare(*photos(12))
    documented = backbone.graph + b"\x32\x01x"  # field 6 of an ONNX model is its doc_string
    prepare(*photos(12), source=Backbone(backbone.name, documented, backbone.framing))
    assert len(runs) == 24


def test_the_cache_can_be_turned_off(prepare, photos, runs, monkeypatch, tmp_path):
    monkeypatch.setenv("DUBITO_CACHE", "off")
    monkeypatch.chdir(tmp_path)
    prepare(*photos(12))
    prepare(*photos(12))
    assert (len(runs), list(tmp_path.iterdir())) == (24, [])


def test_a_checkpoint_keeps_the_features_for_its_owner_alone(
    prepare, photos, runs, monkeypatch, tmp_path
):
    monkeypatch.delenv("DUBITO_CACHE")
    for _ in range(2):
        prepare(*photos(12), checkpoint_dir=tmp_path)
    (database,) = tmp_path.glob("*.sqlite")
    assert len(runs) == 12
    assert os.name == "nt" or not database.stat().st_mode & 0o077


@pytest.mark.parametrize("is_broken", [False, True])
def test_by_default_no_file_outlives_the_extraction(
    prepare, photos, notes, monkeypatch, tmp_path, is_broken
):
    def break_off(stage, done):
        if is_broken and stage == "features" and done > 0.5:
            raise KeyboardInterrupt

    monkeypatch.delenv("DUBITO_CACHE")
    for variable in ("HOME", "USERPROFILE", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    notes.update = break_off
    with pytest.raises(KeyboardInterrupt) if is_broken else nullcontext():
        prepare(*photos(12))
    assert not list(tmp_path.iterdir())


def test_a_damaged_cache_costs_a_note(prepare, photos, cache_folder, notes):
    first = prepare(*photos(12))
    (database,) = cache_folder.iterdir()
    database.write_bytes(b"not a database" * 100)
    np.testing.assert_array_equal(prepare(*photos(12)).inputs.numbers, first.inputs.numbers)
    (note,) = notes
    assert str(database) in note


def test_a_cache_that_cannot_be_made_costs_a_note(prepare, photos, cache_folder, notes):
    cache_folder.write_text("a file in its place")
    assert len(prepare(*photos(12))) == 12
    assert "set DUBITO_CACHE to another folder" in notes[0]


def test_a_time_limit_keeps_a_fair_sample_with_its_own_labels(prepare, photos, set_clock):
    X, y = photos(300)
    y[[7, 250]] = "rare"
    set_clock(1.001)
    data = prepare(X, y, groups=np.arange(300) // 2, time_limit=100)
    assert len(data) == 70
    assert "only 70 of the 300 images" in data.notes[-1]
    labels = data.target.classes[data.targets]
    np.testing.assert_array_equal(labels, y[data.kept])
    assert sorted(np.unique(labels, return_counts=True)[1]) == [2, 22, 23, 23]
    np.testing.assert_array_equal(data.inputs.numbers, data.schema.read(X[data.kept])[0].numbers)
    np.testing.assert_array_equal(data.groups, np.unique(data.kept // 2, return_inverse=True)[1])


def test_no_time_limit_leaves_too_few_images_to_learn_from(prepare, photos, set_clock):
    set_clock(1.001)
    assert len(prepare(*photos(90), time_limit=0.001)) == 32


@pytest.mark.parametrize("seconds_then", [0.001, 50.0])
def test_a_resumed_fit_takes_the_same_images(prepare, photos, set_clock, tmp_path, seconds_then):
    options = {"time_limit": 100, "checkpoint_dir": tmp_path / "stages"}
    set_clock(1.001)
    first = prepare(*photos(120), **options)
    set_clock(seconds_then)
    np.testing.assert_array_equal(prepare(*photos(120), **options).kept, first.kept)


def test_other_images_are_not_held_to_that_count(prepare, photos, set_clock, tmp_path):
    options = {"time_limit": 100, "checkpoint_dir": tmp_path / "stages"}
    set_clock(1.001)
    assert len(prepare(*photos(120), **options)) == 70
    set_clock(0.001)
    assert len(prepare(*photos(150), **options)) == 150


def test_faults_are_found_before_the_backbone_is_loaded(prepare, photos, monkeypatch):
    monkeypatch.delattr(extraction, "load_models")
    X, y = photos(12)
    with pytest.raises(InputError, match=r"--backbone \(backbone\) is for images or text"):
        Classifier(backbone="a/b").fit(X.reshape(12, -1)[:, :5], y)
    with pytest.raises(InputError, match="augment has nothing to vary"):
        prepare(X, y, augment=("flip",))
    with pytest.raises(InputError, match=r"absent\.png"):
        prepare([*X[:11], "absent.png"], y)


def test_a_frozen_backbone_keeps_its_size(backbone, photos, notes):
    extractor, (X, y) = Extraction(backbone, FitOptions(), notes, started=0.0), photos(12)
    prepare = partial(TrainingSet.prepare, X, y, target_type=Labels, extractor=extractor)
    assert prepare(image_size=16).schema.backbone is backbone
    with pytest.raises(InputError, match="frozen at 16 x 16"):
        prepare(image_size=32)


def test_images_that_all_look_the_same_are_refused(prepare, photos):
    X, y = photos(12)
    with pytest.raises(InputError, match="every image the same features"):
        prepare(np.zeros_like(X), y)
