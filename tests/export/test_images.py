import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits


@pytest.fixture(scope="module")
def digits():
    bunch = load_digits()
    return (bunch.images[:400, ..., None] * 15).astype(np.uint8), bunch.target[:400]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "dtype"), [("dropout", int), ("dun", float)])
def test_images_get_the_answers_of_assess(fit, digits, served, method, dtype):
    images, labels = digits
    model = fit(images[:300], labels[:300].astype(dtype), method, epochs=1)
    service, fresh = served(model), np.concatenate([images[300:], 255 - images[:20]])
    assert "unfamiliar" in set(service.assert_answers_as(model, fresh).decision)
    service.assert_answers_as(model, fresh[:1])
    assert len(service(fresh[:0])["decision"]) == 0


@pytest.mark.slow
def test_a_backbone_is_inside(fit, digits, served):
    images, labels = digits[0].repeat(3, axis=3), digits[1]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, 2), torch.nn.Flatten())
    model = fit(images[:300], labels[:300], backbone=backbone, image_size=8, calibration="split")
    service = served(model)
    service.assert_answers_as(model, images[300:])
    assert len(service(images[:0])["decision"]) == 0
    assert service.facts["framing"]["height"] == 8
