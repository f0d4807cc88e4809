"""From a trained network to the deterministic graph that a model serves."""

from dataclasses import replace

import numpy as np
import torch

from dubito.data.encoded import Encoded
from dubito.freezing.exporting import exported_reusing
from dubito.freezing.recording import recorded
from dubito.nn.network import Network
from dubito.runtime.network import FrozenNetwork

_OUTPUTS = {"outputs": 1, "features": 0}  # the axis of the rows in each
_EXAMPLE_ROWS = 3
_LEAST_WEIGHT = 1e-30  # an exact posterior underflows, and the mixture takes logarithms


@torch.no_grad()
def freeze(
    network: Network, draws: int, generator: torch.Generator, inputs: Encoded
) -> FrozenNetwork:
    """`network.frozen(draws)` as ONNX. Of `inputs`, only the shape and the type matter."""
    module = network.frozen(draws, generator)
    feeds = inputs.take(np.zeros(_EXAMPLE_ROWS, np.int64)).feeds()
    example = {name: torch.from_numpy(values) for name, values in feeds.items()}
    if network.is_convolutional:
        graph = exported_reusing(module, example, _OUTPUTS, _wiring(network))
    else:
        graph = recorded(module, example, list(_OUTPUTS))
    outputs, features = module.parts(*example.values())
    members = network.architecture.members
    q = network.posterior.probs.double().clamp(min=_LEAST_WEIGHT)
    weights = q.repeat_interleave(len(outputs) // (members * len(q))).repeat(members)
    return FrozenNetwork(
        graph,
        (weights / weights.sum()).numpy(),
        members,
        tuple(part.shape[1] for part in features),
    )


def _wiring(network: Network) -> object:
    """Equal for networks that differ only in their widths and their weights."""
    architecture = network.architecture
    layers = [replace(layer, width=0) for layer in architecture.hidden]
    return (
        architecture.with_hidden(layers),
        network.signature,
        network.likelihood.n_outputs,
        network.likelihood.n_scales,
    )
