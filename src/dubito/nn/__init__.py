"""Variational layers and depth uncertainty, for people who write their own PyTorch."""

from dubito.nn.conversion import to_bayesian
from dubito.nn.convolution import VariationalConv2d
from dubito.nn.depth import DepthPosterior, DepthUncertainty
from dubito.nn.variational import VariationalLinear, total_kl

__all__ = [
    "DepthPosterior",
    "DepthUncertainty",
    "VariationalConv2d",
    "VariationalLinear",
    "to_bayesian",
    "total_kl",
]
