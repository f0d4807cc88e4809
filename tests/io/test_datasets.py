import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dubito import DubitoWarning, InputError, read_images
from dubito.io.datasets import read_dataset

PIXELS = np.random.default_rng(0).integers(256, size=(6, 9, 12), dtype=np.uint8)
LABELS = np.array([3, 1, 4, 1, 5, 9], np.uint8)


def add_images(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9)).save(folder / name)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_subfolders_label_their_images_and_strays_are_passed_over(tmp_path):
    wanted = ["cat/2020/b.JPG", "cat/a.png", "dog/c.bmp", "loose.png"]
    add_images(tmp_path, *wanted, "cat/._a.png", ".cache/d.png", "__MACOSX/e.png", "dog/f.gif")
    for stray in (".DS_Store", "cat/Thumbs.db", "dog/notes.txt"):
        (tmp_path / stray).touch()
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    with pytest.warns(DubitoWarning, match=r"1 of the images.*f\.gif"):
        X, y = read_images(tmp_path)
    assert [Path(path) for path in X] == [tmp_path / name for name in wanted]
    assert y.tolist() == ["cat", "cat", "dog", None]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ([], "no PNG"),
        (["a.png"], "subfolder for each class"),
        (["train/cat/a.png", "test/cat/a.png"], "splits"),
    ],
)
def test_a_folder_without_classes_is_refused(tmp_path, names, words):
    add_images(tmp_path, *names)
    with pytest.raises(InputError, match=words):
        read_images(tmp_path)


@pytest.mark.parametrize("images_packed", [False, True])
@pytest.mark.parametrize("labels_packed", [False, True])
def test_idx_labels_are_found_beside_the_images(tmp_path, images_packed, labels_packed):
    def write(name, array, packed):
        path = tmp_path / (name + ".gz" * packed)
        path.write_bytes(gzip.compress(idx(array)) if packed else idx(array))
        return path

    images = write("t10k-images-idx3-ubyte", PIXELS, images_packed)
    np.testing.assert_array_equal(read_images(images, labelled=False)[0], PIXELS)
    with pytest.raises(InputError, match="no labels beside"):
        read_dataset(images)
    write("t10k-labels-idx1-ubyte", LABELS[:5], labels_packed)
    with pytest.raises(InputError, match="one label for each"):
        read_dataset(images)
    labels = write("t10k-labels-idx1-ubyte", LABELS, labels_packed)
    assert read_images(images)[1].tolist() == LABELS.tolist()
    with pytest.raises(InputError, match="Give the file of images"):
        read_dataset(labels)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (idx(PIXELS)[:10], "cut short"),
        (idx(PIXELS)[:-1], "cut short"),
        (idx(PIXELS) + b"more", "damaged"),
        (struct.pack(">HBB3I", 0, 8, 3, 10**9, 28, 28), "the limit is 64 GB"),
        (gzip.compress(struct.pack(">HBB3I", 0, 8, 3, 10**6, 28, 28), mtime=0), "unpacks to more"),
    ],
    ids=range(5),
)
def test_a_faulty_idx_file_is_refused(tmp_path, content, words):
    (tmp_path / "images").write_bytes(content)
    with pytest.raises(InputError, match=words):
        read_dataset(tmp_path / "images", labelled=False)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS, "labels": LABELS, "masks": 0 * PIXELS, "age": 0 * LABELS},
        {"arr_0": np.asfortranarray(PIXELS), "arr_1": LABELS[:, None], "names": ["a", "b"]},
    ],
)
def test_an_npz_file_gives_its_images_and_labels(tmp_path, save, arrays):
    save(tmp_path / "set.npz", **arrays)
    X, y = read_images(tmp_path / "set.npz")
    np.testing.assert_array_equal(X, PIXELS)
    assert y.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"images": PIXELS, "labels": LABELS.astype(object)}, "unpickling"),
        ({"x_train": PIXELS, "x_test": PIXELS}, "one array of images.*x_train"),
        ({"images": PIXELS}, "no array with one value"),
        ({"images": PIXELS, "age": LABELS, "height": LABELS}, "'age', 'height'"),
    ],
)
def test_a_doubtful_npz_file_is_refused(tmp_path, arrays, words):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(InputError, match=words):
        read_images(tmp_path / "set.npz")


def test_an_npz_file_that_is_cut_short_or_unpacks_too_far_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "set.npz"
    np.savez_compressed(path, images=np.zeros((400, 100, 100), np.uint8))
    monkeypatch.setattr("dubito.io.streams._RATIO_COUNTS_FROM", 1000)
    with pytest.raises(InputError, match="unpacks to more"):
        read_images(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="not a whole"):
        read_images(path)


def test_the_published_files_are_read(data_dir):
    X, y = read_images(data_dir / "mnist/t10k-images-idx3-ubyte.gz")
    assert (X.shape, y[:5].tolist()) == ((10_000, 28, 28), [7, 2, 1, 0, 4])
    X, y = read_images(data_dir / "svhn/test.npz")
    np.testing.assert_array_equal(X, np.load(data_dir / "svhn/test.npz")["images"])
