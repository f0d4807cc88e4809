"""The problem of a network that the user brings, on tensors, a table or images."""

import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, final

import numpy as np
import torch
from torch import nn

from dubito.architecture import Architecture, OwnArchitecture, Shape
from dubito.arrays import Ints
from dubito.config import FitOptions
from dubito.data.encoded import Encoded, EncodedImages, EncodedTable
from dubito.data.loaders import seeded
from dubito.data.targets import Labels
from dubito.data.tensor_rows import EncodedTensors
from dubito.data.training import TrainingSet
from dubito.errors import InputError, gist
from dubito.fit.adoption import EXAMPLE_ROWS, adopt, came_trained
from dubito.fit.images import augmentation_for
from dubito.fit.outputs import TRAINED_ERROR
from dubito.fit.problem import Candidate, Problem
from dubito.fit.recipe import for_own_network
from dubito.fit.workers import torch_settings
from dubito.nn.anatomy import Anatomy
from dubito.nn.augmentation import Augmentation
from dubito.nn.embedding import TableEmbedding
from dubito.nn.freezing import freeze
from dubito.nn.inputs import AsGiven, Rows, StoredRows, as_inputs
from dubito.nn.outliers import VAE, ImageVAE, TableVAE, TensorVAE
from dubito.nn.own_network import OwnNetwork
from dubito.sessions import check_graph

_JUDGED_ROWS = 256
_LAYERS_SEARCHED_IF_TRAINED = 6
_CUTS = (1, 0.75, 0.5, 0.25)  # shares of its blocks that a student may keep
_LOG_ADDED_NOISE = -4.0  # at the start, the log of the constant noise over a network's own
_TOLERANCE = 1e-3  # of the export, as a share of the largest output


