"""Making the last layers of a module Bayesian, by hand."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from dubito.nn.convolution import VariationalConv, VariationalConv2d
from dubito.nn.variational import VariationalLinear

_COUNTERPARTS: dict[type, Any] = {
    nn.Linear: VariationalLinear,
    nn.Conv1d: VariationalConv,
    nn.Conv2d: VariationalConv2d,
    nn.Conv3d: VariationalConv,
}


def to_bayesian(
    network: nn.Module,
    last: int | None = 1,
    *,
    example: Tensor | None = None,
    prior_std: float | None = None,
    initial_std: float = 0.05,
) -> nn.Module:
    """A copy of `network` whose last linear layers and convolutions are variational.

    Each starts at its trained weights. Train the copy with `total_kl(copy) / rows` in its loss.

    Args:
        network: Any module. The projections inside `nn.MultiheadAttention` stay fixed.
        last: How many layers, counted back from the output; None for all.
        example: A batch of inputs, to find the order in which the layers run. Without it that is
            traced symbolically or, where that fails, taken to be the order of their definition.
        prior_std: Of the zero-mean Gaussian prior. By default it suits each layer's weights.
        initial_std: Of the posterior at the start, as a share of `prior_std`.

    Examples:
        >>> network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> [type(layer).__name__ for layer in to_bayesian(network)]
        ['Linear', 'ReLU', 'VariationalLinear']
    """
    root = nn.Sequential(copy.deepcopy(network))  # so that a lone layer has a parent too
    layers = _in_running_order(root, example)
    last = len(layers) if last is None else last
    if not 1 <= last <= len(layers):
        raise ValueError(
            f"last must be from 1 to {len(layers)}, the number of linear layers and convolutions "
            f"that the network runs, but is {last}."
        )
    converted = {
        layer: _COUNTERPARTS[type(layer)].from_layer(
            layer, prior_std=prior_std, initial_std=initial_std
        )
        for layer in layers[-last:]
    }
    for name, module in list(root.named_modules(remove_duplicate=False)):
        if module in converted:
            root.set_submodule(name, converted[module])
        # Their fused paths would read the weights, and never call the layers.
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return root[0]


def _in_running_order(root: nn.Module, example: Tensor | None) -> list[nn.Module]:
    """The layers that can be converted, each at its last call."""
    layers = [module for module in root.modules() if type(module) in _COUNTERPARTS]
    if example is not None:
        twin, called = copy.deepcopy(root).eval(), list[nn.Module]()
        for layer, copied in zip(root.modules(), twin.modules(), strict=True):
            copied.register_forward_hook(lambda *_, layer=layer: called.append(layer))
        with torch.no_grad():
            twin(example)
    else:
        called = layers
        with suppress(Exception):  # the user's code may raise anything on a symbolic input
            nodes = fx.Tracer().trace(root).nodes
            leaves = (root.get_submodule(node.target) for node in nodes if node.op == "call_module")
            called = [module for leaf in leaves for module in leaf.modules()]
    return [layer for layer in dict.fromkeys(reversed(called)) if layer in layers][::-1]
