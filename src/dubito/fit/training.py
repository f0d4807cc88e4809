"""Stages: work that goes step by step and can be saved between any two steps.

`Training` learns the targets, and `Distillation` a teacher's answers.
"""

import copy
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, final

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dubito.config import DepthPrior
from dubito.nn.depth import DepthPosterior
from dubito.nn.inputs import Batch, Examples, Rows
from dubito.nn.layers import Conv, Linear
from dubito.nn.muon import Muon
from dubito.nn.network import Network, Sampling
from dubito.nn.objectives import TEMPERATURES, TrainingLoss, divergence, mixture_nll

_WARM_UP_STEPS = 30
_AVERAGING_WINDOW = 0.02  # share of the steps over which weights are averaged
_CHECK_GROWTH = 1.25  # the gap between validations grows by this factor
_GATE_BOOST = 5.0  # gates must move faster than their weights, and new exits than a trained trunk
_VALIDATION_DRAWS = 3


class DivergedError(ArithmeticError):
    """The loss left the finite numbers, or training made the network worse than it began."""


class Stage(nn.Module, ABC):
    """All that changes from step to step is in the module, its optimisers or its generator."""

    remedy: ClassVar[str] = "Try another random_state, or the method 'ensemble'."
    """What the user can do if it always diverges."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator, self.slowdown = generator, 1.0
        self.optimisers: list[Optimizer] = []

    @abstractmethod
    def step(self, index: int, done: float) -> None:
        """Take step `index`, from 0. `done` rises to exactly 1 at the last step of the plan."""

    @property
    def finished(self) -> bool:
        """Whether more steps would be wasted."""
        return False

    def conclude(self) -> None:
        """Called after the last step. Raises `DivergedError` if the result is of no use."""

    def descend(self, loss: Tensor, *optimisers: Optimizer, factor: float = 1.0) -> None:
        """One step down `loss`, at this `factor` times each peak learning rate."""
        if not loss.isfinite():
            raise DivergedError
        for optimiser in optimisers:
            optimiser.zero_grad()
        loss.backward()
        for optimiser in optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self.slowdown * factor * group.setdefault("peak_lr", group["lr"])
            optimiser.step()

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of the whole state."""
        state = {f"module/{name}": tensor for name, tensor in self.state_dict().items()}
        state["generator"] = self.generator.get_state()
        for name, parameter in self.named_parameters():
            for optimiser in self.optimisers:
                moments = optimiser.state.get(parameter, {})
                state |= {f"moments/{name}/{kind}": value for kind, value in moments.items()}
        return {name: tensor.detach().cpu().clone().contiguous() for name, tensor in state.items()}

    def restore(self, snapshot: dict[str, Tensor]) -> None:
        """Carry on exactly where `snapshot` was taken."""
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in snapshot.items():
            part, _, name = key.rpartition("/")
            parts[part][name] = tensor.clone()
        self.load_state_dict(parts["module"])
        self.generator.set_state(snapshot["generator"])
        moments = {each: parts[f"moments/{name}"] for name, each in self.named_parameters()}
        for optimiser in self.optimisers:
            own = (moments[each] for group in optimiser.param_groups for each in group["params"])
            state = {index: saved for index, saved in enumerate(own) if saved}
            optimiser.load_state_dict(optimiser.state_dict() | {"state": state})


