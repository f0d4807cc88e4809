"""The one training loop that every method shares."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import final

import torch
from torch import Tensor

from dubito.config import DepthPrior
from dubito.fit.stage import Batches, DivergedError, Stage, descend
from dubito.nn.depth import DepthPosterior
from dubito.nn.head import Sampling
from dubito.nn.inputs import Batch, Examples, Rows
from dubito.nn.muon import Muon
from dubito.nn.network import Network
from dubito.nn.objectives import TrainingLoss, mixture_nll

_WARM_UP_STEPS = 30
_AVERAGING_WINDOW = 0.02  # share of the steps over which weights are averaged
_GATE_BOOST = 5.0  # gates must move faster than their weights, and new exits than a trained trunk
_TEMPERATURES = (0.8, 1.0, 1.25, 1.6)  # calibration will set it, so it need not stop training
_VALIDATION_DRAWS = 3
_FEWEST_CHUNKS, _STANDARD_ERRORS = 5, 2  # to tell two sets of weights apart
_KERNEL_AXES = 5  # [member, out, in, kernel, kernel]
_WORSE_THAN_UNTRAINED = 1.0  # nats


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How one network is trained."""

    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.02
    muon_boost: float = 0.0  # if above 0, convolutions follow Muon at this multiple of the rate
    loss: TrainingLoss = field(default_factory=TrainingLoss)
    depth_prior: DepthPrior = "uniform"
    depth_travel: float = 2.0  # about how far a depth's logit can move in the whole run
    check_growth: float = 1.08  # the gap between validations grows by this factor
    patience: int | None = 150  # steps without a better network, beyond twice the best one's
    favours_last: bool = False  # keep the last weights, unless earlier ones are clearly better


