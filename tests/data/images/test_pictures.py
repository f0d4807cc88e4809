import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from dubito.data.pictures import Shape, pixels_of, shape_of
from dubito.errors import InputError

COLOUR = np.random.default_rng(0).integers(256, size=(10, 14, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]


def read(picture):
    return pixels_of(picture, shape_of(picture)).squeeze()


@pytest.mark.parametrize("suffix", ["png", "webp", "bmp", "tif"])
def test_lossless_files_give_their_pixels(tmp_path, suffix):
    Image.fromarray(COLOUR).save(tmp_path / f"a.{suffix}", lossless=True)
    np.testing.assert_array_equal(read(tmp_path / f"a.{suffix}"), COLOUR)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_large_jpeg_keeps_its_layout(tmp_path, mode):
    halves = np.zeros((600, 800, 3), np.uint8)
    halves[:, :400, 0] = halves[:, 400:, 2] = 200
    Image.fromarray(halves).convert(mode).save(tmp_path / "a.jpg")
    small = pixels_of(tmp_path / "a.jpg", Shape(8, 8, 3))
    np.testing.assert_allclose(small[4, [0, 7]], [[200, 0, 0], [0, 0, 200]], atol=4)


@pytest.mark.parametrize(
    ("values", "suffix"),
    [
        (GREY.astype(np.uint16) * 257, "png"),
        (GREY.astype(np.uint16) * 257, "tif"),
        (GREY.astype(np.int32) * 257, "tif"),
        (GREY.astype(np.float32) / 255, "tif"),
    ],
)
def test_deep_files_are_scaled_and_not_clipped(tmp_path, values, suffix):
    Image.fromarray(values).save(tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(read(tmp_path / f"a.{suffix}"), GREY)


@pytest.mark.parametrize("stored", [255 - GREY, (255 - GREY).astype(np.uint16) * 257])
def test_a_tiff_whose_zero_is_white(tmp_path, stored):
    Image.fromarray(stored).save(path := tmp_path / "a.tif")
    black_is_zero, white_is_zero = (struct.pack("<HHII", 262, 3, 1, value) for value in (1, 0))
    path.write_bytes(path.read_bytes().replace(black_is_zero, white_is_zero))
    np.testing.assert_array_equal(read(path), GREY)


@pytest.mark.parametrize(
    ("palette", "expected"), [([9, 9, 9, 70, 70, 70], 70), ([9, 9, 9, 70, 0, 5], [70, 0, 5])]
)
def test_a_palette_is_looked_up_and_may_be_grey(tmp_path, palette, expected):
    image = Image.new("P", (9, 9), 1)
    image.putpalette(palette)
    image.save(tmp_path / "a.png")
    assert read(tmp_path / "a.png")[0, 0].tolist() == expected


@pytest.mark.parametrize("channels", [2, 4])
def test_transparency_is_laid_on_white(tmp_path, channels):
    ink = np.zeros((9, 9, channels), np.uint8)
    ink[0, :3, -1] = [255, 51, 0]
    Image.fromarray(ink).save(tmp_path / "a.png")
    for picture in (ink, tmp_path / "a.png"):
        assert pixels_of(picture, Shape(9, 9, 1))[0, :3, 0].tolist() == [0, 204, 255]


@pytest.mark.parametrize("suffix", ["png", "webp", "tif", "jpg"])
def test_a_photo_taken_sideways_is_turned_upright(tmp_path, suffix):
    upright = np.repeat(np.arange(0, 240, 15, dtype=np.uint8)[:, None], 8, axis=1)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be shown turned clockwise
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(np.rot90(upright)).save(path, exif=exif, lossless=True)
    assert shape_of(path)[:2] == (16, 8)
    np.testing.assert_allclose(pixels_of(path, Shape(16, 8, 1))[..., 0], upright, atol=4)


@pytest.mark.parametrize(
    "array", [GREY / 255, GREY.astype(np.int64), GREY.astype(">u2") * 257, GREY[..., None]]
)
def test_arrays_of_every_type_agree(array):
    np.testing.assert_array_equal(read(array), GREY)


def test_grey_and_colour_convert_both_ways():
    np.testing.assert_array_equal(pixels_of(GREY, Shape(10, 14, 3)), np.dstack([GREY] * 3))
    luma = COLOUR @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(pixels_of(COLOUR, Shape(10, 14, 1))[..., 0], luma, atol=0.51)


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (GREY * 1.0, "must lie in 0 to 1"),
        (GREY / 255 - 0.5, "not standardised"),
        (np.full((9, 9), np.nan), "nan"),
        (GREY.astype(int) + 200, "0 to 255"),
        (GREY.astype(str), "type"),
        (COLOUR.transpose(2, 0, 1), "channels first"),
        (np.zeros((9, 9, 9), np.uint8), "at most 4 channels"),
    ],
)
def test_an_array_that_is_no_image_is_refused(array, words):
    with pytest.raises(InputError, match=words):
        read(array)


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [9_000, 10_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    path = tmp_path / "a.png"
    Image.new("L", (1, 1)).save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match="80,000,000 pixels"):
        shape_of(path)


def test_a_lab_tiff_can_be_read_as_grey(tmp_path):
    Image.new("RGB", (8, 8), (120, 120, 120)).convert("LAB").save(tmp_path / "lab.tif")
    np.testing.assert_allclose(pixels_of(tmp_path / "lab.tif", Shape(8, 8, 1)), 120, atol=2)