@final
class Batches(nn.Module):
    """Row numbers in batches of one size, shuffled anew for each pass."""

    def __init__(self, n_rows: int, size: int) -> None:
        super().__init__()
        self.size = min(size, n_rows)
        self.order: Tensor = nn.Buffer(torch.arange(n_rows))
        self.cursor = nn.Buffer(torch.tensor(n_rows))

    def draw(self, generator: torch.Generator) -> Tensor:
        start = int(self.cursor)
        if start + self.size > len(self.order):
            self.order, start = torch.randperm(len(self.order), generator=generator), 0
        self.cursor.fill_(start + self.size)
        return self.order[start : start + self.size]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How one network's weights are optimised."""

    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.02
    muon_boost: float = 0.0  # if above 0, hidden layers follow Muon at this multiple of the rate
    block_rate_factor: float = 1.0  # for the blocks between the exits
    depth_prior: DepthPrior = "uniform"
    depth_travel: float = 2.0  # about how far a depth's logit can move in the whole run
    patience: int | None = 150  # steps without a better network, beyond twice the best one's
    favours_last: bool = False  # keep the last weights, unless earlier ones are clearly better

    def optimisers(self, network: Network) -> list[Optimizer]:
        """AdamW, and Muon (Jordan et al., 2024), which gets much further in few steps."""
        rate, hidden = self.learning_rate, _hidden_weights(network) if self.muon_boost else []
        groups: dict[tuple[float, float], list[Tensor]] = defaultdict(list)  # by rate and decay
        for name, parameter in network.named_parameters():
            if name.endswith("posterior.logits"):
                # A quick posterior settles on whichever depth leads early, and starves the others.
                groups[self.depth_travel / self.steps, 0.0].append(parameter)
            elif name.endswith(("gates", "log_noise", "log_std")) or ".adaption." in name:
                groups[_GATE_BOOST * rate, 0.0].append(parameter)
            elif not any(parameter is weight for weight in hidden):
                is_matrix = name.endswith(".weight") and parameter.ndim > 1
                factor = self.block_rate_factor if name.startswith("body.blocks.") else 1.0
                groups[factor * rate, self.weight_decay * is_matrix].append(parameter)
        adam = torch.optim.AdamW(
            [{"params": p, "lr": lr, "weight_decay": decay} for (lr, decay), p in groups.items()],
            betas=(0.9, 0.95),
            fused=True,
        )
        return [adam, Muon(hidden, self.muon_boost * rate, self.weight_decay)] if hidden else [adam]


def _hidden_weights(network: Network) -> list[Tensor]:
    """The kernels of the convolutions or, in a network for tables, the hidden layers' matrices."""
    if kernels := [module.weight for module in network.modules() if isinstance(module, Conv)]:
        return [*kernels]
    layers = nn.ModuleList([*network.body.blocks, *list(network.head)[:-1]])
    return [module.weight for module in layers.modules() if isinstance(module, Linear)]


def _rate_factor(index: int, done: float) -> float:
    """A linear warm-up, a constant rate for the first half, then a linear decay to almost 0."""
    warmed = max((index + 1) / _WARM_UP_STEPS, 10 * done)  # a short stage warms up for a tenth
    return min(1.0, warmed, 2 * (1 - done * index / (index + 1)))


@final
class Training(Stage):
    """Descends the loss. Keeps the moving average of the weights that validates best."""

    remedy = "Set a lower learning_rate in the config."

    def __init__(
        self,
        network: Network,
        rows: tuple[Examples[Rows], Examples[Rows]],
        loss: TrainingLoss,
        schedule: Schedule,
        generator: torch.Generator,
    ) -> None:
        super().__init__(generator)
        network.body.posterior = DepthPosterior(
            len(network.body.blocks), prior=schedule.depth_prior
        )
        self.network, self.loss, self.schedule = network, loss, schedule
        self.training_rows, self.validation_rows = rows
        self.averaged = copy.deepcopy(network).eval().requires_grad_(False)
        self.best = copy.deepcopy(self.averaged)
        self.batches = Batches(len(self.training_rows), schedule.batch_size)
        self.optimisers = schedule.optimisers(network)
        self._live, self._averaged = _trained_tensors(network), _trained_tensors(self.averaged)
        self.best_nll = nn.Buffer(torch.tensor(self._validate()))
        self.least_nll = nn.Buffer(torch.tensor(torch.inf))  # of the checks after the start
        self.first_nll = nn.Buffer(self.best_nll.clone())
        self.best_step = nn.Buffer(torch.tensor(0))
        self.last_check = nn.Buffer(torch.tensor(0))

    def step(self, index: int, done: float) -> None:
        network, rows, steps = self.network, self.training_rows, index + 1
        batch = rows.take(self.batches.draw(self.generator))
        loss = self.loss(network, network.architecture, batch, len(rows), self.generator)
        self.descend(loss, *self.optimisers, factor=_rate_factor(index, done))
        with torch.no_grad():
            share = min(1.0, max(done / steps / _AVERAGING_WINDOW, 5 / (index + 5)))
            torch._foreach_lerp_(self._averaged, self._live, share)
        if done == 1 or steps >= 10 + _CHECK_GROWTH * int(self.last_check):
            self._check(steps)

    @property
    def finished(self) -> bool:
        patience = self.schedule.patience
        return patience is not None and bool(self.last_check > 2 * self.best_step + patience)

    def conclude(self) -> None:
        # A network may start nearly exact, and losing up to a nat of that is no divergence.
        if not self.least_nll < max(float(self.first_nll), 1.0) + 1:
            raise DivergedError
        if self.schedule.favours_last and len(self.validation_rows) > self.schedule.batch_size:
            # The best of many checks owes much to noise, so it must win by two standard errors.
            excess = self._losses(self.averaged) - self._losses(self.best)  # [chunk]
            if excess.mean() <= 2 * excess.std() / len(excess) ** 0.5:
                self.best.load_state_dict(self.averaged.state_dict())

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
        noise = torch.Generator(self.generator.device).manual_seed(0)
        answers = self._validation_outputs(network, Sampling(noise, _VALIDATION_DRAWS))
        losses = torch.stack([mixture_nll(network, *each, TEMPERATURES) for each in answers])
        return losses[:, losses.sum(0).argmin()]

    def _validation_outputs(
        self, network: Network, sampling: Sampling
    ) -> Iterator[tuple[Tensor, Examples[Batch]]]:
        rows, size = self.validation_rows, self.schedule.batch_size
        if rows.weights.all():
            for chunk in rows.chunks(size):
                yield network(chunk.inputs, sampling), chunk
            return
        # Each fold answers only its own rows. A shorter fold is padded with rows of weight 0.
        is_own = rows.weights > 0
        own = is_own.argsort(dim=1, descending=True, stable=True)[:, : int(is_own.sum(1).max())]
        for positions in own.split(size, dim=1):  # [member, row]
            chunk = rows.take(positions.flatten())
            weights = rows.weights.gather(1, positions).view(1, -1)
            yield network.on_own_rows(chunk.inputs, sampling), replace(chunk, weights=weights)


