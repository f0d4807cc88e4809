"""Variational layers and depth uncertainty, for people who write their own PyTorch."""

from dubito.nn.depth import DepthPosterior, DepthUncertainty
from dubito.nn.variational import VariationalConv2d, VariationalLinear, to_bayesian, total_kl

__all__ = [
    "DepthPosterior",
    "DepthUncertainty",
    "VariationalConv2d",
    "VariationalLinear",
    "to_bayesian",
    "total_kl",
]
