import numpy as np
import pandas as pd
import polars as pl
import pytest
from PIL import Image

from dubito.data.images import ImageSchema
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import DubitoWarning, InputError

PIXELS = np.random.default_rng(0).integers(256, size=(10, 9, 12, 3), dtype=np.uint8)
LABELS = np.arange(10) % 2


def prepare(X, y=LABELS, **options):
    return TrainingSet.prepare(X, y, target_type=Labels, **options)


@pytest.fixture
def paths(tmp_path):
    for number, image in enumerate(PIXELS):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    return [tmp_path / f"{number}.png" for number in range(len(PIXELS))]


FORMS = {
    "array": lambda _: PIXELS,
    "floats": lambda _: PIXELS / 255,
    "arrays": lambda _: list(PIXELS),
    "lists": lambda _: PIXELS.tolist(),
    "Pillow": lambda _: [Image.fromarray(image) for image in PIXELS],
    "paths": lambda paths: paths,
    "array of text": lambda paths: np.array(paths, dtype=str),
    "series": lambda paths: pd.Series(map(str, paths)),
    "Polars series": lambda paths: pl.Series(map(str, paths)),
    "table": lambda paths: pd.DataFrame({"age": range(10), "file": paths}),
    "Polars table": lambda paths: pl.DataFrame({"file": map(str, paths)}),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.filterwarnings("ignore:The model sees only the images")
def test_every_form_gives_the_same_pixels(paths, form):
    X = FORMS[form](paths)
    np.testing.assert_array_equal(prepare(X).inputs.load(), PIXELS)
    np.testing.assert_array_equal(ImageSchema(9, 12, 3).read(X)[0].load(), PIXELS)


def test_taking_copies_no_pixel_and_loading_does():
    part = prepare(PIXELS).inputs.take(slice(2, None)).take(LABELS[2:] == 1).take(np.array([2, 0]))
    assert np.shares_memory(part.pixels, PIXELS)
    np.testing.assert_array_equal(part.load(), PIXELS[[7, 3]])
    assert not np.shares_memory(part.load(), PIXELS)


def test_identical_images_share_a_group_and_unlabelled_ones_are_not_read(paths, tmp_path):
    data = prepare([*paths, paths[3], tmp_path / "absent.png"], [*LABELS, 1, None])
    assert data.groups.tolist() == [*range(10), 3]
    assert data.repeated_rows == 1


@pytest.mark.parametrize(
    ("sizes", "asked", "expected"),
    [
        ([(64, 20)], None, (64, 20)),
        ([(300, 400)], None, (48, 64)),
        ([(20, 30), (20, 30), (500, 10)], None, (20, 30)),
        ([(5, 6)], None, (8, 8)),
        ([(20, 30)], 100, (100, 100)),
        ([(20, 30)], (10, 16), (10, 16)),
    ],
)
def test_the_size_is_kept_or_chosen_and_said(sizes, asked, expected):
    images = [np.full(sizes[i % len(sizes)], i, np.uint8) for i in range(10)]
    data = prepare(images, image_size=asked)
    assert data.inputs.shape == (*expected, 1)
    assert data.inputs.load().mean(axis=(1, 2, 3)).tolist() == list(range(10))
    assert any("to {} x {}".format(*expected) in n for n in data.notes) == (sizes != [expected])


def test_a_large_set_is_mapped_from_a_file_that_leaves_no_trace(paths, tmp_path, monkeypatch):
    (cache := tmp_path / "cache").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(cache))
    monkeypatch.setattr("dubito.arrays.MOST_IN_MEMORY", 1000)
    inputs = prepare(paths).inputs
    assert isinstance(inputs.pixels, np.memmap)
    np.testing.assert_array_equal(inputs.load(), PIXELS)
    assert inputs.load().flags.writeable
    assert not list(cache.iterdir())


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: path.write_text("<html>"), "not a PNG"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "damaged"),
    ],
)
def test_an_unreadable_image_is_named(paths, spoil, words):
    spoil(paths[4])
    with pytest.raises(InputError, match=rf"4\.png.*{words}"):
        prepare(paths)


def test_file_names_beside_other_inputs_may_be_mere_ids(paths):
    table = pd.DataFrame({"file": paths, "age": np.arange(10.0) ** 2})
    with pytest.warns(DubitoWarning, match="not 'age'"):
        prepare(table)
    assert prepare(table, column_types={"file": "ignore"}).schema.kind == "table"
    with pytest.warns(DubitoWarning, match="Left out of the model: 'file'"):
        assert prepare(table.assign(file=[path.name for path in paths])).schema.kind == "table"
    with pytest.raises(InputError, match="'file', 'mask' all hold paths"):
        prepare(table.assign(mask=paths))
    with pytest.raises(InputError, match="for tables"):
        prepare(table, column_types={"age": "number"})


@pytest.mark.parametrize(
    ("X", "options", "words"),
    [
        (PIXELS, {"column_types": {"a": "ignore"}}, "for tables"),
        (PIXELS[:, 0, 0], {"image_size": 16}, "for images"),
        (PIXELS, {"image_size": 2}, "8 to 1024"),
        (PIXELS, {"image_size": "32"}, "image_size must be"),
        (PIXELS.transpose(0, 3, 1, 2), {}, "channels first"),
        (PIXELS[0], {}, r"X\[None\]"),
        ([*PIXELS[:9], None], {}, "Image 10 is missing"),
        (".", {}, "read_images"),
    ],
)
def test_what_does_not_apply_is_refused(X, options, words):
    with pytest.raises(InputError, match=words):
        prepare(X, **options)


def test_each_schema_refuses_the_other_kind(paths):
    table = PIXELS[:, 0, 0] * 1.0
    for images in (PIXELS, paths, paths[0]):
        with pytest.raises(InputError, match="is for a table"):
            prepare(table).schema.read(images)
    with pytest.raises(InputError, match="is for images"):
        prepare(PIXELS).schema.read(table)
