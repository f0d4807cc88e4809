"""The problem of a table, or of a backbone's features."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, final

import numpy as np
import torch
from torch import nn

from dubito.architecture import Architecture, Layer, Shape
from dubito.arrays import Floats, Ints
from dubito.data.encoded import EncodedTable
from dubito.errors import InputError
from dubito.fit.problem import Candidate, Problem
from dubito.nn.embedding import RepeatedValues, StudentEmbedding, TableEmbedding
from dubito.nn.inputs import Batch, Examples, Rows, TableTensors
from dubito.nn.network import Dense, Network, Particles
from dubito.nn.outliers import TableVAE
from dubito.nn.stated import UNITS
from dubito.nn.table_network import TableNetwork
from dubito.nn.terms import TermVectors, mixed_terms
from dubito.runtime.record import OutlierHistogram

_FEW_BINS, _MANY_BINS = 12, 48
_SWAPPED = 0.4  # the largest share of a perturbed row's cells
_HISTOGRAMS = 6
_EDGES = np.linspace(-4, 4, 17)  # fixed, so that no edge is a row's value


@dataclass(frozen=True)
class TableProblem(Problem):
    _widths: dict[Any, int] = field(default_factory=dict, init=False, repr=False)  # by embedding

    has_costly_rows = False

    def __post_init__(self) -> None:
        if self.options.augment not in ("auto", "none"):
            raise InputError("augment changes images, and this is a table. Leave it at 'auto'.")

    @property
    def table(self) -> EncodedTable:
        assert self.data.inputs.table is not None
        return self.data.inputs.table

    @property
    def _trained_table(self) -> EncodedTable:
        return self.table.take(self._trained_rows)

    def tensors(self, rows: Ints) -> TableTensors:
        return TableTensors.of(self.table.take(rows))

    def perturbed(self, batch: Batch, generator: torch.Generator) -> TableTensors:
        """Each row takes some of its cells from another."""
        rows = len(batch[0])
        others = batch.take(torch.randperm(rows, generator=generator))
        share = _SWAPPED * torch.rand(rows, 1, generator=generator)
        masks = [torch.rand(part.shape, generator=generator) < share for part in batch[:2]]
        swapped = [*map(torch.where, masks, others, batch)]
        if terms := self.table.layout.terms:
            is_swapped = torch.cat(masks, 1)
            swapped.append(mixed_terms(terms, batch[-1], others[-1], is_swapped, generator))
        return TableTensors(*swapped)

    def as_rates(self, rows: Examples[Rows]) -> Examples[Rows]:
        """For a model that knows no exposure: each row's rate, weighted by its exposure."""
        if (column := self.table.layout.exposure) is None:
            return rows
        assert isinstance(rows.inputs, TableTensors)
        exposures, numbers = rows.inputs.numbers[:, column], rows.inputs.numbers.clone()
        numbers[:, column] = 0
        inputs = rows.inputs._replace(numbers=numbers)
        return Examples(inputs, rows.targets / exposures, rows.weights * exposures)

    def directions(self, width: int) -> Ints | None:
        """[width] for trees whose first columns are the numbers; None if nothing is monotone."""
        stated = self.table.layout.directions
        return np.pad(stated, (0, width - len(stated))) if any(stated) else None

    @property
    def head_width(self) -> int:
        return self.likelihood.n_outputs + 2 * UNITS * any(self.table.layout.directions)

    @property
    def base(self) -> Architecture:
        recipe, depth = self.recipe, self.recipe.max_depth or 0
        if recipe.family == "chain":
            return Architecture(layers=(Layer(32),) * 3)  # Wang et al., table 8
        if recipe.family == "depth":
            blocks = (Layer(100),) * depth
            return Architecture(family="depth", layers=blocks, stream_width=100, skips=recipe.skips)
        blocks = (Layer(64),) * depth
        return Architecture(family="joint", layers=blocks, stream_width=64, tail=Layer(32))

    @property
    def _folds(self) -> Architecture:
        """A network for each fold. Their disagreement is epistemic, so they need no tail."""
        tail = self.options.config.bayesian_layers or 0
        return replace(self.template, members=self.members, bayesian_layers=tail)

    def teachers(self) -> list[Candidate]:
        """For a target that is stepped, smooth or noisy."""
        smooth = self._folds
        stepped = replace(smooth, bins=_MANY_BINS)
        penalties = {"sparsity": 3.0, "block_dropout": 0.1}
        noisy = self.candidate(stepped, column_dropout=0.1, **penalties)
        return [
            self.candidate(stepped, **penalties),
            self.candidate(smooth),
            replace(noisy, schedule=replace(noisy.schedule, weight_decay=2.0)),
        ]

    def students(self) -> list[Architecture]:
        """Plain networks. Their first layer is never Bayesian, since it joins the embedding."""
        # In a table of texts alone, the terms' vectors are a first layer, and need no ramps.
        is_text = len(self.table.layout.texts) == self.table.columns
        depth = max(min(2 - is_text, 1 + self.base.depth), self.tails[0])
        shapes = self._variants(Architecture(layers=(Layer(64),) * depth))
        embeddings = [(0, False), (_FEW_BINS, False), (_MANY_BINS, False)]
        embeddings += [(_FEW_BINS, True)] if len(self.repeated_values) else []
        embeddings = embeddings[:1] if is_text else embeddings
        return [replace(shape, bins=b, repeats=r) for shape in shapes for b, r in embeddings]

    def network_on(
        self, embedding: nn.Module, architecture: Architecture, generator: torch.Generator
    ) -> TableNetwork:
        rows = self._trained_table
        return TableNetwork(architecture, embedding, self.likelihood, generator, rows)

    def student(self, architecture: Architecture, generator: torch.Generator) -> Network:
        """Its tail has a set of weights for each fold."""
        network = self.network(architecture, generator)
        layers = [dense.mean for dense in network.head if isinstance(dense, Dense)]
        for i in range(-architecture.bayesian_layers, 0):
            network.head[i] = Particles.like(layers[i], self.members)
        if isinstance(embedding := network.embedding, StudentEmbedding):
            # A repeated value's weights are seldom trained, so they start with no effect.
            layers[0].weight.data[:, embedding.embedding.width :] = 0
        return network

    @cached_property
    def repeated_values(self) -> RepeatedValues:
        return RepeatedValues(self._trained_table.without_stated())

    def embedding(self, architecture: Architecture) -> TableEmbedding | StudentEmbedding:
        rows = self._trained_table.without_stated()
        terms, trained = self.table.layout.terms, None
        if terms and architecture.family != "joint":
            trained = TermVectors(terms, self.likelihood.n_outputs, architecture.members)
        fixed = TableEmbedding(rows, architecture.bins, trained)
        if architecture.family != "chain" or not (architecture.bins or architecture.repeats):
            return fixed
        return StudentEmbedding(fixed, self.repeated_values if architecture.repeats else None)

    def input_shape(self, architecture: Architecture) -> Shape:
        if (key := (architecture.bins, architecture.repeats)) not in self._widths:
            self._widths[key] = self.embedding(architecture).frozen_width
        return 1, 1, self._widths[key]

    def check_size(self, architecture: Architecture, shape: Shape | None = None) -> None:
        """Without building the embedding, which for such a table may not fit in memory."""
        width = self.table.numbers.shape[1] + sum(self.table.layout.cardinalities)
        super().check_size(architecture, (1, 1, width))

    def vae(self, generator: torch.Generator) -> TableVAE:
        return TableVAE(self._trained_table, self.recipe.vae_width, generator)

    @property
    def pretrained(self) -> str | None:
        terms = self.table.layout.terms
        return "backbone" if terms and terms.is_pretrained else None

    @property
    def calibration_seconds(self) -> float:
        return 0.7 + 5e-7 * min(len(self.table) * self.table.columns, 10_000_000)

    def outlier_record(self, outliers: Batch) -> dict[str, Any]:
        table = self._trained_table
        numbers, names = table.numbers, table.layout.number_sources
        first_of_column = (i for i, name in enumerate(names) if name not in names[:i])
        varied = (i for i in first_of_column if len(np.unique(numbers[:, i])) > 3)
        histograms = (
            OutlierHistogram(
                names[i],
                _EDGES.tolist(),
                _shares(numbers[:, i]),
                _shares(outliers[0][:, i].cpu().numpy()),
            )
            for i in islice(varied, _HISTOGRAMS)
        )
        return {"outliers": tuple(histograms)}


@final
@dataclass(frozen=True)
class FeatureProblem(TableProblem):
    """A backbone's features are smooth, all of some use, and have no names that the user knows."""

    @property
    def pretrained(self) -> str:
        return "backbone"

    def teachers(self) -> list[Candidate]:
        return [self.candidate(self._folds, block_dropout=0.1, column_dropout=0.4)]

    def students(self) -> list[Architecture]:
        return [shape for shape in super().students() if not shape.bins]

    def outlier_record(self, outliers: Batch) -> dict[str, Any]:
        return {}


def _shares(column: Floats) -> list[float]:
    present = column[~np.isnan(column)].clip(_EDGES[0], _EDGES[-1])
    return [float(n) / max(len(present), 1) for n in np.histogram(present, _EDGES)[0]]
