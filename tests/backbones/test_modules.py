import numpy as np
import pytest
import torch
from torch import nn

from dubito.backbones import graphs, pretrained
from dubito.backbones.pretrained import load_models
from dubito.errors import DubitoWarning, InputError
from dubito.sessions import open_session


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, pixels):
        return self.function(pixels)


def test_the_graph_gives_the_modules_features_for_any_number_of_images(
    backbone, make_module, photos
):
    pixels, _ = photos(5)
    with torch.no_grad():
        maps = make_module().eval()(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
    expected = maps.mean((2, 3)).numpy()
    together = open_session(backbone.graph).run(["features"], {"images": pixels})[0]
    np.testing.assert_allclose(together, expected, atol=1e-5)
    np.testing.assert_allclose(backbone.features(pixels[4]), expected[4], atol=1e-5)


@pytest.mark.slow
def test_the_module_stays_as_it_was_and_gives_the_same_graph_again(
    backbone, make_module, capfd, load_backbone
):
    module, random_state = make_module().double(), torch.get_rng_state()
    assert load_backbone(module, backbone.shape[:2]).digest == backbone.digest
    assert all(part.training for part in module.modules())
    assert all(p.requires_grad and p.dtype == torch.float64 for p in module.parameters())
    assert module[1].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), random_state)
    assert capfd.readouterr() == ("", "")


def test_the_graph_holds_no_path_of_this_machine(backbone):
    assert b".py" not in backbone.graph


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "words"),
    [
        (nn.Linear(5, 2), r"failed on a batch of shape \(2, 3, 8, 8\).*image_size"),
        (Calling(lambda x: {"features": x}), "gave a dict"),
        (Calling(lambda x: x.mean(0)[:1]), r"features of shape \(1, 8\)"),
        (Calling(lambda x: x * torch.nan), "not finite"),
        (Calling(lambda x: x + torch.rand_like(x)), "random operators"),
        (Calling(lambda x: x - x.mean(0)), "differ from PyTorch's"),
        (Calling(lambda x: x if x.sum() > 0 else -x), "cannot be kept as an ONNX graph"),
        (42, "must be the name"),
        ("", "must be the name"),
    ],
)
def test_what_cannot_be_a_backbone_is_refused(module, words, load_backbone):
    with pytest.raises(InputError, match=words):
        load_backbone(module, (8, 8))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_refused_by_name(make_module, load_backbone):
    with pytest.raises(InputError, match="TorchScript"):
        load_backbone(nn.Sequential(torch.jit.script(make_module())))


def test_weights_too_large_for_a_model_file_are_refused_at_once(
    make_module, monkeypatch, load_backbone
):
    monkeypatch.setattr(graphs, "_MOST_BYTES", 1000)
    with pytest.raises(InputError, match="Choose a smaller one"):
        load_backbone(make_module())


def seen_as(module, own, notes, size=None):
    (model,) = load_models(module, np.array([own]), size, notes)
    return model.framing.shape


@pytest.mark.parametrize("own", [(28, 20, 1), (300, 300, 3)])
def test_a_module_keeps_the_images_own_shape(own, notes):
    assert seen_as(nn.Conv2d(own[2], 4, 3), own, notes) == own
    assert seen_as(nn.Conv2d(own[2], 4, 3), own, notes, size=(9, 8)) == (9, 8, own[2])


@pytest.mark.parametrize(
    ("module", "own", "seen", "why"),
    [
        (nn.Conv2d(3, 4, 3), (28, 28, 1), (28, 28, 3), "fails"),
        (nn.Conv2d(1, 4, 3), (28, 28, 3), (28, 28, 1), "fails"),
        (nn.Linear(224, 4), (28, 28, 3), (224, 224, 3), "fails"),
        (nn.Conv2d(3, 4, 3), (3000, 4000, 3), (224, 224, 3), "large"),
    ],
)
def test_any_other_shape_comes_with_a_warning(module, own, seen, why, notes):
    with pytest.warns(DubitoWarning, match="see them as {} x {} x {}.*".format(*seen) + why):
        assert seen_as(module, own, notes) == seen


def test_without_the_extra_the_message_says_how_to_get_it(monkeypatch, load_backbone):
    monkeypatch.setattr(pretrained, "find_spec", lambda package: None)
    with pytest.raises(InputError, match=r"transformers.*pip install 'dubito\[backbone\]'"):
        load_backbone("facebook/dinov2-small")
