"""Every size and rate of a fit, resolved once.

Each layer overrules the one before: the defaults of `Recipe`, the kind of data, the method, the
effort, and the user's `Config`. Work is counted in steps and never in seconds, so that a seed gives
one model.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from dubito.architecture import ACTIVATIONS, Family, OwnArchitecture, Shape
from dubito.config import ControllerKind, DepthObjective, FitOptions, Noise, PruningRule
from dubito.errors import InputError, warn
from dubito.fit.training import Schedule

EFFORT_FACTORS = {"quick": 0.25, "standard": 1.0, "thorough": 3.0, "paper": 1.0}
PUBLISHED_EPOCHS = 100

LARGEST_SIDE = 40
"""Of the images that the templates were made for. Strided layers bring larger ones down to it."""

_EVERY_LAYER = 1_000  # as a length of Bayesian tail: more than any network has
_SMALL_TABLE, _LARGE_TABLE = 2_000, 6_000  # rows; from the first on, the steps grow
_TINY_TABLE = 800  # independent rows; with more, the blocks of a DUN need their whole rate
_VALUES_PER_BATCH = 100_000_000  # of all the layers' outputs in the user's network
_SMALL_NETWORK = 100_000  # weights; a larger one of the user's gets a lower rate

# The settings of `Config` that each method has a use for.
_TRAINING = {"template", "widths", "activations", "kernels", "noise", "epochs", "learning_rate"}
_BAYESIAN = {"bayesian_layers", "kl_weight", "draws"}
_DEPTH = {"max_depth", "depth_prior", "prune"}
_CONTROLLER = {"controller", "controller_rate", "warm_up", "exploration_noise", "alpha", "gamma"}
_SEARCH = _TRAINING | _BAYESIAN | _CONTROLLER | {"beta", "cost_weight"}
_USES = {
    "plain": _TRAINING,
    "ensemble": _TRAINING | {"members"},
    "mimo": _TRAINING | {"members"},
    "dropout": _TRAINING | {"dropout", "draws"},
    "laplace": _TRAINING | {"draws"},
    "bayes": _TRAINING | _BAYESIAN,
    "dun": _TRAINING | _DEPTH | {"skips", "depth_objective", "depth_posterior"},
    "nas": _SEARCH | {"outlier_weight"},
    "auto": _SEARCH | _DEPTH | {"members", "outlier_weight"},
}


@dataclass(frozen=True, kw_only=True)
class Recipe(Schedule):
    """A field that `Config` also has means what it does there."""

    # The network, and the options of a search
    family: Family = "chain"
    template: str = ""
    widths: Sequence[float] = (1.0,)
    activations: Sequence[str] = ()  # none: the template's own, as with the kernels
    kernels: Sequence[int] = ()
    tails: Sequence[int] = (0,)  # how many of the last layers are Bayesian
    max_depth: int | None = None
    skips: bool = True
    members: int = 1
    draws: int = 10  # as in Wang et al.
    dropout: float = 0.0
    noise: Noise = "input"
    most_cost: float = math.inf  # of a searched network, in multiples of the template's
    cost_weight: float = 0.005  # twice the cost must gain ln(2) times so many nats

    # Its training
    other_rates: Sequence[float] = ()  # tried beside `learning_rate`
    kl_weight: float = 0.1  # on a few hundred rows, 1 keeps a deep Bayesian tail at its prior
    beta_nll: float = 0.5
    outlier_weight: float = 0.0
    depth_objective: DepthObjective = "elbo"
    depth_posterior: Literal["variational", "exact"] | None = None  # None suits the objective
    prune: PruningRule | None = None
    is_published: bool = False

    # The VAE that makes outliers
    vae_steps: int = 0
    vae_width: int = 128
    vae_rate: float = 2e-3
    vae_augmentations: tuple[str, ...] = ()  # none, since it has few steps
    beta: float = 1.0

    # The search of `nas`
    controller: ControllerKind | None = None  # None for no such search
    search_steps: int = 0
    search_batch: int = 0
    search_rate: float = 3e-3  # of the shared weights
    search_draws: int = 8  # with fewer, variances differ more by chance than NLLs do by path
    finalist_share: float = 1.0  # of the steps, for which each finalist trains alone
    controller_rate: float | None = None  # None suits the length of the search
    warm_up: float = 0.2
    exploration_noise: float | None = None  # None for our own way to explore
    # None balances the terms of the objective. At the published 0.01 the variances hardly count.
    alpha: float | None = None
    gamma: float | None = None

    # The teacher and the students of `auto`. A rung of a halving is a share of the steps.
    teacher_rungs: Sequence[float] = (1.0,)
    teacher_time: float = 0.2  # its share of a time limit
    experts: Sequence[str] = ()  # that join the teacher's networks
    transfer_rows: int = 0
    student: Schedule | None = None  # of a student's distillation
    student_rungs: Sequence[float] = ()
    tunes_student: bool = False  # whether it then learns the targets

    @property
    def distils(self) -> bool:
        """Whether this is `auto` with a teacher and a student."""
        return self.family == "joint" and self.controller is None


def for_table(options: FitOptions, rows: int, groups: int, *, has_classes: bool) -> Recipe:
    """For the templates of tables, and of a backbone's features."""
    growth, is_large = max(1.0, rows / _SMALL_TABLE), rows >= _LARGE_TABLE
    batch_size = 256 if is_large else 128
    if options.effort == "paper":  # the published rates are low, and need the steps
        batch_size = 128 if is_large else 32
    base = _of_method(options)
    steps, rate = {"chain": (3000, 4e-3), "depth": (2000, 2e-3), "joint": (1500, 4e-3)}[base.family]
    recipe = replace(
        base,
        template="mlp",
        steps=round(steps * growth**0.3),
        batch_size=batch_size,
        learning_rate=rate,
        max_depth=10 if base.family == "depth" else 2,
        vae_steps=round(400 * growth**0.2),
        search_steps=round(1200 * growth**0.2),
        search_batch=batch_size,
        finalist_share=0.5,
    )
    unused = {"kernels", "outlier_weight"}
    if options.method == "mimo":  # its subnetworks need room
        recipe = replace(recipe, widths=(1.5 * (options.config.members or base.draws),))
    is_tiny = rows < _SMALL_TABLE and groups < _TINY_TABLE
    if recipe.family == "depth" and is_tiny and options.effort != "paper":
        # The depths disagree because of their random start. Large steps, or the noise of a small
        # batch's statistics, make them one function. On more rows, small steps cost accuracy.
        share = max(0.1, (groups / _TINY_TABLE) ** 2)
        steps = round(steps * share**0.25)
        recipe = replace(recipe, steps=steps, batch_size=256, block_rate_factor=share)
    if recipe.family == "joint":
        # On a small table of numbers the folds' networks are often served, and each row counts.
        folds = 5 if has_classes or is_large or options.effort == "quick" else 8
        recipe = replace(recipe, members=min(folds, groups), draws=2)
    if recipe.distils:
        unused |= {"draws", "kl_weight"}
        recipe = replace(
            recipe,
            widths=(0.25, 1.0, 2.0),
            activations=("silu",),
            draws=options.config.members or recipe.members,  # a student has one for each fold
            muon_boost=5.0,
            weight_decay=recipe.weight_decay if is_large else 0.1,
            cost_weight=0.001,
            vae_steps=recipe.vae_steps // 2,  # these outliers need only lie around the rows
            # Classes need fewer steps: they are noisy, and trees take the sharp edges. A large
            # table needs more, and less weight decay.
            teacher_rungs=(0.08, (0.25 if has_classes else 0.6) * (1.5 if is_large else 1)),
            teacher_time=0.6,
            experts=("linear model", "boosted trees", *["pruned trees"] * has_classes),
            transfer_rows=30_000,
            student=Schedule(
                steps=round(700 * growth**0.3), batch_size=256, learning_rate=0.02, muon_boost=2.0
            ),
            student_rungs=(0.06, 0.15),
        )
    return _resolved(recipe, options, rows, ("mlp",), unused, has_classes=has_classes)


