"""Freezing a pretrained module as an ONNX graph that is known to agree with it."""

import numpy as np
import torch

from dubito.arrays import Floats, Pixels
from dubito.backbones.pretrained import PixelsToFeatures, Pretrained
from dubito.data.images.backbone import Backbone
from dubito.errors import InputError, gist
from dubito.freezing.exporting import exported
from dubito.runtime.archive import LARGEST_UNPACKED
from dubito.runtime.graph_check import check_graph
from dubito.sessions import open_session

_TRACED_ROWS, _CHECKED_ROWS = 2, 3
_TOLERANCE = 2e-3  # of the largest feature
_MOST_BYTES = LARGEST_UNPACKED * 3 // 4  # leaves room in the model file for the rest
_MOST_FEATURES = 8192


def freeze(pretrained: Pretrained) -> Backbone:
    """The same weights give the same graph, which takes any number of images."""
    name, framing = pretrained.name, pretrained.framing
    network = PixelsToFeatures(pretrained)
    _check_size(name, network)
    shape = (_CHECKED_ROWS, framing.height, framing.width, 3)
    probe = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    probe //= np.arange(1, _CHECKED_ROWS + 1, dtype=np.uint8)[:, None, None, None]
    expected = _run(name, network, probe)
    try:
        example = {"images": torch.from_numpy(probe[:_TRACED_ROWS])}
        graph = exported(network, example, ["features"]).SerializeToString()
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


def _run(name: str, network: PixelsToFeatures, probe: Pixels) -> Floats:
    """[row, feature] as PyTorch computes them."""
    rows, height, width, _ = probe.shape
    try:
        with torch.no_grad():
            features: Floats = network(torch.from_numpy(probe)).numpy()
        if len(features) != rows or not 0 < features.shape[1] <= _MOST_FEATURES:
            raise ValueError(f"it gave features of shape {features.shape}")
        if not np.isfinite(features).all():
            raise ValueError("it gave features that are not finite")
    except Exception as error:
        raise InputError(
            f"The backbone {name} failed on a batch of shape {(rows, 3, height, width)}: "
            f"{gist(error)}. It must give each image a vector of at most {_MOST_FEATURES:,} "
            "features. If it needs another size, give --image-size (image_size)."
        ) from error
    return features


def _check_agreement(graph: bytes, probe: Pixels, expected: Floats) -> None:
    """On a lone image and on a batch, neither of the size that was traced."""
    session = open_session(graph)
    for rows in (1, len(probe)):
        features = session.run(["features"], {"images": probe[:rows]})[0]
        gap = np.abs(features - expected[:rows]).max()
        if not gap <= _TOLERANCE * np.abs(expected).max():
            raise ValueError(f"its features differ from PyTorch's by {gap:.2g}")
