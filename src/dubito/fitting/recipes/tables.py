"""Templates, schedules and the plan of `auto` for tables, and for a backbone's features."""

import math
from dataclasses import replace
from typing import Any, final

from dubito.architecture import Architecture, Layer
from dubito.data.encoded import EncodedTable
from dubito.data.images.features import EncodedFeatures
from dubito.errors import InputError
from dubito.fitting.plan import Candidate, Plan, SearchPlan
from dubito.fitting.recipes.defaults import DRAWS, PUBLISHED_ACTIVATIONS, PUBLISHED_WIDTHS, Defaults
from dubito.fitting.recipes.order import Order
from dubito.fitting.starts import START_ROWS, linear, loud_ramps, screened
from dubito.fitting.training import Schedule
from dubito.nn.objectives import TrainingLoss
from dubito.search.searcher import SearchSettings
from dubito.search.space import SearchSpace

_SMALL_TABLE = 2_000  # rows; from here on the steps grow, more slowly than the rows
_STEPS_AND_RATES = {"chain": (3000, 4e-3), "depth": (2000, 2e-3), "joint": (1500, 4e-3)}
_VAE_WIDTH = 128


@final
class TableDefaults(Defaults):
    def __init__(self, order: Order, table: EncodedTable) -> None:
        super().__init__(order)
        order.template("mlp", ("mlp",))
        if order.options.augment not in ("auto", "none"):
            raise InputError("augment changes images, and this is a table. Leave it at 'auto'.")
        self.columns = table.columns
        self.of_backbone = isinstance(table, EncodedFeatures)
        self.is_large = self.rows >= 3 * _SMALL_TABLE

    @property
    def batch_size(self) -> int:
        if self.order.as_published:  # the published rates are low, and need the steps
            return 128 if self.is_large else 32
        return 256 if self.is_large else 128

    def chain(self) -> Architecture:
        return Architecture(layers=(Layer(32),) * 3)  # Wang et al., table 8

    def depth(self) -> Architecture:
        blocks = (Layer(100),) * self.order.get("max_depth", 10)
        skips = self.order.get("skips", True)
        return Architecture(family="depth", layers=blocks, stream_width=100, skips=skips)

    def schedule(self, template: Architecture, loss: TrainingLoss) -> Schedule:
        steps, rate = _STEPS_AND_RATES[template.family]
        schedule = Schedule(
            steps=self.steps(steps * self._growth(0.3)),
            batch_size=self.batch_size,
            learning_rate=rate,
            loss=loss,
        )
        # Every fold answers all the validation rows, so there a check costs as much as many steps.
        is_dear_to_check = self.is_large and template.family == "joint"
        return replace(schedule, check_growth=1.25) if is_dear_to_check else schedule

    def search(self, template: Architecture, bayesian_layers: tuple[int, ...]) -> SearchPlan:
        widths = self.order.get("widths", PUBLISHED_WIDTHS)
        activations = self.order.get("activations", PUBLISHED_ACTIVATIONS)
        plan = self._search(SearchSpace(template, widths, activations, bayesian_layers), 1200)
        is_ours = not self.order.as_published
        return replace(plan, needs_trial=is_ours, retrain_finalists=is_ours)

    def auto(self) -> Plan:
        order, width = self.order, 96 if self.is_large else 64
        folds = 5 if self.is_large else 4 if order.options.effort == "quick" else 8
        template = Architecture(
            family="joint",
            layers=(Layer(width, "silu"),) * order.get("max_depth", 2),
            stream_width=width,
            tail=Layer(width // 2, "silu"),
            bayesian_layers=1,
            noise=order.get("noise", "input"),
            members=order.get("members", min(folds, order.groups)),
        )
        space = SearchSpace(
            template,
            order.get("widths", (0.5, 1.0, 1.5)),
            order.get("activations", ("silu", "relu", "elu")),
            order.bayesian_layers(range(1, 3)),
        )
        return Plan(
            candidates=self._candidates(template),
            trial_share=0.2,
            search=self._search(space, 400),
            by_folds=True,
            prune=order.get("prune", "mode"),
            draws=order.get("draws", 2 if template.members > 1 else DRAWS),
            may_bend_target=True,
        )

    def _candidates(self, template: Architecture) -> tuple[Candidate, ...]:
        """One for each kind of table that this one might be."""
        loss = TrainingLoss(kl_weight=self.order.get("kl_weight", 0.05), emphasis=0.5)
        plain = self.as_ordered(self.schedule(template, loss))
        plain = replace(plain, depth_prior=self.order.get("depth_prior", "uniform"))

        def penalised(**penalties: Any) -> Schedule:
            return replace(plain, loss=replace(loss, **penalties))

        def embedded(bins: int) -> Architecture:
            return replace(template, bins=bins)

        stepped = penalised(sparsity=3.0, block_dropout=0.1)
        noisy = replace(
            penalised(sparsity=3.0, block_dropout=0.1, column_dropout=0.1), weight_decay=2.0
        )
        sparse = penalised(sparsity=10.0, block_dropout=0.2)
        gentle = replace(penalised(block_dropout=0.3), learning_rate=plain.learning_rate / 4)

        if self.of_backbone:  # its features are smooth, all of some use, and nearly linear
            bent = penalised(block_dropout=0.1, column_dropout=0.4)
            return Candidate(template, gentle, linear), Candidate(template, bent)
        candidates = [
            Candidate(embedded(128 if self.is_large else 48), stepped),
            Candidate(template, plain),
        ]
        if not self.is_large:
            candidates.append(Candidate(embedded(48), noisy, loud_ramps))
        # These two starts cannot be cut short, so a tight time limit goes without them.
        start_seconds = 15 + min(self.rows, START_ROWS) * self.columns / 10_000
        if (self.order.options.time_limit or math.inf) > start_seconds:
            if not self.is_large or self.columns > 20:
                candidates.append(Candidate(embedded(32), sparse, screened))
            if self.rows < 200 * self.columns:
                candidates.append(Candidate(embedded(32), gentle, linear))
        return tuple(candidates)

    def _search(self, space: SearchSpace, steps: int) -> SearchPlan:
        growth = self._growth(0.2)
        settings = SearchSettings(steps=self.steps(steps * growth), batch_size=self.batch_size)
        return self.search_plan(space, settings, 400 * growth, _VAE_WIDTH)

    def _growth(self, power: float) -> float:
        return math.pow(max(1.0, self.rows / _SMALL_TABLE), power)
