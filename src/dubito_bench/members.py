"""An image ensemble taken apart, since its members may run faster in turn than as one graph."""

from dataclasses import replace

import torch
from scipy.special import softmax

from dubito.arrays import Array
from dubito.data.encoded import EncodedImages
from dubito.fitting.freezing.network import bare_graph
from dubito.fitting.modalities import Images
from dubito.nn.likelihoods import Categorical
from dubito.nn.networks import Network
from dubito.runtime.model import Model
from dubito.sessions import open_session
from dubito_bench.timing import Contender


def members_of(ensemble: Model) -> list[Network]:
    """Each trained member as a network of its own."""
    blank, count = ensemble.schema.blank(), ensemble.architecture.members
    assert isinstance(blank, EncodedImages)
    lone, likelihood = replace(ensemble.architecture, members=1), Categorical(ensemble.task.outputs)
    networks = [Images(blank).network(lone, likelihood, torch.Generator()) for _ in range(count)]
    for i, network in enumerate(networks):
        for name, tensor in network.state_dict().items():
            whole = torch.tensor(ensemble.network.parameters[name])
            tensor.copy_(whole if whole.shape == tensor.shape else whole.chunk(count)[i])
    return [network.eval() for network in networks]


def as_separate_graphs(ensemble: Model, images: Array) -> Contender:
    """The mean probabilities of `images`, from a session for each member."""
    feeds = ensemble.schema.read(images)[0].feeds()
    sessions = [open_session(bare_graph(m, torch.Generator())) for m in members_of(ensemble)]
    return lambda: softmax([s.run(None, feeds)[0] for s in sessions], axis=-1).mean(0)
