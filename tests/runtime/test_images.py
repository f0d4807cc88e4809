"""Novelty on images, around a stand-in network whose two layers are the image's first two lines."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from onnx import TensorProto, helper, numpy_helper

from dubito.architecture import Architecture
from dubito.data.encoded import EncodedImages
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.predictive.classification import Classification
from dubito.runtime.calibrating import assemble, recalibrated
from dubito.runtime.file import load_model, save_model
from dubito.runtime.labelled import HeldOut
from dubito.runtime.network import FrozenNetwork
from dubito.runtime.record import FitRecord


def stand_in(gain=0.1):
    node, port = helper.make_node, helper.make_tensor_value_info
    lines, head = np.eye(64, 16, dtype=np.float32), np.zeros((1, 16, 2), np.float32)
    head[0, -1, 1] = gain
    constants = {"flat": np.array([-1, 64]), "mid": np.float32(128), "lines": lines, "head": head}
    nodes = [
        node("Cast", ["images"], ["floats"], to=TensorProto.FLOAT),
        node("Sub", ["floats", "mid"], ["centered"]),
        node("Reshape", ["centered", "flat"], ["pixels"]),
        node("MatMul", ["pixels", "lines"], ["features"]),
        node("MatMul", ["features", "head"], ["outputs"]),
    ]
    graph = helper.make_graph(
        nodes,
        "stand-in",
        [port("images", TensorProto.UINT8, ["row", 8, 8, 1])],
        [port(name, TensorProto.FLOAT, None) for name in ("outputs", "features")],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    return FrozenNetwork(model.SerializeToString(), np.ones(1), 1, (8, 8))


def draw(rows, seed, *, wild_line=None):
    spread = np.where(np.arange(8) == wild_line, 30, 10)[:, None, None]
    noise = np.random.default_rng(seed).normal(size=(rows, 8, 8, 1))
    images = np.clip(128 + spread * noise, 0, 255).astype(np.uint8)
    return images, images[:, 1, 7, 0] > 128


def assembled(harmless):
    return assemble(
        TrainingSet.prepare(*draw(2000, seed=0), target_type=Labels),
        stand_in(),
        architecture=Architecture(),
        task=Classification(np.array([False, True])),
        held_out=HeldOut(np.arange(1000), None),
        record=FitRecord(method="auto", effort="quick", seed=0, rows=2000, repeated_rows=0),
        coverage=0.9,
        false_alarm=0.05,
        harmless=harmless,
    )


def unfamiliar(model, wild_line):
    answers = model.assess(draw(1000, seed=2, wild_line=wild_line)[0])
    return (answers["decision"] == "unfamiliar").mean()


@pytest.fixture(scope="module")
def tolerant():
    changed, unchanged = draw(500, seed=1, wild_line=0)[0], draw(500, seed=7)[0]
    return assembled(EncodedImages(np.concatenate([changed, unchanged])))


def test_every_layer_can_raise_the_alarm():
    strict = assembled(None)
    assert 0.03 < unfamiliar(strict, None) < 0.07
    assert min(unfamiliar(strict, 0), unfamiliar(strict, 1)) > 0.9


def test_harmless_changes_alarm_less_and_the_false_alarm_rate_holds(tolerant):
    assert 0.03 < unfamiliar(tolerant, None) < 0.07
    assert unfamiliar(tolerant, 0) < 0.3
    assert unfamiliar(tolerant, 1) > 0.75  # a distance alone has half the weight


def test_the_tolerance_outlasts_a_file_and_calibration(tolerant, tmp_path):
    save_model(tolerant, tmp_path / "model.dubito")
    loaded, images = load_model(tmp_path / "model.dubito"), draw(50, seed=3)[0]
    assert loaded.assess(images).equals(tolerant.assess(images))
    again = recalibrated(loaded, loaded.labelled(*draw(1000, seed=4))[0])
    assert 0.03 < unfamiliar(again, None) < 0.07
    assert unfamiliar(again, 0) < 0.3


def test_no_images_give_no_answers(tolerant):
    for nothing in ([], np.zeros((0, 20, 20)), pd.DataFrame({"path": []})):
        assert tolerant.assess(nothing).empty


def test_the_graph_answers_as_numpy_does_in_any_batch_and_after_pickling(tolerant):
    images = draw(40, seed=5, wild_line=1)[0]
    in_numpy = tolerant.outcomes(EncodedImages(images))
    answers = tolerant.assess(images)
    np.testing.assert_allclose(answers["novelty_score"], in_numpy.novelty_scores, rtol=1e-4)
    np.testing.assert_allclose(answers["aleatoric"], in_numpy.summary.aleatoric, atol=1e-12)
    expected = in_numpy.summary.probabilities
    np.testing.assert_allclose(tolerant.probabilities(images), expected)
    assert set(answers["novelty_columns"]) == {()}
    copy = pickle.loads(pickle.dumps(tolerant))
    alone = pd.concat([copy.assess(image[None]) for image in images], ignore_index=True)
    pd.testing.assert_frame_equal(alone, answers, rtol=1e-4)


def test_a_network_that_overflows_still_gives_numbers(tolerant):
    model = replace(tolerant, network=stand_in(gain=1e38))
    images = draw(40, seed=5)[0]
    np.testing.assert_allclose(model.probabilities(images).sum(axis=1), 1)
    assert np.isfinite(model.assess(images).select_dtypes(float)).all(axis=None)


@pytest.mark.parametrize("harmless", [None, EncodedImages(draw(1000, seed=1)[0])])
def test_a_fault_where_the_network_does_not_look_is_unfamiliar(harmless):
    model, images = assembled(harmless), draw(200, seed=2)[0]
    lost = images.copy()
    lost[:, 4:] = 128
    np.testing.assert_array_equal(model.probabilities(lost), model.probabilities(images))
    assert (model.assess(lost)["decision"] == "unfamiliar").mean() > 0.95


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda images: images // 12, "is much darker than those of training"),
        (lambda images: images // 12 + 240, "is much brighter than those of training"),
        (lambda images: 0 * images + 128, "has far less contrast than those of training"),
        (lambda images: np.where(np.arange(8)[:, None, None] > 3, 128, images), "at the bottom"),
    ],
)
def test_the_reason_says_what_is_wrong_with_a_frame(tolerant, spoil, cause):
    reasons = tolerant.assess(spoil(draw(20, seed=3)[0]).astype(np.uint8), reasons=True)["reason"]
    assert reasons.str.contains(f"^the image .*{cause}.*: stranger than").mean() >= 0.9, reasons[0]


def test_the_reason_names_the_network_where_the_pixels_look_ordinary():
    images = draw(200, seed=3)[0]
    images[::2, 0, 3] = 185
    answers = assembled(None).assess(images, reasons=True)
    reasons = answers["reason"][answers["decision"] == "unfamiliar"]
    assert reasons.str.contains("features inside the network|texture").mean() > 0.8
    assert set(answers["reason"][answers["decision"] == "accept"]) == {""}
