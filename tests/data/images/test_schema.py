import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from dubito import DubitoWarning
from dubito.data.encoded import EncodedImages
from dubito.data.features import learn_features
from dubito.data.images import ImageSchema, as_images, backbone_advice
from dubito.runtime.file import Codec

PHOTOS = np.array(load_sample_images().images)[:, ::8, ::10]


def test_few_photographs_are_advised_to_use_a_backbone():
    (advice,) = backbone_advice(EncodedImages(PHOTOS, np.arange(300) % 2))
    assert advice.startswith("300 photographs")


def test_many_photographs_tiny_images_and_drawings_are_not():
    drawings = np.where(PHOTOS[..., :1] > 128, 255, 0).astype(np.uint8)
    assert backbone_advice(EncodedImages(PHOTOS, np.arange(20_000) % 2)) == []
    assert backbone_advice(EncodedImages(PHOTOS[:, ::4, ::4])) == []
    assert backbone_advice(EncodedImages(drawings)) == []


def learn(X):
    return ImageSchema.learn(as_images(X), None)


def sensor(bits):
    """Images that use every value of so many bits."""
    return np.linspace(0, 2**bits - 1, 4 * 32 * 32).round().astype(np.uint16).reshape(4, 32, 32)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", ["png", "tif", None])
def test_the_scale_of_16_bits_comes_from_the_training_set(tmp_path, bits, suffix):
    X = sensor(bits)
    if suffix:
        X = [tmp_path / f"{number}.{suffix}" for number in range(4)]
        for path, values in zip(X, sensor(bits), strict=True):
            Image.fromarray(values).save(path)
    learned = learn(X)
    expected = sensor(bits) / (2**bits - 1) * 255
    np.testing.assert_allclose(learned.inputs.load()[..., 0], expected, atol=0.501)
    darkest = Codec().decode(Codec().encode(learned.schema)).read(X[:1])[0]
    np.testing.assert_array_equal(darkest.load(), learned.inputs.load()[:1])


def test_values_above_the_white_of_training_are_named():
    schema = learn(sensor(12)).schema
    with pytest.warns(DubitoWarning, match="above 4,095"):
        assert schema.read(sensor(16)[1:])[0].load().min() == 255


def test_a_model_that_names_no_white_has_that_of_16_bits():
    assert ImageSchema(32, 32, 1).read(sensor(12))[0].load().max() == 16


def test_a_backbone_sees_the_same_scale_in_training_and_later():
    framing = SimpleNamespace(channels=1, shape=(32, 32, 1), applied_to=lambda image: image)
    backbone = SimpleNamespace(framing=framing, shape=framing.shape, features=np.ravel)

    def extractor(images, *_):
        pixels = np.stack([*images.framed(framing)])
        return backbone, pixels.reshape(4, -1), np.zeros((4, 1))

    learned, _ = learn_features(as_images(sensor(12)), None, extractor, np.arange(4), None)
    assert learned.schema.centre.mean() == pytest.approx(127.5, abs=0.5)
    later = learned.schema.read(sensor(12)[:1])[0]
    np.testing.assert_array_equal(later.numbers, learned.inputs.numbers[:1])


def test_12_bits_in_a_colour_file_are_not_darkened_in_silence(tmp_path):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    lines = b"".join(b"\0" + line.repeat(3).astype(">u2").tobytes() for line in sensor(12)[3])
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 32, 32, 16, 2, 0, 0, 0))
    content = header + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + content)
    with pytest.warns(DubitoWarning, match="nearly black"):
        learn([tmp_path / "a.png"])
