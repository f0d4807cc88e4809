import numpy as np
import pytest
from PIL import Image

from dubito.data.images.framing import Framing
from dubito.data.images.pictures import framed_pixels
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
