"""What the controller minimises: equation 4 of Wang et al."""

from typing import NamedTuple

from torch import Tensor

from dubito.architecture import Architecture
from dubito.nn.inputs import Batch, joined
from dubito.nn.jobs import Examples
from dubito.nn.networks import Network
from dubito.nn.objectives import draw_variance, mixture_nll
from dubito.nn.stack import Sampling


class Terms(NamedTuple):
    """The parts of the objective, for one path or along an axis of paths."""

    nll: Tensor
    ordinary_variance: Tensor
    outlier_variance: Tensor

    def loss(self, alpha: float, gamma: float) -> Tensor:
        return self.nll + alpha * self.ordinary_variance - gamma * self.outlier_variance

    def balance(self) -> float:
        """The alpha and gamma at which the variances differ among paths as much as the NLL.

        Only differences between paths move the controller, and a regression NLL has no natural
        zero, so the terms are compared by their spread and not by their level.
        """
        variance_spread = _spread(self.ordinary_variance) + _spread(self.outlier_variance)
        return _spread(self.nll) / variance_spread if variance_spread > 1e-12 else 0.0


def measure(
    network: Network,
    path: Architecture,
    validation: Examples[Batch],
    outliers: Batch,
    sampling: Sampling,
) -> Terms:
    """Run one path on ordinary rows and on outliers, in one batch."""
    outputs = network(joined(validation.inputs, outliers), sampling, path)
    ordinary, foreign = outputs.tensor_split([len(validation)], dim=-2)
    return Terms(
        nll=mixture_nll(network, ordinary, validation)[0] / validation.weights.sum(),
        ordinary_variance=draw_variance(network, ordinary),
        outlier_variance=draw_variance(network, foreign),
    )


def _spread(values: Tensor) -> float:
    return float((values - values.mean()).abs().mean())
