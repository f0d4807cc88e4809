"""Images from files to answers, through the commands and the estimators."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image

import dubito

pytestmark = pytest.mark.slow


def bars(count, seed):
    """Noisy images with a bright bar across the top or the bottom, and its brightness."""
    rng = np.random.default_rng(seed)
    images = rng.integers(40, size=(count, 12, 12), dtype=np.uint8)
    brightness = rng.integers(100, 256, count)
    images[0::2, 2:5], images[1::2, 7:10] = (brightness[i::2, None, None] for i in (0, 1))
    return images, np.resize(["top", "bottom"], count), brightness


def write_folder(folder, count, seed):
    images, labels, brightness = bars(count, seed)
    names = [f"{label}/{number:03}.png" for number, label in enumerate(labels)]
    for image, name in zip(images, names, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name)
    table = {"file": names, "label": labels, "brightness": brightness, "shoot": range(count)}
    pd.DataFrame(table).to_csv(folder / "list.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def photos(folder):
    return write_folder(folder / "photos", 120, seed=0)


@pytest.fixture(scope="module")
def new_photos(folder):
    return write_folder(folder / "new photos", 40, seed=1)


@pytest.fixture(scope="module")
def small(folder):
    (folder / "small.toml").write_text("epochs = 25\nwidths = [0.25]\n")
    return [
        "--method",
        "plain",
        "--effort",
        "quick",
        "--seed",
        0,
        "--config",
        folder / "small.toml",
    ]


@pytest.fixture(scope="module")
def model(run, folder, photos, small):
    options = ["--augment", "shift,noise", "--device", "cpu", *small]
    outcome = run("fit", photos, "-o", folder / "bars.dubito", *options)
    assert outcome.status == 0, outcome.err
    return folder / "bars.dubito"


def test_a_folder_a_table_an_archive_and_python_agree(run, model, new_photos, tmp_path):
    images, labels, _ = bars(40, seed=1)
    np.savez(tmp_path / "new.npz", images)
    of_folder = run("predict", model, new_photos).table()
    of_table = run("predict", model, new_photos / "list.csv").table()
    of_archive = run("predict", model, tmp_path / "new.npz").table()
    assert of_table["prediction"].tolist() == labels.tolist()
    assert of_table["path"][0] == "top/000.png"
    assert of_folder["path"][20] == str(new_photos / "top/000.png")
    assert "path" not in of_archive
    expected = dubito.load(model).predict_proba(images)[:, 1]
    np.testing.assert_allclose(of_table["p_top"], expected, atol=1e-5)
    np.testing.assert_allclose(of_archive["p_top"], expected, atol=1e-5)
    np.testing.assert_allclose(of_folder["p_top"][20:], expected[::2], atol=1e-5)


def test_one_image_of_another_size_and_mode_is_answered_without_torch(model, tmp_path):
    Image.fromarray(bars(2, seed=2)[0][1]).convert("RGB").resize((90, 70)).save(tmp_path / "a.jpg")
    script = (
        "import sys; from dubito.cli import main; main(sys.argv[1:]); "
        "assert not {'torch', 'sklearn', 'matplotlib'} & {*sys.modules}"
    )
    command = [sys.executable, "-c", script, "predict", model, tmp_path / "a.jpg"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.split(",")[0] for line in lines] == ["prediction", "bottom"]


def test_answers_are_written_before_later_images_are_read(run, model, tmp_path, monkeypatch):
    monkeypatch.setattr("dubito.data.encoded._PIXELS_PER_BATCH", 4 * 12 * 12)
    (write_folder(tmp_path, 8, seed=0) / "z.png").write_text("not an image")
    outcome = run("predict", model, tmp_path)
    assert (outcome.status, outcome.out.count("\n")) == (2, 9)
    assert "z.png" in outcome.err


def test_evaluate_takes_foreign_images_without_labels(run, model, new_photos, tmp_path):
    for number, noise in enumerate(np.random.default_rng(0).integers(256, size=(10, 12, 12, 3))):
        Image.fromarray(noise.astype(np.uint8)).save(tmp_path / f"{number}.bmp")
    options = ["--ood", tmp_path, "--json", "--report", tmp_path / "report.html"]
    scores = json.loads(run("evaluate", model, new_photos, *options).out)
    assert (scores["rows"], scores["accuracy"]) == (40, 1)
    assert scores["ood_auroc"] > 0.9
    page = (tmp_path / "report.html").read_text()
    assert "downsampled pixels" in page
    assert "Permutation importance" not in page
    assert "000.png" not in page


def test_show_and_calibrate(run, model, new_photos, tmp_path):
    assert run("calibrate", model, new_photos / "list.csv", "-o", tmp_path / "m.dubito").status == 0
    shown = run("show", tmp_path / "m.dubito").out
    assert "12 x 12, grey" in shown
    assert "Augmentation: shift, noise" in shown
    assert json.loads(run("show", model, "--json").out)["baseline_scores"]["accuracy"] == 1


def test_regression_from_a_table_of_paths(run, photos, new_photos, small, tmp_path):
    options = ["--target", "brightness", "--group", "shoot", "--image-size", "8x10", *small]
    outcome = run("fit", photos / "list.csv", "-o", tmp_path / "m.dubito", *options)
    assert "from 12 x 12 to 8 x 10" in outcome.err
    answers = run("predict", tmp_path / "m.dubito", new_photos / "list.csv").table()
    assert np.corrcoef(answers["prediction"], bars(40, seed=1)[2])[0, 1] > 0.8


def test_many_numbered_labels_are_still_classes(run, small, training_raises, tmp_path):
    training_raises(dubito.TrainingError("The task is chosen by now."))
    np.savez(tmp_path / "set.npz", images=bars(60, seed=0)[0], labels=np.arange(60) % 12)
    outcome = run("fit", tmp_path / "set.npz", "-o", tmp_path / "m.dubito", *small)
    assert "Task: classification" in outcome.err


@pytest.mark.filterwarnings("ignore::dubito.DubitoWarning")
def test_the_estimator_keeps_its_parameters_and_reports_its_outliers(photos, tmp_path):
    X, y = dubito.read_images(photos)
    config = dubito.Config(epochs=1, widths=[0.25])
    fitted = dubito.Classifier(
        effort="quick", image_size=(8, 10), augment=("shift",), config=config, random_state=0
    ).fit(X, y)
    fitted.save(tmp_path / "m.dubito")
    for copy in (dubito.load(tmp_path / "m.dubito"), pickle.loads(pickle.dumps(fitted))):
        assert copy.get_params() == fitted.get_params()
        assert copy.image_shape_ == (8, 10, 1)
        assert copy.assess(X[5:9]).equals(fitted.assess(X[5:9]))
    assert fitted.assess(X[5:9]).index.tolist() == [5, 6, 7, 8]
    fitted.report(tmp_path / "report.html", X, y)
    assert re.search('base64,[^"]+" alt="A made-up outlier', (tmp_path / "report.html").read_text())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--ignore", "a"], "for tables"),
        (["--separator", ";"], "--separator is for tables"),
        (["--image-size", "big"], "HEIGHTxWIDTH"),
        (["--image-size", "5000"], "8 to 1024"),
        (["--augment", "spin"], "spin"),
        (["--target", "age"], "'label'"),
    ],
)
def test_fit_refuses_what_does_not_apply(run, photos, tmp_path, options, words):
    run("fit", photos, "-o", tmp_path / "m.dubito", *options).assert_refused(words)


def test_tables_and_images_are_not_mistaken_for_each_other(run, model, classifier, photos, loans):
    run("predict", model, loans).assert_refused("is for images")
    run("predict", classifier, photos).assert_refused("is for a table")
    fit = ["fit", loans, "-o", photos / "m.dubito"]
    run(*fit, "--target", "status", "--image-size", 32).assert_refused("is for images")
    run(*fit).assert_refused("--target", "'status'")


def test_a_list_of_paths_needs_no_header(run, model, new_photos):
    (new_photos / "bare.txt").write_text("top/000.png\nbottom/001.png\n")
    answers = run("predict", model, new_photos / "bare.txt", "--no-header").table()
    assert answers["prediction"].tolist() == ["top", "bottom"]
    run("predict", model, new_photos / "bare.txt").assert_refused("--no-header")


def test_a_mistyped_path_of_known_bad_images_is_refused_before_the_data_is_read(run, tmp_path):
    refusal = run("fit", tmp_path / "unread", "-o", tmp_path / "m", "--unfamiliar", tmp_path / "x")
    refusal.assert_refused("path after --unfamiliar")


def test_known_bad_images_are_caught_explained_exported_and_shown(run, photos, small, tmp_path):
    def scratched(count, seed):
        images = bars(count, seed)[0]
        images[:, 10, 2:10] += 45
        return images

    np.savez(tmp_path / "bad.npz", images=scratched(30, seed=2))
    model, page = tmp_path / "m.dubito", tmp_path / "page.html"
    asked = [
        "--false-alarm",
        0.1,
        "--unfamiliar",
        tmp_path / "bad.npz",
        "--report",
        page,
        "--contact-sheet",
    ]
    fitted = run("fit", photos, "-o", model, *small, *asked)
    assert re.search(r"caught \d+% of the 30 unfamiliar examples", fitted.err), fitted.err
    estimator, new = dubito.load(model), scratched(40, seed=3)
    assert f"Held-out scores, on {estimator._model.held_out_rows} rows" in fitted.err
    assert estimator.classes_.tolist() == ["bottom", "top"]
    answers = estimator.assess(new, reasons=True)
    assert answers["reason"].str.contains("resembles the examples").mean() > 0.7
    estimator.export_onnx(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (scores,) = session.run(["novelty_score"], {"images": new[..., None]})
    np.testing.assert_allclose(scores, answers["novelty_score"], rtol=1e-3, atol=1e-3)
    assert len(re.findall(r'alt="\d{3}\.png"', page.read_text())) >= 16


@pytest.mark.filterwarnings("ignore:1 of the 40 rows have no target")
def test_a_contact_sheet_shows_the_right_images(run, model, photos, tmp_path):
    estimator, page = dubito.load(model), tmp_path / "page.html"
    images, labels, _ = bars(40, seed=5)
    labels = labels.astype(object)
    images[7], labels[7], labels[1], labels[10] = (
        255,
        estimator.predict(255 + 0 * images)[0],
        None,
        "bottom",
    )
    estimator.report(page, images, labels, contact_sheet=True)
    _, strange, wrong = re.split("The most unfamiliar|The most confidently wrong", page.read_text())
    assert re.findall(r'alt="image (\d+)"', strange)[0] == "8"
    assert re.findall(r'alt="image (\d+)"', wrong) == ["11"]
    assert "bottom, taken for top" in wrong
    run("evaluate", model, photos, "--contact-sheet").assert_refused("--report")
