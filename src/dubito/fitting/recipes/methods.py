"""The seven methods, whatever the kind of data."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from dubito.architecture import Architecture
from dubito.config import FitOptions
from dubito.data.encoded import EncodedTable
from dubito.data.training import TrainingSet
from dubito.errors import DubitoWarning, InputError
from dubito.fitting.plan import Candidate, Plan
from dubito.fitting.recipes.defaults import DRAWS, Defaults
from dubito.fitting.recipes.images import ImageDefaults
from dubito.fitting.recipes.order import Order
from dubito.fitting.recipes.tables import TableDefaults
from dubito.nn.objectives import TrainingLoss

_PUBLISHED_RATES = (1e-2, 1e-3, 1e-4)


def make_plan(options: FitOptions, data: TrainingSet) -> Plan:
    """The plan of `options.method` for data of this kind and size."""
    order, inputs = Order(options, data), data.inputs
    defaults = (
        TableDefaults(order, inputs)
        if isinstance(inputs, EncodedTable)
        else ImageDefaults(order, inputs)
    )
    plan = _RECIPES[options.method](defaults)
    if order.unused:
        warnings.warn(
            f"Method {options.method!r} has no use for {', '.join(sorted(order.unused))}.",
            DubitoWarning,
            stacklevel=2,
        )
    return plan


def _plain(defaults: Defaults) -> Plan:
    return _chain_plan(defaults, defaults.order.unsearched(defaults.chain()))


def _ensemble(defaults: Defaults) -> Plan:
    member = defaults.order.unsearched(defaults.chain())
    return _chain_plan(defaults, replace(member, members=defaults.order.get("members", 10)))


def _dropout(defaults: Defaults) -> Plan:
    order = defaults.order
    architecture = replace(order.unsearched(defaults.chain()), dropout=order.get("dropout", 0.1))
    return replace(_chain_plan(defaults, architecture), draws=order.get("draws", DRAWS))


def _bayes(defaults: Defaults) -> Plan:
    order = defaults.order
    fixed = order.unsearched(defaults.chain())
    last_n = max(order.bayesian_layers(range(len(fixed.hidden) + 2)))
    plan = _chain_plan(defaults, replace(fixed, bayesian_layers=last_n), _kl_weight(order))
    return replace(plan, draws=order.get("draws", DRAWS))


def _nas(defaults: Defaults) -> Plan:
    order = defaults.order
    plan = _chain_plan(defaults, defaults.chain(), _kl_weight(order))
    template = plan.candidates[0].architecture
    # With no Bayesian layer there is no epistemic answer, so only the published space has that.
    fewest = 0 if order.as_published else 1
    return replace(
        plan,
        search=defaults.search(
            template, order.bayesian_layers(range(fewest, len(template.hidden) + 2))
        ),
        draws=order.get("draws", DRAWS),
        calibrate_spread=not order.as_published,
    )


def _dun(defaults: Defaults) -> Plan:
    order = defaults.order
    architecture = replace(
        order.unsearched(defaults.depth()),
        noise=order.get("noise", "constant" if order.as_published else "input"),
    )
    loss = TrainingLoss(depth_objective=order.get("depth_objective", "elbo"))
    schedule = replace(
        defaults.as_ordered(defaults.schedule(architecture, loss)),
        depth_prior=order.get("depth_prior", "uniform"),
        depth_travel=6.0,
    )
    posterior = order.get(
        "depth_posterior", "exact" if loss.depth_objective == "marginal" else "variational"
    )
    if (loss.depth_objective, posterior) == ("marginal", "variational"):
        raise InputError(
            "The marginal likelihood trains no variational posterior. Set depth_posterior to "
            "'exact', or depth_objective to 'elbo'."
        )
    return Plan(
        candidates=(Candidate(architecture, schedule),),
        exact_posterior=posterior == "exact",
        prune=order.get("prune", None),
    )


def _chain_plan(defaults: Defaults, architecture: Architecture, kl_weight: float = 1.0) -> Plan:
    """At the usual learning rate or, as published, at the best of three."""
    order = defaults.order
    architecture = replace(architecture, noise=order.get("noise", "input"))
    loss = TrainingLoss(kl_weight=kl_weight, emphasis=0.0 if order.as_published else 0.5)
    usual = defaults.schedule(architecture, loss)
    rates = _PUBLISHED_RATES if order.as_published else (usual.learning_rate,)
    schedules = dict.fromkeys(defaults.as_ordered(replace(usual, learning_rate=r)) for r in rates)
    return Plan(candidates=tuple(Candidate(architecture, schedule) for schedule in schedules))


def _kl_weight(order: Order) -> float:
    """On a few hundred rows the true bound keeps a deep Bayesian tail at its prior."""
    return order.get("kl_weight", 1.0 if order.as_published else 0.1)


_RECIPES: dict[str, Callable[[Defaults], Plan]] = {
    "auto": lambda defaults: defaults.auto(),
    "nas": _nas,
    "dun": _dun,
    "ensemble": _ensemble,
    "dropout": _dropout,
    "bayes": _bayes,
    "plain": _plain,
}