@final
class Training(Stage):
    """Descends the loss. Keeps the running average of the weights that validates best."""

    first_nll: Tensor
    least_nll: Tensor  # after some training; `best_nll` may be the first
    best_nll: Tensor
    best_step: Tensor
    last_check: Tensor

    def __init__(
        self,
        network: Network,
        rows: tuple[Examples[Rows], Examples[Rows]],
        schedule: Schedule,
        generator: torch.Generator,
    ) -> None:
        super().__init__(generator)
        if schedule.depth_travel:  # else the network keeps the posterior that it has
            network.body.posterior = DepthPosterior(
                len(network.body.blocks), prior=schedule.depth_prior
            )
        self.network, self.schedule = network, schedule
        self.training_rows, self.validation_rows = rows
        self.averaged = copy.deepcopy(network).eval().requires_grad_(False)
        self.best = copy.deepcopy(self.averaged)
        self.batches = Batches(len(self.training_rows), schedule.batch_size)
        self.optimisers = optimisers_for(network, schedule)
        self._live, self._averaged = _trained_tensors(network), _trained_tensors(self.averaged)
        self.register_buffer("best_nll", torch.tensor(self._validate()))
        self.register_buffer("least_nll", torch.tensor(torch.inf))
        self.register_buffer("first_nll", self.best_nll.clone())
        self.register_buffer("best_step", torch.tensor(0))
        self.register_buffer("last_check", torch.tensor(0))

    def step(self, index: int, done: float) -> None:
        steps = index + 1
        # Up, level for the first half, then down to almost nothing at the last step.
        self.set_pace(min(1.0, steps / _WARM_UP_STEPS, 2 * (1 - done * index / steps)))

        network, rows = self.network, self.training_rows
        batch = rows.take(self.batches.draw(self.generator))
        loss = self.schedule.loss
        if loss.teacher and not loss.teacher.helps(done, float(self.best_nll)):
            loss = replace(loss, teacher=None)
        descend(
            loss(network, network.architecture, batch, len(rows), self.generator), *self.optimisers
        )

        with torch.no_grad():
            share = min(1.0, max(done / steps / _AVERAGING_WINDOW, 5 / (index + 5)))
            torch._foreach_lerp_(self._averaged, self._live, share)
        if done == 1 or steps >= 10 + self.schedule.check_growth * int(self.last_check):
            self._check(steps)

    @property
    def finished(self) -> bool:
        patience = self.schedule.patience
        if patience is None or self._favours_last:  # one lucky check must not forestall the decline
            return False
        return bool(self.last_check > 2 * self.best_step + patience)

    @property
    def _favours_last(self) -> bool:
        fewest = _FEWEST_CHUNKS * self.schedule.batch_size
        return self.schedule.favours_last and len(self.validation_rows) >= fewest

    def conclude(self) -> None:
        # A head start can be nearly exact, and losing some of that is no divergence.
        if not self.least_nll < max(float(self.first_nll), 1.0) + _WORSE_THAN_UNTRAINED:
            raise DivergedError
        if self._favours_last and self._last_is_as_good():
            self.best.load_state_dict(self.averaged.state_dict())

    def _last_is_as_good(self) -> bool:
        """The best of many checks owes much to luck, and the declining rate gives a real gain."""
        excess = self._losses(self.averaged) - self._losses(self.best)  # [chunk]
        return bool(excess.mean() <= _STANDARD_ERRORS * excess.std() / len(excess) ** 0.5)

    def _check(self, steps: int) -> None:
        nll = self._validate()
        self.last_check.fill_(steps)
        self.least_nll.fill_(min(float(self.least_nll), nll))
        if nll < self.best_nll:
            self.best_nll.fill_(nll)
            self.best_step.fill_(steps)
            self.best.load_state_dict(self.averaged.state_dict())

    def _validate(self) -> float:
        return float(self._losses(self.averaged).sum() / self.validation_rows.weights.sum())

    @torch.no_grad()
    def _losses(self, network: Network) -> Tensor:
        """[chunk] the NLL summed over each chunk of validation rows, at the best temperature."""
        # The same noise every time, so that checks differ only by the weights.
        sampling = Sampling(
            torch.Generator(self.generator.device).manual_seed(0), _VALIDATION_DRAWS
        )
        losses = torch.stack(
            [
                mixture_nll(network, outputs, chunk, _TEMPERATURES)
                for outputs, chunk in self._validation_outputs(network, sampling)
            ]
        )
        return losses[:, losses.sum(0).argmin()]

    def _validation_outputs(
        self, network: Network, sampling: Sampling
    ) -> Iterator[tuple[Tensor, Examples[Batch]]]:
        rows, size = self.validation_rows, self.schedule.batch_size
        if network.architecture.family != "joint" or rows.weights.all():
            for chunk in map(rows.take, torch.arange(len(rows)).split(size)):
                yield network(chunk.inputs, sampling), chunk
            return
        # Each fold answers only its own rows. Those of a shorter fold are followed by others'.
        is_own = rows.weights > 0
        own = is_own.argsort(dim=1, descending=True, stable=True)[:, : int(is_own.sum(1).max())]
        for positions in own.split(size, dim=1):  # [member, row]
            chunk = rows.take(positions.flatten())
            weights = rows.weights.gather(1, positions).view(1, -1)
            yield network.on_own_rows(chunk.inputs, sampling), replace(chunk, weights=weights)


def optimisers_for(network: Network, schedule: Schedule) -> list[torch.optim.Optimizer]:
    rate = schedule.learning_rate

    def rate_and_decay(name: str, parameter: Tensor) -> tuple[float, float]:
        if name.endswith("posterior.logits"):
            # A quick posterior settles on whichever depth leads early, and starves the others.
            return schedule.depth_travel / schedule.steps, 0.0
        if name.endswith(("gates", "log_noise", "log_std")) or ".adaption." in name:
            return _GATE_BOOST * rate, 0.0
        is_matrix = name.endswith(".weight") and parameter.ndim > 1
        return rate, schedule.weight_decay if is_matrix else 0.0

    groups: dict[tuple[float, float], list[Tensor]] = {}
    kernels = []
    for name, parameter in network.named_parameters():
        if schedule.muon_boost and name.endswith(".weight") and parameter.ndim == _KERNEL_AXES:
            kernels.append(parameter)
        else:
            groups.setdefault(rate_and_decay(name, parameter), []).append(parameter)
    adam = torch.optim.AdamW(
        [{"params": p, "lr": lr, "weight_decay": decay} for (lr, decay), p in groups.items()],
        betas=(0.9, 0.95),
        fused=True,
    )
    if not kernels:
        return [adam]
    return [adam, Muon(kernels, schedule.muon_boost * rate, schedule.weight_decay)]


def _trained_tensors(network: Network) -> list[Tensor]:
    """The parameters, and the running statistics of any batch norm."""
    statistics = (buffer for name, buffer in network.named_buffers() if ".running_" in name)
    return [*network.parameters(), *statistics]