@final
@dataclass(frozen=True)
class OwnProblem(Problem):
    """The template is the user's network, and every candidate starts from its weights."""

    anatomy: Anatomy = field(kw_only=True)
    embedder: nn.Module = field(kw_only=True)
    error: float = field(kw_only=True)  # its loss, over that of a constant

    network_type = OwnNetwork

    @classmethod
    def of(cls, data: TrainingSet, options: FitOptions, seed: int) -> Self:
        """Refuses a network that could not be served."""
        with torch_settings(torch.device("cpu"), None), seeded(seed):  # for lazy layers
            table = data.inputs.table
            embedder = AsGiven() if table is None else TableEmbedding(table, bins=0)
            rows = np.random.default_rng(0).permutation(len(data))[:_JUDGED_ROWS]
            x = embedder(StoredRows(data.inputs.take(rows)).take(torch.arange(len(rows))))
            anatomy, data, likelihood, error, resized = adopt(data, options, as_inputs(x), rows)
            calls = [call for call in anatomy.program.calls.values() if call.op != "reshape"]
            recipe = for_own_network(
                options,
                len(data),
                weights=sum(tensor.numel() for tensor in anatomy.program.tensors.values()),
                values=sum(map(anatomy.program.size, calls)),
                is_trained=error < TRAINED_ERROR,
                has_classes=isinstance(data.target, Labels),
            )
            shared = data, options, recipe, likelihood, seed
            problem = cls(*shared, anatomy=anatomy, embedder=embedder, error=error)
            some = data.inputs.take(rows[:EXAMPLE_ROWS])
            others = [some.with_arrays(*(part.numpy() for part in each)) for each in resized]
            problem._check_export(some, others)
        embedder.to(torch.get_default_device())
        return problem

    @property
    def is_trained(self) -> bool:
        """Whether the network came already knowing something of the target."""
        return self.error < TRAINED_ERROR

    @property
    def pretrained(self) -> str | None:
        # A new output layer hides whatever lies under it, so the loss alone cannot tell.
        return "network" if self.is_trained or came_trained(self.options) else None

    def tensors(self, rows: Ints) -> Rows:
        return StoredRows(self._padded.take(rows))

    @cached_property
    def _padded(self) -> Encoded:
        """Batches are joined and mixed, so all have one shape."""
        inputs = self.data.inputs
        return inputs.padded() if isinstance(inputs, EncodedTensors) else inputs

    @cached_property
    def augmentation(self) -> Augmentation:
        if isinstance(self.data.inputs, EncodedImages):
            return augmentation_for(self.data.inputs, self.strata, self.options)
        if self.options.augment not in ("auto", "none"):
            raise InputError(
                "augment changes images that dubito reads, and these inputs reach the network "
                "as they are. Leave it at 'auto'."
            )
        return Augmentation()

    @property
    def base(self) -> OwnArchitecture:
        return self.anatomy.architecture if self.recipe.family == "chain" else self._with_exits()

    @property
    def fixed_layers(self) -> int:
        # Changing many trained layers at once leaves nothing of the training to compare paths by.
        return max(len(self.base.hidden) - _LAYERS_SEARCHED_IF_TRAINED, 0) * self.is_trained

    def teachers(self) -> list[Candidate]:
        """The whole network, with no exits, so that it can stay as it came."""
        whole, tail = self.anatomy.architecture, self.tails[0]
        return [self.candidate(replace(whole, bayesian_layers=tail, noise=self.recipe.noise))]

    @property
    def may_serve_teacher(self) -> bool:
        return self.anatomy.architecture.hidden in [shape.hidden for shape in self.students()]

    def students(self) -> list[Architecture]:
        """The network, and some of its first blocks, with an exit after each."""
        whole = self._with_exits()
        depths = dict.fromkeys(round(share * whole.depth) for share in _CUTS)
        return [shape for depth in depths for shape in self._variants(whole.pruned(depth))]

    def _with_exits(self) -> OwnArchitecture:
        exits = tuple(block.layers for block in self.anatomy.blocks)
        whole, most = replace(self.anatomy.architecture, exits=exits), self.recipe.max_depth
        return whole if most is None else whole.pruned(min(whole.depth, most))

    def network(self, architecture: Architecture, generator: torch.Generator) -> OwnNetwork:
        assert isinstance(architecture, OwnArchitecture)
        batch_of, log_noise = StoredRows(self.data.inputs).batch_of, math.log(self.error) / 2
        if len(self.anatomy.bias) > self.likelihood.n_outputs - self.likelihood.n_scales:
            log_noise += _LOG_ADDED_NOISE * (architecture.noise == "input")
        parts = (architecture, self.embedder, self.likelihood, generator)
        return OwnNetwork(*parts, anatomy=self.anatomy, batch_of=batch_of, log_noise=log_noise)

    def embedding(self, architecture: Architecture) -> nn.Module:
        return self.embedder

    def input_shape(self, architecture: Architecture) -> Shape:
        return 1, 1, 1  # the architecture knows its own costs

    def vae(self, generator: torch.Generator) -> VAE:
        inputs, width = self._padded.take(self._trained_rows), self.recipe.vae_width
        if isinstance(inputs, EncodedTable):
            return TableVAE(inputs, width, generator)
        if isinstance(inputs, EncodedImages):
            return ImageVAE(inputs.shape, width // 4, generator)
        sample = torch.arange(0, len(inputs), 1 + len(inputs) // _JUDGED_ROWS)
        return TensorVAE(StoredRows(inputs).take(sample)[0], width, generator)

    def _check_export(self, rows: Encoded, others: list[Any]) -> None:
        """The graph is kept, so a fit that ends in this shape need not export again."""
        architecture = replace(self.anatomy.architecture, bayesian_layers=1)
        network = self.network(architecture, torch.Generator().manual_seed(0))
        try:
            frozen = freeze(
                network, self.recipe.draws, torch.Generator().manual_seed(0), self.data.inputs
            )
            check_graph(frozen.graph)
            for some in (rows.take(slice(1)), rows, *others):
                feeds = map(torch.from_numpy, some.feeds().values())
                expected = network.frozen(self.recipe.draws, torch.Generator().manual_seed(0))(
                    *feeds
                )[0]
                gap = np.abs(frozen.run(some)[0].outputs - expected.numpy()).max()
                if not gap <= _TOLERANCE * float(expected.abs().max()):
                    raise ValueError(f"its outputs differ from PyTorch's by {gap:.2g}")
        except Exception as error:  # the exporter and ONNX Runtime raise anything
            said, calls = gist(error), self.anatomy.program.calls.values()
            blamed = (call.module for call in calls if call.op in re.split(r"\W", said.lower()))
            place = next((f", in layer {module!r}" for module in blamed if module), "")
            raise InputError(
                f"The network cannot be exported to ONNX{place}: {said}. Write that step with "
                "other operators, or take it before the network."
            ) from error
