import numpy as np
import pytest

from dubito.data.pictures import pixel_statistics, statistic_names


def named(images):
    values = pixel_statistics(np.asarray(images).round().astype(np.uint8))
    assert values.dtype == np.float32
    return dict(zip(statistic_names(np.shape(images)[3]), values.mean(axis=0), strict=True))


@pytest.mark.parametrize("size", [(8, 8), (28, 28), (20, 64), (224, 224)])
def test_grey_white_noise_has_its_known_moments(size):
    noise = np.random.default_rng(0).normal(160, 20, (2**19 // np.prod(size), *size, 1))
    for images in (noise, noise.repeat(3, axis=3)):
        found = named(images)
        assert found["level", False] == pytest.approx(np.log(168 / 103), abs=0.01)
        assert found["contrast", False] == pytest.approx(np.log(20), abs=0.04)
        assert found["left", False] == pytest.approx(np.log(20 * np.sqrt(2)), abs=0.05)
        assert found["roughness", False] == pytest.approx(2 * np.sqrt(2), rel=0.04)
    assert found["level", True] == pytest.approx(0, abs=1e-4)
    assert found["top", True] == pytest.approx(np.log(0.5), abs=1e-4)


@pytest.mark.parametrize(
    ("region", "half"),
    [
        ("top", np.s_[:, :24]),
        ("bottom", np.s_[:, 24:]),
        ("left", np.s_[:, :, :35]),
        ("right", np.s_[:, :, 35:]),
    ],
)
def test_a_blank_half_has_no_detail_and_the_others_keep_theirs(region, half):
    images = np.random.default_rng(0).integers(256, size=(2, 48, 70, 3))
    images[half] = (200, 30, 90)
    flat = {name for (name, _), value in named(images).items() if np.isclose(value, np.log(0.5))}
    assert flat == {region}


def test_black_white_and_pure_colours_give_numbers():
    corners = 255 * np.indices((2, 2, 2), np.uint8).reshape(3, -1).T
    images = np.broadcast_to(corners[:, None, None], (8, 8, 8, 3))
    assert np.isfinite(pixel_statistics(images)).all()
    assert pixel_statistics(images[:0]).shape == (0, len(statistic_names(3)))