def for_images(options: FitOptions, rows: int, shape: Shape, *, has_classes: bool) -> Recipe:
    """For the templates of images that are learnt from scratch."""
    base, is_grey = _of_method(options), shape[2] == 1
    usual = "lenet" if is_grey and max(shape[:2]) <= LARGEST_SIDE else "resnet"
    is_lenet = (options.config.template or usual) == "lenet"
    batch_size = 128 if rows >= 5000 else 64
    # The LeNet of `auto` costs under half of the paper's, and spends the rest on more steps.
    most = 7200 if is_lenet and base.family == "joint" else 3600
    steps = round(np.clip(40 * rows / batch_size, 500, most))  # 40 epochs
    recipe = replace(
        base,
        template=usual,
        steps=steps,
        batch_size=batch_size,
        learning_rate=4e-3,
        weight_decay=0.1,
        muon_boost=6.0,
        patience=None,  # validation stalls until the rate declines
        favours_last=True,
        vae_steps=round(0.15 * min(steps, 3600)),
        vae_width=16 if is_grey else 32,
        search_steps=round(0.12 * np.clip(steps, 1800, 3600)),
        search_batch=batch_size // 2,
        search_draws=6,
        finalist_share=0.15,
    )
    if recipe.controller and options.effort == "paper":  # table 1, and appendix D
        recipe = replace(
            recipe,
            widths=recipe.widths if is_lenet else (0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5),
            kernels=(1, 3, 5),
            vae_width=2 * recipe.vae_width,
            vae_augmentations=("shift", "rotate", "zoom", "noise"),
            search_batch=batch_size,
        )
    elif recipe.controller:  # the widest published LeNet costs over 100 times the template
        recipe = replace(recipe, widths=recipe.widths[:4], kernels=(1, 3, 5), most_cost=1.5)
    if options.method == "nas" and has_classes and options.effort != "paper":
        # The architecture alone gives little variance on outliers, so the winner trains for it.
        recipe = replace(recipe, outlier_weight=0.05)
    if recipe.family == "joint":
        # More outlier exposure makes a tiny network give up on hard images of its own.
        exposure, depth = (0.02, 1) if is_lenet else (0.2, 2)
        recipe = replace(recipe, max_depth=depth, beta=2.0, outlier_weight=exposure)
    if recipe.distils:
        recipe = replace(
            _with_costly_rows(recipe),
            widths=(0.7, 1.0, 1.4),
            steps=round(1.3 * steps),  # the student is usually cheaper than the template
            cost_weight=0.02,
            teacher_rungs=(0.12,),
        )
    searches = recipe.controller or recipe.distils
    templates = ("lenet", "resnet") if searches else ("lenet", "resnet", "resnet50")
    unused = {"skips", "members"} if options.method == "auto" else {"skips"}
    if options.method == "nas" and not has_classes:  # a number's variance has no bound
        unused.add("outlier_weight")
    return _resolved(recipe, options, rows, templates, unused, has_classes=has_classes)


