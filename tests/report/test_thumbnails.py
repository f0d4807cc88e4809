import numpy as np

from dubito.data.encoded import EncodedImages
from dubito.findings.baseline import thumbnail_table
from dubito.report.thumbnails import tiles_shuffled

PIXELS = np.random.default_rng(0).integers(256, size=(5, 16, 24, 3), dtype=np.uint8)


def test_thumbnails_are_block_means():
    means = PIXELS.reshape(5, 8, 2, 8, 3, 3).mean(axis=(2, 4)).reshape(5, -1) / 255
    numbers = thumbnail_table(EncodedImages(PIXELS)).numbers
    np.testing.assert_allclose(numbers, means - means.mean(axis=0), atol=1e-6)


def test_shuffling_moves_whole_tiles():
    def tiles(image):
        return [
            image[y : y + 4, x : x + 6].tobytes() for y in (0, 4, 8, 12) for x in (0, 6, 12, 18)
        ]

    shuffled = tiles_shuffled(EncodedImages(PIXELS), np.random.default_rng(0)).load()
    for before, after in zip(PIXELS, shuffled, strict=True):
        assert tiles(after) != tiles(before)
        assert sorted(tiles(after)) == sorted(tiles(before))