def _trained_tensors(network: Network) -> list[Tensor]:
    """The parameters, and the running statistics of any batch norm."""
    statistics = (buffer for name, buffer in network.named_buffers() if ".running_" in name)
    return [*network.parameters(), *statistics]


class TransferSet(NamedTuple):
    """Inputs, and each fold's teacher's outputs for them (Hinton, Vinyals and Dean, 2015)."""

    inputs: Batch
    outputs: Tensor  # [fold, row, output]
    weights: Tensor  # [fold, row] 0 where that teacher trained on the row, and is too sure of it
    blind_weights: Tensor  # [fold, row] for stand-ins: 0 where it comes from a row of that fold
    held_out: int  # so many first rows judge a student, and are not learnt


@final
class Distillation(Stage):
    """Descends KL(teacher || student). Each fold's teacher has a draw or a member to itself."""

    def __init__(
        self,
        network: Network,
        transfer: TransferSet,
        schedule: Schedule,
        generator: torch.Generator,
    ) -> None:
        super().__init__(generator)
        self.network, self.transfer, self.batch_size = network, transfer, schedule.batch_size
        self.optimisers = schedule.optimisers(network)
        self.steps_taken = nn.Buffer(torch.tensor(0))

    def step(self, index: int, done: float) -> None:
        self.steps_taken.fill_(index + 1)
        inputs, outputs, weights, _, held_out = self.transfer
        rows = torch.randint(held_out, len(inputs[0]), (self.batch_size,), generator=self.generator)
        exits = self.network(inputs.take(rows)).transpose(0, 1).flatten(1, 2)
        losses = divergence(self.network.likelihood, outputs[:, rows], exits)  # [depth, fold, row]
        loss = (weights[:, rows] * losses).mean()
        self.descend(loss, *self.optimisers, factor=_rate_factor(index, done))

    @torch.no_grad()
    def held_out_divergence(self) -> float:
        """Between the folds' mean outputs, at the last exit."""
        transfer, network = self.transfer, self.network.eval()
        chunks = map(transfer.inputs.take, torch.arange(transfer.held_out).split(self.batch_size))
        student = torch.cat([network(chunk)[0, -1].mean(0) for chunk in chunks])
        teacher = transfer.outputs[:, : transfer.held_out].mean(0)
        return float(divergence(network.likelihood, teacher, student).mean())