def for_own_network(
    options: FitOptions,
    rows: int,
    weights: int,
    values: int,
    *,
    is_trained: bool,
    has_classes: bool,
) -> Recipe:
    """For a network of so many `weights`, whose layers give so many `values` for one row."""
    base = _of_method(options)
    batch_size = int(np.clip(_VALUES_PER_BATCH // values, 8, 64 if rows < 10_000 else 128))
    # About 1e-3 for a million weights and 1e-4 for a hundred million, as is usual for Adam.
    rate = 3e-3 * math.sqrt(_SMALL_NETWORK / max(weights, _SMALL_NETWORK))
    epochs, fewest, most, rate = (5, 300, 1000, rate / 5) if is_trained else (20, 600, 3000, rate)
    steps = round(np.clip(epochs * rows / batch_size, fewest, most))
    recipe = replace(
        base,
        steps=steps,
        batch_size=batch_size,
        learning_rate=rate,
        patience=steps // 2,
        # On the training rows one more block nearly always helps, above all one that came trained.
        prune="validation",
    )
    if recipe.controller:
        recipe = replace(
            recipe,
            widths=(0.5, 1.0, 1.5),
            activations=(OwnArchitecture.KEPT, "relu", "silu", "elu"),
            tails=recipe.tails[:4],
            vae_steps=300,
            search_steps=150 if is_trained else 400,
            search_batch=max(batch_size // 2, 8),
            search_rate=rate,
            search_draws=4,
            finalist_share=0.15,
        )
    if recipe.distils:
        recipe = replace(_with_costly_rows(recipe), teacher_time=0.4)
    unused = {"template", "kernels", "skips", "outlier_weight"}
    unused |= {"beta"} if recipe.distils else set()
    unused |= {"members"} if options.method == "auto" else set()
    return _resolved(recipe, options, rows, (), unused, has_classes=has_classes)


def _with_costly_rows(recipe: Recipe) -> Recipe:
    """A teacher can label few such rows, so its student is then fine-tuned on the targets."""
    student = replace(recipe, steps=recipe.steps // 20, batch_size=recipe.batch_size // 2)
    return replace(
        recipe, transfer_rows=16_000, student=student, student_rungs=(0.3, 0.7), tunes_student=True
    )


def _of_method(options: FitOptions) -> Recipe:
    """What the method asks for on any data. The kind of data then sets the steps and the rate."""
    base, is_published = Recipe(steps=0, batch_size=0, learning_rate=0.0), options.effort == "paper"
    searched = replace(
        base,
        # A straight-through gate learns only whether a layer's output should be larger, and it
        # cannot see cost.
        controller="score",
        widths=(0.5, 1.0, 1.5, 2.0, 4.0, 6.0, 8.0),  # Wang et al., table 1
        activations=tuple(name for name in ACTIVATIONS if name != "silu"),
        # With no Bayesian layer there is no epistemic answer, so only the paper allows that.
        tails=range(0 if is_published else 1, _EVERY_LAYER),
    )
    has_controller = is_published or not _CONTROLLER.isdisjoint(options.config.to_json())
    joint = searched if has_controller else replace(base, tails=(1,))
    return {
        "auto": replace(joint, family="joint", kl_weight=0.05, prune="mode"),
        "nas": searched,
        # Antorán et al. slow q(depth) by using SGD. Under Adam, `depth_travel` does that.
        "dun": replace(base, family="depth", beta_nll=0.0, depth_travel=6.0),
        "ensemble": replace(base, members=10),
        "mimo": replace(base, draws=3),
        "dropout": replace(base, dropout=0.1),
        "bayes": replace(base, tails=(_EVERY_LAYER,)),
    }.get(options.method, base)


def _as_published(recipe: Recipe) -> Recipe:
    """Section 4 and appendices C, D and F of Wang et al., and the figures of Antorán et al."""
    recipe = replace(recipe, is_published=True, weight_decay=0.0, muon_boost=0.0, patience=None)
    if recipe.family == "depth":
        return replace(recipe, noise="constant")
    return replace(
        recipe,
        learning_rate=1e-2,
        other_rates=(1e-3, 1e-4),
        kl_weight=1.0,
        beta_nll=0.0,
        cost_weight=0.0,
        vae_rate=1e-4,
        search_rate=1e-4,
        search_draws=10,
        controller_rate=1e-3,
        exploration_noise=0.1,
        alpha=0.01,
        gamma=0.01,
    )


def _resolved(
    recipe: Recipe,
    options: FitOptions,
    rows: int,
    templates: Sequence[str],
    unused: set[str],
    *,
    has_classes: bool,
) -> Recipe:
    """At the effort, and under the user's settings. None of those is ignored in silence."""
    method, given = options.method, options.config.to_json()
    uses = _USES.get(method, _TRAINING) - unused - ({"noise"} if has_classes else set())
    if ignored := sorted(given.keys() - uses):
        warn(f"Method {method!r} has no use for {', '.join(ignored)} on this data.")
    if options.teachers and not recipe.experts:
        raise InputError(
            "teachers join the teacher of method 'auto' on a table or a backbone's features, and "
            "this fit has none. Leave them out."
        )
    given = {name: value for name, value in given.items() if name in uses}
    _check(given, method, templates, searches=bool(recipe.controller or recipe.distils))

    if options.effort == "paper":
        recipe, given = _as_published(recipe), {"epochs": PUBLISHED_EPOCHS} | given
    epochs, per_epoch = given.pop("epochs", None), -(-rows // recipe.batch_size)

    def scaled(steps: int, power: float = 1.0) -> int:
        usual = math.ceil(steps * EFFORT_FACTORS[options.effort] ** power)
        return int(epochs * per_epoch) if epochs and steps else usual

    if method == "mimo" and "members" in given:  # they lie along the axis of the draws
        given["draws"] = given.pop("members")
    if "bayesian_layers" in given:
        given["tails"] = (given.pop("bayesian_layers"),)
    if "learning_rate" in given:
        given.update(search_rate=given["learning_rate"], other_rates=(), block_rate_factor=1.0)
    for name in ("steps", "vae_steps", "search_steps"):
        given[name] = scaled(getattr(recipe, name))
    if student := recipe.student:  # its steps follow the square root of the effort
        if recipe.tunes_student:
            rate = given.get("learning_rate", recipe.learning_rate)
            student = replace(student, learning_rate=rate)
        given["student"] = student = replace(student, steps=scaled(student.steps, 0.5))
        most = math.ceil(recipe.transfer_rows * EFFORT_FACTORS[options.effort] ** 0.5)
        given["transfer_rows"] = min(most, student.steps * student.batch_size)
    return replace(recipe, **given)


def _check(given: dict[str, Any], method: str, templates: Sequence[str], *, searches: bool) -> None:
    if (template := given.get("template")) and template not in templates:
        raise InputError(
            f"Template {template!r} does not suit method {method!r} on this kind of "
            f"data. Choose from {', '.join(templates)}."
        )
    for name in ("widths", "activations", "kernels"):
        if len(values := given.get(name, ())) > 1 and not searches:
            raise InputError(
                f"Method {method!r} does not search, so {name} takes one value, "
                f"not {list(values)}. Or use method 'nas' or 'auto'."
            )
