"""Freezing a pretrained module as an ONNX graph that is known to agree with it."""

import numpy as np
import torch

from dubito.arrays import Floats, Pixels
from dubito.backbones.pretrained import PixelsToFeatures, Pretrained
from dubito.backbones.streamlining import streamline
from dubito.data.images.backbone import Backbone
from dubito.errors import InputError, gist
from dubito.freezing.exporting import exported
from dubito.runtime.archive import LARGEST_UNPACKED
from dubito.runtime.graph_check import check_graph
from dubito.sessions import open_session

_TRACED_ROWS, _CHECKED_ROWS = 2, 3
_TOLERANCE = 2e-3  # of the largest feature
_MOST_BYTES = LARGEST_UNPACKED * 3 // 4  # leaves room in the model file for the rest


def freeze(pretrained: Pretrained, *, streamlined: bool = True) -> Backbone:
    """The same weights give the same graph, in float32, which takes any number of images."""
    name, framing, network = pretrained.name, pretrained.framing, pretrained.network
    _check_size(name, network)
    shape = (_CHECKED_ROWS, *framing.shape)
    probe = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    probe //= np.arange(1, _CHECKED_ROWS + 1, dtype=np.uint8)[:, None, None, None]
    expected = pretrained.features(probe)
    try:
        example = {"images": torch.from_numpy(probe[:_TRACED_ROWS])}
        model = exported(network, example, ["features"])
        if streamlined:
            streamline(model.graph)
        graph = model.SerializeToString()
        check_graph(graph)
        _check_agreement(graph, probe, expected)
    except Exception as error:  # the exporter, ONNX Runtime and the module itself raise anything
        raise InputError(
            f"The backbone {name} cannot be kept as an ONNX graph: {gist(error)}. Choose one that "
            "treats each image alone, without randomness or branches on its values."
        ) from error
    return Backbone(name, graph, framing)


def _check_size(name: str, network: PixelsToFeatures) -> None:
    size = sum(tensor.nbytes for tensor in (*network.parameters(), *network.buffers()))
    if size > _MOST_BYTES:
        raise InputError(
            f"The backbone {name} has {size / 2**30:.1f} GB of weights, and a model file has room "
            f"for {_MOST_BYTES / 2**30:.1f} GB. Choose a smaller one."
        )


def _check_agreement(graph: bytes, probe: Pixels, expected: Floats) -> None:
    """On a lone image and on a batch, neither of the size that was traced."""
    session = open_session(graph)
    for rows in (1, len(probe)):
        features = session.run(["features"], {"images": probe[:rows]})[0]
        gap = np.abs(features - expected[:rows]).max()
        if not gap <= _TOLERANCE * np.abs(expected).max():
            raise ValueError(f"its features differ from PyTorch's by {gap:.2g}")
