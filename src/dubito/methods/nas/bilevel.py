"""The bi-level loop: shared weights learn on training rows, the controller on validation rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice, repeat
from typing import NamedTuple, Self, cast, final

import numpy as np
import torch
from torch import Tensor

from dubito.architecture import Architecture, Shape
from dubito.config import ControllerKind
from dubito.fit.candidates import DRAWS
from dubito.fit.cost import multiply_adds
from dubito.fit.problem import PUBLISHED_EPOCHS, Problem, SearchScale
from dubito.fit.space import SearchSpace
from dubito.fit.stage import Batches, Stage, descend
from dubito.methods.nas.controller import Controller, Exploration, HalfNormalNoise, UniformMixture
from dubito.nn.head import Sampling
from dubito.nn.inputs import Batch, Examples, Rows, joined
from dubito.nn.network import Network
from dubito.nn.objectives import TrainingLoss, draw_variance, mixture_nll
from dubito.runtime.record import SearchPoint

PATHS = 4  # compared on one batch in each update of the controller
_UPDATES_TO_SETTLE = 100  # at the default rate
_FEWEST_UPDATES = 200  # of `nas`, where the steps allow
_PATHS_TO_BALANCE, _UPDATES_PER_BALANCE = 16, 40
_BATCHES_PER_RANDOM_PATH = 8
_TRIES_PER_PATH = 50
_HISTORY_POINTS = 50
_COST_WEIGHT = 0.005  # a network twice as dear must win by 0.0035 nats
_FORWARD_SHARE = 1 / 3  # of a training step
_PATHS_TO_FORECAST = 200


class Terms(NamedTuple):
    """What the controller minimises (equation 4), for one path or along an axis of paths."""

    nll: Tensor
    ordinary_variance: Tensor
    outlier_variance: Tensor

    def loss(self, alpha: float, gamma: float) -> Tensor:
        return self.nll + alpha * self.ordinary_variance - gamma * self.outlier_variance

    def balance(self) -> float:
        """The alpha and gamma at which the variances differ among paths as much as the NLL.

        Only differences between paths move the controller, and a regression NLL has no natural
        zero, so the terms are compared by their spread and not by their level.
        """
        variance_spread = _spread(self.ordinary_variance) + _spread(self.outlier_variance)
        return _spread(self.nll) / variance_spread if variance_spread > 1e-12 else 0.0


def measure(
    network: Network,
    path: Architecture,
    validation: Examples[Batch],
    outliers: Batch,
    sampling: Sampling,
) -> Terms:
    """Run one path on ordinary rows and on outliers, in one batch."""
    outputs = network(joined(validation.inputs, outliers), sampling, path)
    ordinary, foreign = outputs.tensor_split([len(validation)], dim=-2)
    return Terms(
        nll=mixture_nll(network, ordinary, validation)[0] / validation.weights.sum(),
        ordinary_variance=draw_variance(network, ordinary),
        outlier_variance=draw_variance(network, foreign),
    )


def _spread(values: Tensor) -> float:
    return float((values - values.mean()).abs().mean())


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """How a search runs. An `alpha` or `gamma` of None is balanced after the warm-up."""

    scale: SearchScale
    beta: float = 1.0  # widens the code of the VAE
    vae_rate: float = 2e-3
    learning_rate: float = 3e-3
    loss: TrainingLoss = field(default_factory=TrainingLoss)
    controller: ControllerKind = "score"
    warm_up: float = 0.2  # share of the search in which paths are uniform and the controller rests
    controller_rate: float = 2e-4
    steps_per_update: int = 4  # of the weights, for each one of the controller
    steps_per_widest: int = 0  # for each one at the full widths: the sandwich rule; 0 for none
    exploration: Exploration = field(default_factory=UniformMixture)
    alpha: float | None = None
    gamma: float | None = None
    cost_weight: float = 0.0  # nats that a path may lose for each factor of e that it saves

    @classmethod
    def of(cls, problem: Problem, template: Architecture, *, beta: float = 1.0) -> Self:
        """Ours or the paper's, under the user's."""
        get, usual = problem.settings.get, cls(scale=problem.search_scale(template))
        if template.family == "chain":  # its space is far larger than that of a `joint` network
            often = int(usual.steps_per_update * usual.updates / _FEWEST_UPDATES)
            scale = usual.scale._replace(draws=2 * usual.scale.draws)
            usual = replace(
                usual, scale=scale, steps_per_update=min(max(often, 1), 4), steps_per_widest=3
            )
        if problem.settings.as_published:  # section 4, and appendices D and F
            scale = usual.scale._replace(draws=DRAWS)
            usual = replace(
                usual, scale=scale, vae_rate=1e-4, steps_per_update=1, steps_per_widest=0
            )
        # Slower in a long search, or the controller would settle early, on noise.
        pace = _UPDATES_TO_SETTLE / max(usual.updates, _UPDATES_TO_SETTLE)
        warm_up, exploration = get("warm_up", usual.warm_up), usual.exploration
        if (noise := get("exploration_noise", cast(float | None, None), published=0.1)) is not None:
            exploration = HalfNormalNoise(get("epochs", PUBLISHED_EPOCHS) * (1 - warm_up), noise)
        return replace(
            usual,
            beta=get("beta", beta),
            learning_rate=get("learning_rate", usual.scale.learning_rate, published=1e-4),
            controller=get("controller", usual.controller),
            controller_rate=get("controller_rate", pace * usual.controller_rate, published=1e-3),
            warm_up=warm_up,
            exploration=exploration,
            alpha=get("alpha", usual.alpha, published=0.01),
            gamma=get("gamma", usual.gamma, published=0.01),
            cost_weight=get("cost_weight", _COST_WEIGHT, published=0.0),
        )

    @property
    def updates(self) -> float:
        """Of the controller, in the whole search."""
        return (1 - self.warm_up) * self.scale.steps / self.steps_per_update

    def paced_for(self, useful_steps: float) -> Self:
        """Slow the shared weights down, so that paths are not compared on how they overfit."""
        pace = min(1.0, max(0.1, 2 * useful_steps / self.scale.steps))
        return replace(self, learning_rate=pace * self.learning_rate)

    def multiply_adds(self, space: SearchSpace, shape: Shape) -> float:
        """Roughly, over all the rows of the search and of training an average path."""
        size = (_PATHS_TO_FORECAST, len(space.option_counts))
        paths = np.random.default_rng(0).integers(space.option_counts, size=size).tolist()
        each = float(np.mean([multiply_adds(space.architecture(path), shape) for path in paths]))
        # Each path runs on a batch and a half; about half of the paths repeat it for every draw.
        judging = PATHS * 1.5 * _FORWARD_SHARE * self.scale.draws / 2 * self.updates
        return each * self.scale.batch_size * (2 * self.scale.steps + judging)


@final
class Search(Stage):
    """Trains `network`, built at `space.widest`, and a controller that chooses paths in it."""

    balance: Tensor  # NaN until the warm-up ends
    history: Tensor  # [point, sums of the three terms and the entropy, then their count]

    def __init__(
        self,
        space: SearchSpace,
        network: Network,
        rows: tuple[Examples[Rows], Examples[Rows]],
        outliers: Batch,
        settings: SearchSettings,
        generator: torch.Generator,
    ) -> None:
        super().__init__(generator)
        self.space, self.network, self.settings = space, network, settings
        (self.training_rows, self.validation_rows), self.outliers = rows, outliers
        self.controller = Controller(space.option_counts, generator)
        self.training_batches = Batches(len(self.training_rows), settings.scale.batch_size)
        self.validation_batches = Batches(len(self.validation_rows), settings.scale.batch_size)
        self.outlier_batches = Batches(len(outliers[0]), settings.scale.batch_size // 2)
        self.register_buffer("balance", torch.tensor(torch.nan))
        self.register_buffer("history", torch.zeros(_HISTORY_POINTS, 5))
        # Every exit must stay trained while paths are compared, so the depth posterior rests.
        network.posterior.requires_grad_(False)
        self.optimisers = [
            torch.optim.Adam(network.parameters(), settings.learning_rate, fused=True),
            torch.optim.Adam(self.controller.parameters(), settings.controller_rate, fused=True),
        ]

    def step(self, index: int, done: float) -> None:
        every = self.settings.steps_per_widest
        self._train_weights(
            done, widest=every > 0 and index % every == 0 and not self.space.is_bounded
        )
        if self._is_steered(done) and index % self.settings.steps_per_update == 0:
            if index // self.settings.steps_per_update % _UPDATES_PER_BALANCE == 0:
                self.balance.fill_(torch.nan)  # the terms' spreads shrink as the weights learn
            self._settle_balance()
            self._train_controller(done)

    def best(self) -> Architecture:
        """The controller's most probable affordable path, with no noise."""
        if self.settings.controller == "random":
            return self._best_of_random()
        probs = self.controller()
        mode = probs.argmax(1).tolist()
        if self.space.allows(mode):
            return self.space.architecture(mode)
        generator = torch.Generator(probs.device).manual_seed(0)
        draws = self._affordable(lambda n: probs.multinomial(n, True, generator=generator).T, 64)
        return self.space.architecture(
            draws[probs.gather(1, draws.T).log().sum(0).argmax()].tolist()
        )

    def rivals(self, n: int) -> list[Architecture]:
        """Affordable paths, drawn uniformly."""
        return self._paths(self._uniform_paths(n))

    @torch.no_grad()
    def judge(self, paths: Sequence[Architecture], batches: int = 1) -> Terms:
        """The terms of each path under the shared weights, all on the same batches."""
        by_batch = [torch.stack(self._measure(paths)) for _ in range(batches)]
        return Terms(*torch.stack(by_batch).mean(0))

    def course(self) -> tuple[SearchPoint, ...]:
        """The terms of the objective and the controller's entropy, as the search went on."""
        return tuple(
            SearchPoint((i + 1) / _HISTORY_POINTS, *(total / count for total in sums))
            for i, (*sums, count) in enumerate(self.history.tolist())
            if count
        )

    def _is_steered(self, done: float) -> bool:
        return done > self.settings.warm_up and self.settings.controller != "random"

    def _settle_balance(self) -> None:
        if self.balance.isnan():
            self.balance.fill_(self.judge(self.rivals(_PATHS_TO_BALANCE)).balance())

    def _best_of_random(self) -> Architecture:
        """Random search (Li and Talwalkar, 2019), with as many passes as a controller would get."""
        passes = PATHS * self.settings.updates
        paths = self.rivals(math.ceil(passes / _BATCHES_PER_RANDOM_PATH))
        self._settle_balance()
        losses = self._objective(self.judge(paths, _BATCHES_PER_RANDOM_PATH), paths)
        return paths[int(losses.argmin())]

    def _train_weights(self, done: float, *, widest: bool) -> None:
        with torch.no_grad():
            choices = self._sample(done, 1)[0] if self._is_steered(done) else self._uniform_paths(1)
        rows = self.training_rows
        batch = rows.take(self.training_batches.draw(self.generator))
        # Most paths have some narrow layer, through which the wide ones would learn nothing.
        (path,) = [self._widest(*self._paths(choices))] if widest else self._paths(choices)
        loss = self.settings.loss(self.network, path, batch, len(rows), self.generator)
        descend(loss, self.optimisers[0])

    def _widest(self, path: Architecture) -> Architecture:
        pairs = zip(path.hidden, self.network.architecture.hidden, strict=True)
        return path.with_hidden([replace(layer, width=whole.width) for layer, whole in pairs])

    def _train_controller(self, done: float) -> None:
        estimate = self._score_function if self.settings.controller == "score" else self._gate
        terms, surrogate = estimate(done)
        descend(surrogate, self.optimisers[1])
        with torch.no_grad():
            entropy = torch.special.entr(self.controller()).sum()
            most = torch.special.entr(self.controller.uniform).sum().clamp(min=1e-9)
            point = [*(term.mean() for term in terms), entropy / most, torch.ones(())]
            self.history[min(int(done * _HISTORY_POINTS), _HISTORY_POINTS - 1)] += torch.stack(
                point
            )

    def _score_function(self, done: float) -> tuple[Terms, Tensor]:
        """REINFORCE (Williams, 1992), with losses standardised over paths that share a batch."""
        choices, log_probs = self._sample(done, PATHS)
        paths = self._paths(choices)
        terms = self.judge(paths)
        losses = self._objective(terms, paths)
        regret = (losses - losses.mean()) / (losses.std() + 1e-9)
        return terms, (regret * log_probs).mean()

    def _gate(self, done: float) -> tuple[Terms, Tensor]:
        """The straight-through estimator: one path, whose layers are multiplied by gates of 1."""
        choices = self._sample(done, 1)[0]
        chosen = self.controller().gather(1, choices.T)[:, 0]  # [decision]
        paths = self._paths(choices)
        with _gated(self.network, 1 + chosen - chosen.detach()):
            terms = self._measure(paths)
        return terms, self._objective(terms, paths).sum()

    def _objective(self, terms: Terms, paths: Sequence[Architecture]) -> Tensor:
        alpha, gamma = (
            float(self.balance) if weight is None else weight
            for weight in (self.settings.alpha, self.settings.gamma)
        )
        log_costs = torch.tensor([math.log(self.space.cost(path)) for path in paths])
        return terms.loss(alpha, gamma) + self.settings.cost_weight * log_costs

    def _paths(self, choices: Tensor) -> list[Architecture]:
        return [self.space.architecture(path) for path in choices.tolist()]

    def _sample(self, done: float, n: int) -> tuple[Tensor, Tensor]:
        left = (1 - done) / (1 - self.settings.warm_up)
        probs, uniform = self.controller(), self.controller.uniform
        exploration = self.settings.exploration
        choices = self._affordable(
            lambda n: exploration.sample(probs, uniform, left, n, self.generator), n
        )
        # Refusing paths divides each probability by one number, which centred losses cancel.
        return choices, exploration.score(probs, uniform, left, choices)

    def _uniform_paths(self, n: int) -> Tensor:
        uniform = self.controller.uniform
        return self._affordable(
            lambda n: uniform.multinomial(n, True, generator=self.generator).T, n
        )

    def _affordable(self, sample: Callable[[int], Tensor], n: int) -> Tensor:
        """`n` paths from `sample` that the space allows, or its last resort if they are rare."""
        if not self.space.is_bounded:
            return sample(n)
        allowed = filter(self.space.allows, sample(_TRIES_PER_PATH * n).tolist())
        return torch.tensor(list(islice(chain(allowed, repeat(self.space.last_resort)), n)))

    def _measure(self, paths: Sequence[Architecture]) -> Terms:
        """The terms of each path, on one batch."""
        validation = self.validation_rows.take(self.validation_batches.draw(self.generator))
        outliers = self.outliers.take(self.outlier_batches.draw(self.generator))
        # All paths meet the same noise, which then cancels when they are compared.
        seed, terms = int(torch.randint(2**62, (), generator=self.generator)), []
        for path in paths:
            noise = torch.Generator(self.generator.device).manual_seed(seed)
            sampling = Sampling(noise, self.settings.scale.draws)
            terms.append(measure(self.network, path, validation, outliers, sampling))
        return Terms(*map(torch.stack, zip(*terms, strict=True)))


@contextmanager
def _gated(network: Network, gates: Tensor) -> Iterator[None]:
    """Multiply each layer's output by the gates [decision] of the decisions that shape it."""
    hidden = network.hidden_modules()
    by_layer = [*gates[:-1].view(len(hidden), -1).prod(1), gates[-1]]
    with ExitStack() as hooks:
        for layer, gate in zip([*hidden, network.head[-1]], by_layer, strict=True):
            hook = layer.register_forward_hook(lambda _, __, output, gate=gate: output * gate)
            hooks.enter_context(hook)
        yield
