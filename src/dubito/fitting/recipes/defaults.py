"""What the recipes need from a kind of data: its templates, schedules and search spaces."""

from abc import ABC, abstractmethod
from dataclasses import replace

from dubito.architecture import ACTIVATIONS, Architecture
from dubito.fitting.plan import Plan, SearchPlan
from dubito.fitting.recipes.order import Order
from dubito.fitting.training import Schedule
from dubito.nn.objectives import TrainingLoss
from dubito.search.controller import HalfNormalNoise
from dubito.search.searcher import SearchSettings
from dubito.search.space import SearchSpace

# Wang et al., table 1 and section 4.
PUBLISHED_WIDTHS = (0.5, 1.0, 1.5, 2.0, 4.0, 6.0, 8.0)
PUBLISHED_ACTIVATIONS = tuple(name for name in ACTIVATIONS if name != "silu")
PUBLISHED_EPOCHS = 100
DRAWS = 10

_PUBLISHED_NOISE = 0.1
_COST_WEIGHT = 0.005  # a network twice as dear must win by 0.0035 nats

EFFORT_FACTORS = {"quick": 0.25, "standard": 1.0, "thorough": 3.0}


class Defaults(ABC):
    """Work is counted in steps and never in seconds, so that a seed gives one model."""

    def __init__(self, order: Order) -> None:
        self.order, self.rows = order, len(order.data)

    @property
    @abstractmethod
    def batch_size(self) -> int: ...

    @abstractmethod
    def chain(self) -> Architecture:
        """The template of the baselines and of `nas`."""

    @abstractmethod
    def depth(self) -> Architecture:
        """The template of `dun`."""

    @abstractmethod
    def schedule(self, template: Architecture, loss: TrainingLoss) -> Schedule:
        """How to train a network of that shape, before the user's and the paper's settings."""

    @abstractmethod
    def search(self, template: Architecture, bayesian_layers: tuple[int, ...]) -> SearchPlan:
        """The search of `nas`."""

    @abstractmethod
    def auto(self) -> Plan:
        """The whole plan of `auto`."""

    def steps(self, standard: float) -> int:
        """For a stage that takes `standard` steps at the standard effort."""
        options = self.order.options
        if options.config.epochs or self.order.as_published:
            return (options.config.epochs or PUBLISHED_EPOCHS) * -(-self.rows // self.batch_size)
        return round(standard * EFFORT_FACTORS[options.effort])

    def as_ordered(self, schedule: Schedule) -> Schedule:
        schedule = replace(
            schedule, learning_rate=self.order.get("learning_rate", schedule.learning_rate)
        )
        if self.order.as_published:
            return replace(schedule, weight_decay=0.0, muon_boost=0.0, patience=None)
        return schedule

    def search_plan(
        self, space: SearchSpace, settings: SearchSettings, vae_steps: float, vae_width: int
    ) -> SearchPlan:
        """With the paper's settings over `settings` if they are asked for, and then the user's."""
        order = self.order
        if order.as_published:
            settings = replace(
                settings,
                learning_rate=1e-4,
                controller_rate=1e-3,
                steps_per_update=1,
                draws=DRAWS,
                alpha=0.01,
                gamma=0.01,
            )
        else:
            settings = settings.with_paced_controller()
        settings = replace(
            settings,
            learning_rate=order.get("learning_rate", settings.learning_rate),
            controller=order.get("controller", settings.controller),
            alpha=order.get("alpha", settings.alpha),
            gamma=order.get("gamma", settings.gamma),
            cost_weight=order.get("cost_weight", 0.0 if order.as_published else _COST_WEIGHT),
            controller_rate=order.get("controller_rate", settings.controller_rate),
            warm_up=order.get("warm_up", settings.warm_up),
        )
        noise = order.get("exploration_noise", _PUBLISHED_NOISE if order.as_published else None)
        if noise is not None:
            epochs = (order.options.config.epochs or PUBLISHED_EPOCHS) * (1 - settings.warm_up)
            settings = replace(settings, exploration=HalfNormalNoise(epochs, noise))
        return SearchPlan(
            space=space,
            settings=settings,
            vae_steps=self.steps(vae_steps),
            vae_width=vae_width,
            vae_rate=1e-4 if order.as_published else 2e-3,
            beta=order.get("beta", 1.0),
        )
