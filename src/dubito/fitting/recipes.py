"""A recipe for each method: it turns the user's settings and the table's size into a plan."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from dubito.architecture import ACTIVATIONS, Architecture, Layer
from dubito.config import Config, FitOptions
from dubito.data.training import TrainingSet
from dubito.errors import DubitoWarning, InputError
from dubito.fitting.budget import Budget
from dubito.fitting.plan import Candidate, Plan, SearchPlan
from dubito.fitting.starts import START_ROWS, Start, cold, linear, screened
from dubito.fitting.training import Schedule
from dubito.nn.objectives import TrainingLoss
from dubito.search.controller import HalfNormalNoise
from dubito.search.searcher import WARM_UP, SearchSettings
from dubito.search.space import SearchSpace

# Wang et al., tables 1 and 8, and section 4.
_MLP_WIDTH, _MLP_DEPTH = 32, 3
_PUBLISHED_WIDTHS = (0.5, 1.0, 1.5, 2.0, 4.0, 6.0, 8.0)
_PUBLISHED_ACTIVATIONS = tuple(name for name in ACTIVATIONS if name != "silu")
_PUBLISHED_RATES = (1e-2, 1e-3, 1e-4)
_DRAWS = 10

T = TypeVar("T")


class Order:
    """What the user asked for. It remembers which settings a recipe looked at."""

    def __init__(self, options: FitOptions, data: TrainingSet) -> None:
        self.method, self.groups = options.method, len(np.unique(data.groups))
        self.columns = data.table.numbers.shape[1] + data.table.codes.shape[1]
        # A head start cannot be cut short, so a tight time limit goes without.
        start_seconds = 15 + min(len(data), START_ROWS) * self.columns / 10_000
        self.has_time_for_starts = options.time_limit is None or options.time_limit > start_seconds
        self.budget = Budget(len(data), options.effort, options.config.epochs)
        self._given: dict[str, Any] = options.config.to_json()
        self.unused = set(self._given) - {"template", "epochs"}

    def get(self, name: str, default: T) -> T:
        assert hasattr(Config, name), name
        self.unused.discard(name)
        return cast(T, self._given.get(name, default))

    def layer(self, base_width: int) -> Layer:
        """The one hidden layer shape of a method that does not search."""
        widths, activations = self.get("widths", (1.0,)), self.get("activations", ("relu",))
        if len(widths) > 1 or len(activations) > 1:
            raise InputError(
                f"Method {self.method!r} does not search, so it takes one width and one "
                f"activation, not {list(widths)} and {list(activations)}. Or use 'nas' or 'auto'."
            )
        return Layer(max(1, round(base_width * widths[0])), activations[0])

    def bayesian_layers(self, options: range) -> tuple[int, ...]:
        """The user's number of Bayesian layers, or else all the `options`."""
        chosen = self.get("bayesian_layers", cast(int | None, None))
        if chosen is not None and chosen > options[-1]:
            raise InputError(
                f"bayesian_layers is {chosen}, but method {self.method!r} has at most "
                f"{options[-1]} layers that can be Bayesian."
            )
        return tuple(options) if chosen is None else (chosen,)

    def schedule(self, steps: int, loss: TrainingLoss, rate: float = 4e-3) -> Schedule:
        schedule = Schedule(
            steps=self.budget.steps(steps),
            batch_size=self.budget.batch_size,
            learning_rate=self.get("learning_rate", rate),
            loss=loss,
        )
        if self.budget.as_published:
            return replace(schedule, weight_decay=0.0, patience=None)
        return schedule


def make_plan(options: FitOptions, data: TrainingSet) -> Plan:
    """The plan of `options.method` for a table of this size."""
    order = Order(options, data)
    plan = _RECIPES[options.method](order)
    if order.unused:
        warnings.warn(
            f"Method {options.method!r} has no use for {', '.join(sorted(order.unused))}.",
            DubitoWarning,
            stacklevel=2,
        )
    return plan


def _plain(order: Order) -> Plan:
    return _mlp_plan(order, order.layer(_MLP_WIDTH))


def _ensemble(order: Order) -> Plan:
    return _mlp_plan(order, order.layer(_MLP_WIDTH), members=order.get("members", 10))


def _dropout(order: Order) -> Plan:
    plan = _mlp_plan(order, order.layer(_MLP_WIDTH), dropout=order.get("dropout", 0.1))
    return replace(plan, draws=order.get("draws", _DRAWS))


def _bayes(order: Order) -> Plan:
    last_n = max(order.bayesian_layers(range(_MLP_DEPTH + 2)))
    kl_weight = _kl_weight(order)
    plan = _mlp_plan(order, order.layer(_MLP_WIDTH), kl_weight, bayesian_layers=last_n)
    return replace(plan, draws=order.get("draws", _DRAWS))


def _nas(order: Order) -> Plan:
    plan = _mlp_plan(order, Layer(_MLP_WIDTH), _kl_weight(order))
    # With no Bayesian layer there is no epistemic answer, so only the published space has that.
    fewest = 0 if order.budget.as_published else 1
    space = SearchSpace(
        plan.candidates[0].architecture,
        order.get("widths", _PUBLISHED_WIDTHS),
        order.get("activations", _PUBLISHED_ACTIVATIONS),
        order.bayesian_layers(range(fewest, _MLP_DEPTH + 2)),
    )
    return replace(
        plan,
        search=_search_plan(order, space, steps=1200),
        draws=order.get("draws", _DRAWS),
        calibrate_spread=not order.budget.as_published,
    )


