import json
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dubito.data.pictures import Framing, Shape, framed_pixels, pixels_of
from dubito.errors import InputError


def test_the_middle_is_kept_in_proportion():
    pixels = np.random.default_rng(0).integers(256, size=(10, 30, 3), dtype=np.uint8)
    np.testing.assert_array_equal(framed_pixels(pixels, Framing(8, 8, 10)), pixels[1:9, 11:19])


@pytest.mark.parametrize(("mode", "size"), [("L", (5, 9)), ("RGBA", (1, 100_000)), ("P", (70, 3))])
def test_any_image_comes_out_in_colour_and_in_the_frame(mode, size):
    assert framed_pixels(Image.new(mode, size), Framing(24, 32, 40)).shape == (24, 32, 3)


def test_another_size_keeps_the_share_that_is_cropped():
    assert Framing(224, 224, 256).scaled_to(112, 112) == Framing(112, 112, 128)
    assert Framing(32, 32, (32, 32)).scaled_to(16, 48) == Framing(16, 48, (16, 48))


@pytest.mark.parametrize("sizes", [(32, 32, 16), (0, 8, 8), (8, 8, 100_000)])
def test_a_frame_that_cannot_be_cut_is_refused(sizes):
    with pytest.raises(InputError, match="cannot be resized"):
        Framing(*sizes)


def test_without_a_backbone_the_conversion_is_pillows_bicubic():
    pixels = np.random.default_rng(0).integers(256, size=(51, 34, 3), dtype=np.uint8)
    theirs = Image.fromarray(pixels).convert("L").resize((20, 16), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(pixels_of(pixels, Shape(16, 20, 1))[..., 0], theirs)


@pytest.mark.parametrize("size", [(51, 34), (33, 80), (7, 200), (24, 24)])
@pytest.mark.parametrize("framing", [Framing(21, 24, 27), Framing(20, 15, (23, 18), 2, channels=1)])
def test_the_manuals_conversion_is_ours_to_the_pixel(size, framing):
    manual = (Path(__file__).parents[3] / "docs/deployment.md").read_text(encoding="utf-8")
    names = {"np": np}
    exec(re.search(r"def framed\([^`]*", manual, re.DOTALL)[0], names)
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    theirs = names["framed"](Image.fromarray(pixels), **json.loads(json.dumps(asdict(framing))))
    np.testing.assert_array_equal(theirs, framed_pixels(pixels, framing))
