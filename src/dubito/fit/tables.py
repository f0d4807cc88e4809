"""The problem of a table, or of a backbone's features."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, final

import numpy as np
import torch

from dubito.architecture import Architecture, Layer
from dubito.arrays import Floats, Ints
from dubito.data.encoded import EncodedTable
from dubito.errors import InputError
from dubito.fit.problem import Problem, SearchScale
from dubito.fit.space import PUBLISHED_ACTIVATIONS, PUBLISHED_WIDTHS, SearchSpace
from dubito.fit.training import Schedule
from dubito.nn.embedding import StudentEmbedding, TableEmbedding
from dubito.nn.inputs import Batch, TableTensors
from dubito.nn.objectives import TrainingLoss
from dubito.nn.repeats import RepeatedValues
from dubito.nn.table_network import TableNetwork
from dubito.nn.vae import TableVAE
from dubito.runtime.record import OutlierHistogram

_SMALL_TABLE = 2_000  # rows; from here on the steps grow, more slowly than the rows
_STEPS_AND_RATES = {"chain": (3000, 4e-3), "depth": (2000, 2e-3), "joint": (1500, 4e-3)}
_SEARCH_STEPS = {"chain": 1200, "joint": 400}
_VAE_STEPS, _VAE_WIDTH = 400, 128
_HISTOGRAMS = 6
_EDGES = np.linspace(-4, 4, 17)  # fixed, so that no edge is a row's value


@dataclass(frozen=True)
class TableProblem(Problem):
    network_type = TableNetwork

    def __post_init__(self) -> None:
        self.settings.template("mlp", ("mlp",))
        if self.options.augment not in ("auto", "none"):
            raise InputError("augment changes images, and this is a table. Leave it at 'auto'.")

    @property
    def table(self) -> EncodedTable:
        assert self.data.inputs.table is not None
        return self.data.inputs.table

    @property
    def is_large(self) -> bool:
        return len(self.data) >= 3 * _SMALL_TABLE

    def tensors(self, rows: Ints) -> TableTensors:
        return TableTensors.of(self.table.take(rows))

    @cached_property
    def repeated_values(self) -> RepeatedValues:
        return RepeatedValues(self.table.take(self._trained_rows))

    def embedding(self, architecture: Architecture) -> TableEmbedding | StudentEmbedding:
        fixed = TableEmbedding(self.table.take(self._trained_rows), architecture.bins)
        if architecture.family != "chain" or not (architecture.bins or architecture.repeats):
            return fixed
        # A copy, since freezing moves a network to the CPU, and the trees share these values.
        repeats = copy.deepcopy(self.repeated_values) if architecture.repeats else None
        return StudentEmbedding(fixed, repeats)

    def vae(self, width: int, generator: torch.Generator) -> TableVAE:
        return TableVAE(self.table.take(self._trained_rows), width, generator)

    def chain_template(self, *, searched: bool = False) -> Architecture:
        return Architecture(layers=(Layer(32),) * 3)  # Wang et al., table 8

    def depth_template(self) -> Architecture:
        blocks = (Layer(100),) * self.settings.get("max_depth", 10)
        skips = self.settings.get("skips", True)
        return Architecture(family="depth", layers=blocks, stream_width=100, skips=skips)

    def search_space(self, template: Architecture, bayesian_layers: tuple[int, ...]) -> SearchSpace:
        widths = self.settings.get("widths", PUBLISHED_WIDTHS)
        activations = self.settings.get("activations", PUBLISHED_ACTIVATIONS)
        return SearchSpace(template, widths, activations, bayesian_layers)

    @property
    def batch_size(self) -> int:
        if self.settings.as_published:  # the published rates are low, and need the steps
            return 128 if self.is_large else 32
        return 256 if self.is_large else 128

    def usual_schedule(self, template: Architecture, loss: TrainingLoss) -> Schedule:
        steps, rate = _STEPS_AND_RATES[template.family]
        schedule = Schedule(
            steps=self.steps(steps * self._growth(0.3)),
            batch_size=self.batch_size,
            learning_rate=rate,
            loss=loss,
        )
        # Every fold answers all the validation rows, so there a check costs as much as many steps.
        is_costly_to_check = self.is_large and template.family == "joint"
        return replace(schedule, check_growth=1.25) if is_costly_to_check else schedule

    def search_scale(self, template: Architecture) -> SearchScale:
        growth = self._growth(0.2)
        return SearchScale(
            steps=self.steps(_SEARCH_STEPS[template.family] * growth),
            batch_size=self.batch_size,
            draws=4,
            time_share=0.3,
            vae_steps=self.steps(_VAE_STEPS * growth),
            vae_width=_VAE_WIDTH,
        )

    @property
    def calibration_seconds(self) -> float:
        return 0.7 + 5e-7 * min(len(self.table) * self.table.columns, 10_000_000)

    def outlier_record(self, outliers: Batch) -> dict[str, Any]:
        table = self.table.take(self._trained_rows)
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

    def _growth(self, power: float) -> float:
        return math.pow(max(1.0, len(self.data) / _SMALL_TABLE), power)


@final
@dataclass(frozen=True)
class FeatureProblem(TableProblem):
    """A backbone's features have no names that the user knows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settings.get("precision", None)  # the backbone's search has had its use

    @property
    def pretrained(self) -> str:
        return "backbone"

    def outlier_record(self, outliers: Batch) -> dict[str, Any]:
        return {}


def _shares(column: Floats) -> list[float]:
    present = column[~np.isnan(column)].clip(_EDGES[0], _EDGES[-1])
    return [float(n) / max(len(present), 1) for n in np.histogram(present, _EDGES)[0]]
