import io
import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone

import dubito
from dubito import job
from dubito.cli import main
from dubito.runtime.archive import write_archive

SHORT = {"effort": "quick", "config": dubito.Config(epochs=10), "random_state": 0}


@pytest.fixture(scope="module")
def model(backbone, photos):
    return dubito.Classifier(backbone=backbone, **SHORT).fit(*photos(120), calibration="split")


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("backbone") / "colours.dubito"
    model.save(path)
    return path


def test_a_searched_head_learns_from_images_of_any_size(model, photos):
    assert model.score(*photos(60, seed=1, side=40)) > 0.95
    assert model.image_shape_ == (16, 16, 3)
    assert {"student", "teacher"} <= set(model.search_results_["role"])


def test_a_colour_never_seen_is_unfamiliar_and_few_others_are(model, photos):
    ordinary, _ = photos(150, seed=1)
    yellow = np.maximum(ordinary[0::3], ordinary[1::3])
    assert (model.assess(ordinary)["decision"] == "unfamiliar").mean() < 0.15
    answers = model.assess(yellow)
    assert (answers["decision"] == "unfamiliar").mean() > 0.9
    assert set(answers["novelty_columns"]) == {()}


def test_half_a_frame_is_unfamiliar_though_its_colour_is_right(model, photos):
    X, _ = photos(30, seed=1)
    X[:, :, 8:] = X.mean(axis=(1, 2), keepdims=True)
    assert (model.assess(X)["decision"] == "unfamiliar").all()


def test_an_image_gets_one_answer_in_any_batch_and_after_a_reload(model, file, photos):
    X, _ = photos(9, seed=2)
    expected = model.assess(X)
    pd.testing.assert_frame_equal(dubito.load(file).assess(X), expected)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(model)).assess(X), expected)
    np.testing.assert_allclose(model.predict_proba(X[4:5]), model.predict_proba(X)[4:5], atol=1e-9)
    assert model.predict_proba(X[:0]).shape == (0, 3)


def test_the_export_holds_the_backbone(model, photos, tmp_path):
    X, _ = photos(5, seed=2)
    model.export_onnx(tmp_path / "colours.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "colours.onnx")
    probabilities, novelty = session.run(["probabilities", "novelty_score"], {"images": X})
    np.testing.assert_allclose(probabilities, model.predict_proba(X), atol=1e-4)
    np.testing.assert_allclose(novelty, model.assess(X)["novelty_score"], atol=1e-2)


@pytest.mark.slow
def test_prediction_needs_neither_torch_nor_transformers(file, photos, tmp_path, cache_folder):
    X, y = photos(3, seed=3)
    np.savez(tmp_path / "new.npz", images=X)
    script = (
        "import sys; from dubito.cli import main; "
        "sys.modules.update(dict.fromkeys(['torch', 'transformers', 'huggingface_hub'])); "
        "sys.exit(main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", script, "predict", file, tmp_path / "new.npz"]
    answers = pd.read_csv(io.BytesIO(subprocess.check_output(command)))
    assert answers["prediction"].tolist() == y.tolist()
    assert not cache_folder.exists()


@pytest.mark.slow
def test_a_loaded_model_fits_again_on_the_backbone_in_its_file(model, file, photos):
    again = clone(dubito.load(file)).fit(*photos(120), calibration="split")
    X, _ = photos(9, seed=2)
    np.testing.assert_array_equal(again.predict_proba(X), model.predict_proba(X))


def test_a_file_without_its_backbone_is_refused(file, tmp_path):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("manifest.json"))
    del members["backbone.onnx"], members["SHA256SUMS"]
    write_archive(tmp_path / "bare.dubito", manifest, members)
    with pytest.raises(dubito.InputError, match="whether it has a backbone"):
        dubito.load(tmp_path / "bare.dubito")


@pytest.mark.slow
def test_a_regressor_takes_a_backbone(backbone, photos):
    X, _ = photos(200)
    redness = X[..., 0].mean(axis=(1, 2))
    model = dubito.Regressor(backbone=backbone, **SHORT).fit(
        X[:150], redness[:150], calibration="split"
    )
    assert model.score(X[150:], redness[150:]) > 0.95


def test_a_latency_that_the_backbone_alone_exceeds_is_refused(backbone, photos):
    with pytest.raises(dubito.InputError, match=r"Sequential, alone takes .* Allow"):
        dubito.Classifier(backbone=backbone, max_latency_ms=1e-6).fit(*photos(30))


@pytest.mark.slow
def test_a_time_limit_that_is_over_at_once_still_gives_a_good_model(backbone, photos):
    model = dubito.Classifier(backbone=backbone, time_limit=1e-3, random_state=0).fit(
        *photos(90), calibration="split"
    )
    assert model.score(*photos(60, seed=1)) > 0.9


def test_a_device_that_is_absent_is_refused_before_the_features(backbone, photos, cache_folder):
    with pytest.raises(dubito.InputError, match="CUDA devices"):
        dubito.Classifier(backbone=backbone, device="cuda:99").fit(*photos(30))
    assert not cache_folder.exists()


def test_a_folder_is_not_remembered_by_its_path(tmp_path):
    assert job._hub_name(str(tmp_path)) is None


@pytest.fixture
def fit_folder(photos, tmp_path, capsys):
    """Runs `dubito fit` on a folder of photographs, and gives what it said."""

    def fit_folder(*flags):
        for number, (pixels, label) in enumerate(zip(*photos(60, side=32), strict=True)):
            (tmp_path / "photos" / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / "photos" / label / f"{number}.png")
        (tmp_path / "short.toml").write_text("epochs = 2")
        given = [tmp_path / "photos", "-o", tmp_path / "model.dubito", "--method", "plain", *flags]
        assert main(["fit", *map(str, given), "--config", str(tmp_path / "short.toml")]) == 0
        return capsys.readouterr().err

    return fit_folder


@pytest.mark.slow
def test_the_command_takes_a_name(fit_folder, backbone, monkeypatch, tmp_path):
    monkeypatch.setattr("dubito.fit.extraction.Extraction._chosen", lambda *_: backbone)
    said = fit_folder("--backbone", "a/b", "--report", tmp_path / "report.html")
    assert "as 12 features of Sequential" in said
    assert "from scratch" not in said
    assert "Sequential" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert dubito.load(tmp_path / "model.dubito").backbone == "a/b"


@pytest.mark.slow
def test_few_photographs_fitted_from_scratch_bring_the_suggestion(fit_folder):
    assert "add --backbone facebook/dinov2-small" in fit_folder()
