"""The bi-level loop: shared weights learn on training rows, the controller on validation rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import NamedTuple, final

import torch
from torch import Tensor, nn

from dubito.architecture import Architecture
from dubito.fit.problem import Problem
from dubito.fit.recipe import PUBLISHED_EPOCHS
from dubito.fit.training import Batches, Stage
from dubito.methods.nas.space import Controller, Exploration, HalfNormalNoise, Space, UniformMixture
from dubito.nn.inputs import Batch, Examples, joined
from dubito.nn.network import Network, Sampling
from dubito.nn.objectives import draw_variance, mixture_nll
from dubito.runtime.record import SearchPoint

_PATHS = 4  # compared on one batch in each update of the controller
_UPDATES = 200  # of the controller: with a few dozen it ends as undecided as it began
_CONTROLLER_TRAVEL = 0.02  # its rate times its updates; with more it would settle early, on noise
_STEPS_PER_WIDEST = 3  # the sandwich rule (Yu and Huang, 2019)
_PATHS_TO_BALANCE, _UPDATES_PER_BALANCE = 16, 40
_BATCHES_PER_RANDOM_PATH = 8
_TRIES_PER_PATH = 50
_HISTORY_POINTS = 50


class Terms(NamedTuple):
    """What the controller minimises (equation 4), for one path or along an axis of paths."""

    nll: Tensor  # for a number too, and not the paper's MSE: the spread is part of the answer
    ordinary_variance: Tensor
    outlier_variance: Tensor

    def loss(self, alpha: float, gamma: float) -> Tensor:
        return self.nll + alpha * self.ordinary_variance - gamma * self.outlier_variance

    def balance(self, alpha: bool = True, gamma: bool = True) -> float:
        """The alpha, gamma or both at which the variances differ among paths as much as the NLL.

        Only differences between paths move the controller, and a regression NLL has no natural
        zero, so the terms are compared by their spread and not by their level.
        """
        spread = alpha * _spread(self.ordinary_variance) + gamma * _spread(self.outlier_variance)
        return _spread(self.nll) / spread if spread > 1e-12 else 0.0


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
        ordinary_variance=draw_variance(network, ordinary).mean(),
        outlier_variance=draw_variance(network, foreign).mean(),
    )


def _spread(values: Tensor) -> float:
    return float((values - values.mean()).abs().mean())


@final
class Search(Stage):
    """Trains the widest network of the space, and a controller that chooses paths in it."""

    remedy = "Set a lower learning_rate in the config."

    def __init__(
        self, problem: Problem, space: Space, outliers: Batch, generator: torch.Generator
    ) -> None:
        super().__init__(generator)
        recipe, size = problem.recipe, problem.recipe.search_batch
        self.space, self.recipe, self.loss = space, recipe, problem.loss
        self.training_rows, self.validation_rows = problem.training, problem.validation
        self.network, self.outliers = problem.network(space.widest, generator), outliers
        self.controller = Controller(space.option_counts, generator, space.start)
        self.training_batches = Batches(len(self.training_rows), size)
        self.validation_batches = Batches(len(self.validation_rows), size)
        self.outlier_batches = Batches(len(outliers[0]), size // 2)
        self.balance = nn.Buffer(torch.tensor(torch.nan))  # the default alpha and gamma, once set
        # [point, sums of the three terms and the entropy, then their count]
        self.history = nn.Buffer(torch.zeros(_HISTORY_POINTS, 5))

        steered = (1 - recipe.warm_up) * recipe.search_steps
        gap = min(max(int(steered / _UPDATES), 1), 4)
        self.steps_per_update = 1 if recipe.is_published else gap
        self.updates = steered / self.steps_per_update
        rate = recipe.controller_rate or _CONTROLLER_TRAVEL / max(self.updates, _UPDATES / 2)
        self.exploration: Exploration = UniformMixture()
        if recipe.exploration_noise is not None:
            epochs = (problem.options.config.epochs or PUBLISHED_EPOCHS) * (1 - recipe.warm_up)
            self.exploration = HalfNormalNoise(epochs, recipe.exploration_noise)
        # Every exit must stay trained while paths are compared, so the depth posterior is fixed.
        self.network.posterior.requires_grad_(False)
        self.optimisers = [
            torch.optim.Adam(self.network.parameters(), recipe.search_rate, fused=True),
            torch.optim.Adam(self.controller.parameters(), rate, fused=True),
        ]

    def step(self, index: int, done: float) -> None:
        is_free = not (self.space.allows or self.recipe.is_published)
        self._train_weights(done, widest=is_free and index % _STEPS_PER_WIDEST == 0)
        if self._is_steered(done) and index % self.steps_per_update == 0:
            if index // self.steps_per_update % _UPDATES_PER_BALANCE == 0:
                self.balance.fill_(torch.nan)  # the terms' spreads shrink as the weights learn
            self._settle_balance()
            self._train_controller(done)

    def best(self) -> Architecture:
        """The controller's most probable affordable path, with no noise."""
        if self.recipe.controller == "random":
            return self._best_of_random()
        probs = self.controller()
        mode = self.space.architecture(probs.argmax(1).tolist())
        if not self.space.allows or self.space.allows(mode):
            return mode
        generator = torch.Generator(probs.device).manual_seed(0)
        draws = self._affordable(lambda n: probs.multinomial(n, True, generator=generator).T, 64)
        log_probs = probs.gather(1, draws.T).log().sum(0)
        return self.space.architecture(draws[log_probs.argmax()].tolist())

    def rivals(self, n: int) -> list[Architecture]:
        """Affordable paths, drawn uniformly."""
        return self._paths(self._uniform_paths(n))

    @torch.no_grad()
    def judge(self, paths: Sequence[Architecture], batches: int = 1) -> Terms:
        """The terms of each path under the shared weights, all on the same batches.

        The network stays in training mode, since running statistics would belong to no one path.
        """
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
        return done > self.recipe.warm_up and self.recipe.controller != "random"

    def _settle_balance(self) -> None:
        if self.balance.isnan():
            terms, recipe = self.judge(self.rivals(_PATHS_TO_BALANCE)), self.recipe
            self.balance.fill_(terms.balance(recipe.alpha is None, recipe.gamma is None))

    def _best_of_random(self) -> Architecture:
        """Random search (Li and Talwalkar, 2019), with as many passes as a controller would get."""
        passes = _PATHS * self.updates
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
        loss = self.loss(self.network, path, batch, len(rows), self.generator)
        self.descend(loss, self.optimisers[0])

    def _widest(self, path: Architecture) -> Architecture:
        pairs = zip(path.hidden, self.network.architecture.hidden, strict=True)
        return path.with_hidden([replace(layer, width=whole.width) for layer, whole in pairs])

    def _train_controller(self, done: float) -> None:
        estimate = self._score_function if self.recipe.controller == "score" else self._gate
        terms, surrogate = estimate(done)
        self.descend(surrogate, self.optimisers[1])
        with torch.no_grad():
            entropy = torch.special.entr(self.controller()).sum()
            most = torch.special.entr(self.controller.uniform).sum().clamp(min=1e-9)
            point = [*(term.mean() for term in terms), entropy / most, torch.ones(())]
            place = min(int(done * _HISTORY_POINTS), _HISTORY_POINTS - 1)
            self.history[place] += torch.stack(point)

    def _score_function(self, done: float) -> tuple[Terms, Tensor]:
        """REINFORCE (Williams, 1992), with losses standardised over paths that share a batch."""
        choices, log_probs = self._sample(done, _PATHS)
        paths = self._paths(choices)
        terms = self.judge(paths)
        losses = self._objective(terms, paths)
        regret = (losses - losses.mean()) / (losses.std() + 1e-9)
        return terms, (regret * log_probs).mean()

    def _gate(self, done: float) -> tuple[Terms, Tensor]:
        """The straight-through estimator: one path, whose layers are multiplied by gates of 1.

        It learns only whether a layer's output should be larger, and cannot see cost.
        """
        choices = self._sample(done, 1)[0]
        chosen = self.controller().gather(1, choices.T)[:, 0]  # [decision]
        paths = self._paths(choices)
        with _gated(self.network, 1 + chosen - chosen.detach()):
            terms = self._measure(paths)
        return terms, self._objective(terms, paths).sum()

    def _objective(self, terms: Terms, paths: Sequence[Architecture]) -> Tensor:
        alpha, gamma = (
            float(self.balance) if weight is None else weight
            for weight in (self.recipe.alpha, self.recipe.gamma)
        )
        log_costs = torch.tensor([math.log(self.space.cost(path)) for path in paths])
        return terms.loss(alpha, gamma) + self.recipe.cost_weight * log_costs

    def _paths(self, choices: Tensor) -> list[Architecture]:
        return [self.space.architecture(path) for path in choices.tolist()]

    def _sample(self, done: float, n: int) -> tuple[Tensor, Tensor]:
        left = (1 - done) / (1 - self.recipe.warm_up)
        state = self.controller(), self.controller.uniform, left
        choices = self._affordable(lambda n: self.exploration.sample(*state, n, self.generator), n)
        # Refusing paths divides each probability by one number, which centred losses cancel.
        return choices, self.exploration.score(*state, choices)

    def _uniform_paths(self, n: int) -> Tensor:
        uniform, generator = self.controller.uniform, self.generator
        return self._affordable(lambda n: uniform.multinomial(n, True, generator=generator).T, n)

    def _affordable(self, sample: Callable[[int], Tensor], n: int) -> Tensor:
        """`n` paths from `sample` that the space allows, or its cheapest if they are rare."""
        if not (allows := self.space.allows):
            return sample(n)
        tried = sample(_TRIES_PER_PATH * n).tolist()
        allowed = (choices for choices in tried if allows(self.space.architecture(choices)))
        return torch.tensor(list(islice(chain(allowed, repeat(self.space.cheapest)), n)))

    def _measure(self, paths: Sequence[Architecture]) -> Terms:
        """The terms of each path, on one batch."""
        validation = self.validation_rows.take(self.validation_batches.draw(self.generator))
        outliers = self.outliers.take(self.outlier_batches.draw(self.generator))
        # All paths meet the same noise, which then cancels when they are compared.
        seed, terms = int(torch.randint(2**62, (), generator=self.generator)), []
        for path in paths:
            noise = torch.Generator(self.generator.device).manual_seed(seed)
            sampling = Sampling(noise, self.recipe.search_draws)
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