def _dun(order: Order) -> Plan:
    block = order.layer(100)
    architecture = Architecture(
        family="depth",
        layers=(block,) * order.get("max_depth", 10),
        stream_width=block.width,
        skips=order.get("skips", True),
        noise=order.get("noise", "constant" if order.budget.as_published else "input"),
    )
    loss = TrainingLoss(depth_objective=order.get("depth_objective", "elbo"))
    schedule = replace(
        order.schedule(2000, loss, rate=2e-3),
        depth_prior=order.get("depth_prior", "uniform"),
        depth_travel=6.0,
    )
    # The marginal likelihood has no variational posterior to learn.
    exact = loss.depth_objective == "marginal"
    return Plan(
        candidates=(Candidate(architecture, schedule),),
        exact_posterior=exact or order.get("depth_posterior", "variational") == "exact",
        prune=order.get("prune", None),
    )


def _auto(order: Order) -> Plan:
    large = order.budget.is_large
    width = 96 if large else 64
    template = Architecture(
        family="joint",
        layers=(Layer(width, "silu"),) * order.get("max_depth", 2),
        stream_width=width,
        tail=Layer(width // 2, "silu"),
        bayesian_layers=1,
        noise=order.get("noise", "input"),
        members=order.get("members", min(5 if large else 8, order.groups)),
    )
    loss = TrainingLoss(kl_weight=order.get("kl_weight", 0.05), emphasis=0.5)

    schedule = order.schedule(1500, loss)
    schedule = replace(schedule, depth_prior=order.get("depth_prior", "uniform"))

    def candidate(bins: int, sparsity: float, dropout: float, start: Start = cold) -> Candidate:
        penalised = replace(loss, sparsity=sparsity, block_dropout=dropout)
        return Candidate(replace(template, bins=bins), replace(schedule, loss=penalised), start)

    candidates = [
        candidate(bins=128 if large else 48, sparsity=3.0, dropout=0.1),
        candidate(bins=0, sparsity=0.0, dropout=0.0),
    ]
    if order.has_time_for_starts and (not large or order.columns > 20):
        candidates.append(candidate(bins=32, sparsity=10.0, dropout=0.2, start=screened))
    if order.has_time_for_starts and order.budget.rows < 300 * order.columns:
        gentle = candidate(bins=32, sparsity=0.0, dropout=0.3, start=linear)
        rate = schedule.learning_rate / 4
        candidates.append(replace(gentle, schedule=replace(gentle.schedule, learning_rate=rate)))
    space = SearchSpace(
        template,
        order.get("widths", (0.5, 1.0, 1.5)),
        order.get("activations", ("silu", "relu", "elu")),
        order.bayesian_layers(range(1, 3)),
    )
    return Plan(
        candidates=tuple(candidates),
        trial_share=0.2,
        search=_search_plan(order, space, steps=400),
        by_folds=True,
        prune=order.get("prune", "mode"),
        draws=order.get("draws", 2 if template.members > 1 else _DRAWS),
        may_bend_target=True,
    )


def _mlp_plan(order: Order, layer: Layer, kl_weight: float = 1.0, **shape: Any) -> Plan:
    """The MLP template at the usual rate or, as published, at the best of three."""
    architecture = Architecture(
        layers=(layer,) * _MLP_DEPTH, noise=order.get("noise", "input"), **shape
    )
    loss = TrainingLoss(kl_weight=kl_weight, emphasis=0.0 if order.budget.as_published else 0.5)
    rates = _PUBLISHED_RATES if order.budget.as_published else (4e-3,)
    schedules = dict.fromkeys(order.schedule(3000, loss, rate) for rate in rates)
    return Plan(candidates=tuple(Candidate(architecture, schedule) for schedule in schedules))


def _kl_weight(order: Order) -> float:
    """On a few hundred rows the true bound keeps a deep Bayesian tail at its prior."""
    return order.get("kl_weight", 1.0 if order.budget.as_published else 0.1)


def _search_plan(order: Order, space: SearchSpace, steps: int) -> SearchPlan:
    budget = order.budget
    settings = SearchSettings(steps=budget.steps(steps, growth=0.2), batch_size=budget.batch_size)
    if budget.as_published:
        settings = replace(
            settings,
            learning_rate=1e-4,
            controller_rate=1e-3,
            steps_per_update=1,
            exploration=HalfNormalNoise(epochs=budget.published_epochs * (1 - WARM_UP)),
            draws=_DRAWS,
            alpha=0.01,
            gamma=0.01,
        )
    settings = replace(
        settings,
        learning_rate=order.get("learning_rate", settings.learning_rate),
        controller=order.get("controller", settings.controller),
        alpha=order.get("alpha", settings.alpha),
        gamma=order.get("gamma", settings.gamma),
    )
    return SearchPlan(
        space=space,
        settings=settings,
        vae_steps=budget.steps(400, growth=0.2),
        vae_rate=1e-4 if budget.as_published else 2e-3,
        beta=order.get("beta", 1.0),
    )


_RECIPES: dict[str, Callable[[Order], Plan]] = {
    "auto": _auto,
    "nas": _nas,
    "dun": _dun,
    "ensemble": _ensemble,
    "dropout": _dropout,
    "bayes": _bayes,
    "plain": _plain,
}
