"""Multi-input multi-output networks (Havasi et al., 2020): an ensemble inside one network.

The network reads M rows at once, and has an output layer for each. In training the rows are
unrelated, so it grows M independent subnetworks. To predict, one row fills all M places, and one
pass gives M answers.
"""

from dataclasses import replace
from typing import cast, final

import torch
from torch import Tensor, nn

from dubito.architecture import Architecture, Shape
from dubito.errors import InputError
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.trials import Trained, train_template
from dubito.nn.inputs import Batch
from dubito.nn.layers import Linear
from dubito.nn.network import OUTPUT_GAIN, FrozenDense, Network

# In this share of a batch all places hold one row, which lets a small network share features.
_INPUT_REPETITION = 0.5


def fit(problem: Problem, run: Run) -> Trained:
    if problem.options.network is not None:
        raise InputError(
            "Method 'mimo' needs a first layer that reads several rows, so it cannot start from "
            "your network. Use 'ensemble'."
        )
    candidate = replace(problem.candidate(problem.template), build=mimo_network)
    return train_template(problem, run, candidate)


def mimo_network(
    problem: Problem, architecture: Architecture, generator: torch.Generator
) -> Network:
    """The subnetworks lie along the axis of the draws."""
    members, one = problem.recipe.draws, problem.embedding(architecture)
    embedding = MultiInput(one, cast(Shape, one.shape), members)
    network = problem.network_on(embedding, architecture, generator)
    _, inputs, outputs = network.head.output_layer.weight.shape
    layers = Linear(inputs, outputs, members=members, gain=OUTPUT_GAIN, generator=generator)
    network.head[-1] = MultiOutput(layers)
    return network


@final
class MultiInput(nn.Module):
    """M embedded rows side by side, as features or as channels."""

    def __init__(self, embedding: nn.Module, shape: Shape, members: int) -> None:
        super().__init__()
        self.embedding, self.members = embedding, members
        self.shape = (*shape[:2], members * shape[2])

    def forward(self, batch: Batch) -> Tensor:
        x = self.embedding(batch)
        places = [_rotated(x, m, axis=0) if self.training else x for m in range(self.members)]
        return torch.cat(places, dim=1)


@final
class MultiOutput(nn.Module):
    """An output layer for each place. Its answers are put back in the order of the batch."""

    def __init__(self, layers: Linear) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, x: Tensor, *_: object) -> Tensor:
        """[1, 1, 1, row, in] -> [1, 1, place, row, out]"""
        outputs = x @ self.layers.weight + self.layers.bias
        if not self.training:
            return outputs
        return torch.stack([_rotated(y, -m, axis=2) for m, y in enumerate(outputs.unbind(2))], 2)

    def frozen(self, draws: int, generator: torch.Generator) -> FrozenDense:
        return FrozenDense(self.layers.weight[None], self.layers.bias[None])


def _rotated(x: Tensor, steps: int, axis: int) -> Tensor:
    """A batch is in random order, so rotating it pairs each row with an unrelated one."""
    repeated, others = x.tensor_split([int(_INPUT_REPETITION * x.shape[axis])], dim=axis)
    return torch.cat([repeated, others.roll(steps, axis)], dim=axis)
