import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub.utils import are_progress_bars_disabled
from PIL import Image
from sklearn.datasets import load_sample_images

from dubito.backbones.pretrained import AUTO, load_models
from dubito.errors import DubitoWarning, InputError

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")
errors = pytest.importorskip("huggingface_hub.errors")
hub = pytest.importorskip("dubito.backbones.hub")

REAL = "microsoft/resnet-50"
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY_VISION = TINY | {"intermediate_size": 16, "image_size": 32, "patch_size": 8}
VIT = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}


@pytest.fixture(scope="module")
def photo():
    return Image.fromarray(load_sample_images().images[0])


def saved(folder, model, processor):
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def prepared(folder, photo):
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return processor(images=photo, return_tensors="pt")["pixel_values"]


def features_before_freezing(folder, photo):
    pretrained = hub.from_hub(str(folder))
    return pretrained.features(np.asarray(pretrained.framing.applied_to(photo))[None])[0]


@pytest.fixture(scope="module")
def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**TINY_VISION)).eval()


@pytest.fixture(scope="module")
def vit_folder(vit, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("models") / "tiny-vit", vit, VIT)


@pytest.fixture
def folder(vit_folder, tmp_path):
    return shutil.copytree(vit_folder, tmp_path / "copy")


@torch.no_grad()
def test_a_classifiers_folder_gives_the_features_that_it_classified_by(vit, vit_folder, photo):
    expected = vit.vit(prepared(vit_folder, photo)).last_hidden_state[0, 0]
    np.testing.assert_allclose(features_before_freezing(vit_folder, photo), expected, atol=1e-4)
    assert hub.from_hub(str(vit_folder)).name == "tiny-vit"


@torch.no_grad()
def test_of_a_model_for_images_and_text_the_vision_half_is_taken(tmp_path, photo):
    text = TINY | {"intermediate_size": 16, "vocab_size": 8}
    config = transformers.CLIPConfig(text_config=text, vision_config=TINY_VISION)
    clip = transformers.CLIPModel(config).eval()
    processor = {"image_processor_type": "CLIPImageProcessor", "size": 40, "crop_size": 32}
    folder = saved(tmp_path, clip, processor)
    expected = clip.vision_model(prepared(folder, photo)).pooler_output[0]
    np.testing.assert_allclose(features_before_freezing(folder, photo), expected, atol=1e-4)


@torch.no_grad()
def test_a_real_model_gives_what_transformers_gives(photo):
    try:
        folder = hub._download(REAL)
    except InputError as error:
        pytest.skip(str(error))
    pretrained = hub.from_hub(REAL)
    (features,) = pretrained.features(np.asarray(pretrained.framing.applied_to(photo))[None])
    model = transformers.AutoModel.from_pretrained(folder)
    expected = model(prepared(folder, photo)).pooler_output.flatten()
    np.testing.assert_allclose(features, expected, atol=1e-3)
    assert (pretrained.name, pretrained.framing.shape) == (REAL, (224, 224, 3))


def test_preparation_that_cannot_be_reproduced_is_refused(folder):
    swaps_channels = {"image_processor_type": "MobileViTImageProcessor", "size": 288}
    (folder / "preprocessor_config.json").write_text(json.dumps(swaps_channels))
    with pytest.raises(InputError, match="cannot reproduce"):
        hub.from_hub(str(folder))


def test_a_models_own_code_is_not_run(folder, load_backbone):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="code of its own"):
        load_backbone(folder)
    assert not (folder / "ran").exists()


def test_pickled_weights_are_not_opened(vit, folder, load_backbone):
    (folder / "model.safetensors").unlink()
    torch.save(vit.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled weights"):
        load_backbone(folder)


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "Cannot read"),
        ("config.json", json.dumps({"model_type": "dinov2"} | TINY_VISION), "no weights for"),
        ("preprocessor_config.json", None, "Save its image processor"),
        ("model.safetensors", "cut short", "Cannot load the backbone"),
    ],
)
def test_a_faulty_folder_is_refused(folder, file, content, words, load_backbone):
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_text(content)
    with pytest.raises(InputError, match=words):
        load_backbone(folder)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (errors.RepositoryNotFoundError, "Check the spelling"),
        (errors.GatedRepoError, "Accept its terms"),
        (errors.RevisionNotFoundError, "has no revision"),
        (ConnectionError, "hf download some/model --local-dir"),
    ],
)
def test_a_name_that_cannot_be_had_says_what_to_do(fault, words, monkeypatch, load_backbone):
    def download(name, **options):
        raise fault.__new__(fault)  # the hub's errors want a response that we do not have

    monkeypatch.setattr(hub, "snapshot_download", download)
    with pytest.raises(InputError, match=words):
        load_backbone("some/model")


def test_a_timm_model_gets_advice_of_its_own(folder, monkeypatch, load_backbone):
    monkeypatch.delattr(hub, "snapshot_download")
    (folder / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    for source in ("timm/resnet18.a1_in1k", folder):
        with pytest.raises(InputError, match=r"is a timm model.*timm\.create_model"):
            load_backbone(source)


def test_a_download_draws_no_bars(folder, monkeypatch):
    def download(name, **options):
        assert are_progress_bars_disabled()
        return folder

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert hub.from_hub("some/model").name == "some/model"


def test_a_revision_is_pinned_or_the_fit_says_how(folder, monkeypatch, notes):
    asked = []

    def download(name, revision, **options):
        asked.append((name, revision))
        return folder

    monkeypatch.setattr(hub, "snapshot_download", download)
    for source in ("some/model@v2", "some/model"):
        load_models(source, None, None, notes)
    assert asked == [("some/model", "v2"), ("some/model", None)]
    assert notes == [f"To pin this backbone, name it some/model@{folder.name}."]


def test_auto_goes_on_without_a_model_that_cannot_be_had(folder, monkeypatch, notes):
    monkeypatch.setattr(hub, "snapshot_download", lambda name, **_: {AUTO[1]: folder}[name])
    with pytest.warns(DubitoWarning, match=f"one model fewer.*{AUTO[0]}"):
        assert [model.name for model in load_models("auto", None, None, notes)] == [AUTO[1]]


def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, load_backbone):
    monkeypatch.delattr(hub, "snapshot_download")
    with pytest.raises(InputError, match="is not a folder"):
        load_backbone(tmp_path / "absent")


def test_a_bare_transformers_model_is_not_fed_raw_pixels(vit, load_backbone):
    with pytest.raises(InputError, match="resized and normalised"):
        load_backbone(vit)
