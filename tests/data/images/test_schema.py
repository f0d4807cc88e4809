import numpy as np
from sklearn.datasets import load_sample_images

from dubito.data.encoded import EncodedImages
from dubito.data.images.schema import backbone_advice

PHOTOS = np.array(load_sample_images().images)[:, ::8, ::10]


def test_few_photographs_are_advised_to_use_a_backbone():
    (advice,) = backbone_advice(EncodedImages(PHOTOS, np.arange(300) % 2))
    assert advice.startswith("300 photographs")


def test_many_photographs_tiny_images_and_drawings_are_not():
    drawings = np.where(PHOTOS[..., :1] > 128, 255, 0).astype(np.uint8)
    assert backbone_advice(EncodedImages(PHOTOS, np.arange(20_000) % 2)) == []
    assert backbone_advice(EncodedImages(PHOTOS[:, ::4, ::4])) == []
    assert backbone_advice(EncodedImages(drawings)) == []
