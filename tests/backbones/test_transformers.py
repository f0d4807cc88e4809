"""A tiny vision transformer, resized, streamlined and rounded."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional

import dubito
from dubito.backbones.graphs import freeze, quantized
from dubito.backbones.pretrained import Pretrained
from dubito.backbones.selection import distortion
from dubito.data.features import Trial
from dubito.data.pictures import Framing
from dubito.sessions import open_session

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

TINY = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
TINY |= {"intermediate_size": 64, "image_size": 32, "attn_implementation": "eager"}


def tiny(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **TINY))
    return Pretrained(kind, module, Framing(32, 32, 32), (0.5,), (0.25,))


@pytest.fixture(scope="module")
def small():
    return tiny("dinov2").resized((16, 16))[0]


@pytest.fixture(scope="module")
def exact(small):
    return freeze(small)


@pytest.fixture(scope="module")
def rounded(exact):
    return quantized(exact)


def test_sizes_are_whole_patches():
    assert tiny("vit").sizes() == [(side, side) for side in range(32, 7, -4)]


@pytest.mark.parametrize("kind", ["dinov2", "vit"])
def test_positions_are_resized_with_and_without_antialiasing(kind, photos):
    model, (X, _) = tiny(kind), photos(2)
    before = model.features(photos(2, side=32)[0])
    grid = model.module.embeddings.position_embeddings[:, 1:].mT.unflatten(2, (8, 8))
    for way, antialias in zip(model.resized((16, 16)), (True, False), strict=True):
        way.features(X)
        expected = functional.interpolate(grid, (4, 4), mode="bicubic", antialias=antialias)
        table = way.module.transformer.embeddings.interpolate_pos_encoding()
        torch.testing.assert_close(table[:, 1:], expected.flatten(2).mT)
    np.testing.assert_array_equal(model.features(photos(2, side=32)[0]), before)


def test_the_graph_skips_tokens_and_gives_the_same_features(small, exact, photos):
    X, _ = photos(3)
    features = open_session(exact.graph).run(None, {"images": X})[0]
    np.testing.assert_allclose(features, small.features(X), atol=1e-5)
    assert b"first_token" in exact.graph


def test_int8_stays_close_and_no_image_depends_on_its_batch(exact, rounded, photos):
    X, _ = photos(9)
    X[3], X[4] = 0, 255
    alone = np.array([rounded.features(image) for image in X])
    np.testing.assert_array_equal(open_session(rounded.graph).run(None, {"images": X})[0], alone)
    assert 0 < distortion(alone, np.array([exact.features(image) for image in X])) < 0.01


def test_no_pair_of_int8_products_can_saturate_sixteen_bits(rounded):
    tensors = map(
        onnx.numpy_helper.to_array, onnx.load_from_string(rounded.graph).graph.initializer
    )
    largest = max(int(np.abs(tensor).max()) for tensor in tensors if tensor.dtype == np.int8)
    assert 2**14 < 2 * 255 * largest < 2**15


def test_the_runtime_fuses_every_int8_product(rounded, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(rounded.graph, options)
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert (counts["MatMulIntegerToFloat"], counts["DequantizeLinear"]) == (6, 0)


def test_a_convolutional_network_has_no_int8_form(backbone):
    assert quantized(backbone) is None


def test_an_int8_model_keeps_its_candidates_and_exports(rounded, photos, tmp_path):
    trials = [Trial("tiny", side, side, "int8", 9, None, 0.1, 0.9) for side in (16, 32)]
    source = type(rounded)(rounded.name, rounded.graph, rounded.framing, tuple(trials))
    settings = dubito.Config(epochs=5, precision="int8")
    model = dubito.Classifier(backbone=source, method="plain", effort="quick", config=settings)
    model.set_params(random_state=0).fit(*photos(180), calibration="split").save(
        tmp_path / "tiny.dubito"
    )
    results = dubito.load(tmp_path / "tiny.dubito").search_results_
    assert results[["role", "architecture", "chosen", "auroc"]].to_numpy().tolist() == [
        ["backbone", "tiny at 16 x 16 in int8", True, 0.9],
        ["backbone", "tiny at 32 x 32 in int8", False, 0.9],
    ]
    model.export_onnx(tmp_path / "tiny.onnx")
    X, _ = photos(5, seed=1)
    served = onnxruntime.InferenceSession(tmp_path / "tiny.onnx").run(
        ["probabilities"], {"images": X}
    )
    np.testing.assert_allclose(served[0], model.predict_proba(X), atol=1e-4)
