"""The teacher: a hyper-deep ensemble (Wenzel et al., 2020), blended with any other experts.

All are trained on the same folds, so each row has an answer from models that did not see it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, final

import torch
from torch import Tensor
from torch.nn import functional

from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.training import TransferSet
from dubito.fit.trials import MAKING_TIME, SEARCH_TIME, Trial, served, successive_halving
from dubito.fit.workers import run_each
from dubito.methods.auto.experts import fit_expert
from dubito.methods.auto.own_experts import own_experts
from dubito.methods.outliers import rows_to_keep
from dubito.nn.inputs import Batch, joined
from dubito.nn.likelihoods import Likelihood
from dubito.nn.network import Network
from dubito.nn.objectives import TEMPERATURES
from dubito.runtime.record import TeacherPart

_BLEND_ROUNDS, _BAGS = 6, 3  # for each fold
_LEAST_SHARE = 0.04  # an expert with less is not worth the time that it takes to answer
_CELLS_AT_ONCE, _CELLS_OF_A_BAG = 20_000, 5_000  # rows times outputs
_HELD_OUT = 1_500  # rows of the transfer set

Model = Callable[[Batch], Tensor]
"""-> [variant, fold, row, output]. A network has a variant for each depth."""


class Expert(NamedTuple):
    """One variant of one model."""

    name: str
    model: Model
    variant: int


@final
@dataclass(frozen=True)
class Teacher:
    """For each fold, a weighted mean of some experts' outputs."""

    experts: Sequence[Expert]
    shares: Tensor  # [fold, expert]
    nll: float  # out of fold
    network: Trial  # the best of its networks
    parts: tuple[TeacherPart, ...]  # every expert that it could draw on

    def __call__(self, batch: Batch, likelihood: Likelihood) -> Tensor:
        """[fold, row, output]"""
        outputs = _outputs(self.experts, batch, likelihood)
        return torch.cat([_blend(outputs[:, i], own[None]) for i, own in enumerate(self.shares)])


def train_teacher(problem: Problem, run: Run) -> Teacher:
    """Each setting trains as one batched network over the folds, and the best trains on."""
    recipe = problem.recipe
    parts: dict[str, Callable[[Run], Model | None]] = {**own_experts(problem)}
    parts |= dict.fromkeys(recipe.experts, partial(fit_expert, problem))
    models = zip(parts, run_each(run.part("experts", SEARCH_TIME), parts), strict=True)
    trials = successive_halving(problem, run, "teacher", problem.teachers(), recipe.teacher_rungs)

    experts = list[Expert]()
    for rank, trial in enumerate(trials, start=1):
        exits = partial(_exits, served(problem, trial).network, 4 * recipe.batch_size)
        depths = range(trial.candidate.architecture.depth + 1)
        experts += [Expert(f"network {rank}, depth {depth}", exits, depth) for depth in depths]
    experts += [Expert(name, model, 0) for name, model in models if model]

    blend = blended(experts, problem, run.generator("blend"))
    is_used = blend.shares.any(0)
    summaries = (
        TeacherPart(expert.name, float(nll) if nll.isfinite() else None, float(share))
        for expert, nll, share in zip(experts, blend.own_nlls, blend.shares.mean(0), strict=True)
    )
    used = [expert for expert, kept in zip(experts, is_used, strict=True) if kept]
    return Teacher(used, blend.shares[:, is_used], blend.nll, trials[0], tuple(summaries))


def transfer_set(
    problem: Problem, teacher: Teacher, outliers: Batch | None, run: Run
) -> TransferSet:
    """The teacher's answers on perturbed rows, on the rows that a fold left out, and on outliers.

    The outliers keep a student near its teacher far from the data.
    """
    rows, folds, generator = problem.training, problem.members, run.generator("transfer set")
    count = rows_to_keep(problem, problem.recipe.transfer_rows)
    sources = torch.randint(len(rows), (count,), generator=generator)
    chunk_size = 4 * problem.recipe.batch_size
    batches = map(rows.inputs.take, sources.split(chunk_size))
    inputs = [problem.perturbed(batch, generator) for batch in batches]
    weights, blind_weights = [torch.ones(folds, count)], [rows.weights[:, sources] > 0]

    left_out = (rows.weights == 0).any(0).nonzero()[:, 0]
    real = rows.take(left_out[torch.randperm(len(left_out), generator=generator)[: count // 4]])
    inputs.append(real.inputs)
    weights.append(folds * (real.weights == 0))
    blind_weights.append(torch.zeros_like(real.weights))
    if outliers:
        inputs.append(some := outliers.take(torch.arange(len(outliers[0]))[: count // 8]))
        weights.append(torch.ones(folds, len(some[0])))
        blind_weights.append(weights[-1])

    # After the held-out rows they come in random order, so a time limit may end it anywhere.
    everything, held_out = joined(*inputs), min(_HELD_OUT, count // 4)
    shuffled = held_out + torch.randperm(len(everything[0]) - held_out, generator=generator)
    size = chunk_size if problem.has_costly_rows else _rows_at_once(problem.likelihood)
    chunks = [*torch.arange(held_out).split(size), *shuffled.split(size)]
    labels = (teacher(everything.take(chunk), problem.likelihood) for chunk in chunks)
    least = -(-held_out // size) + 1
    outputs = run.part("labelling", MAKING_TIME).in_time(labels, len(chunks), least=least)
    done = torch.cat(chunks[: len(outputs)])
    return TransferSet(
        everything.take(done),
        torch.cat(outputs, dim=1),
        torch.cat(weights, dim=1)[:, done],
        torch.cat(blind_weights, dim=1)[:, done].float(),
        held_out,
    )


class Blend(NamedTuple):
    shares: Tensor  # [fold, expert]
    nll: float  # out of fold, as are the others
    own_nlls: Tensor  # [expert]


def blended(experts: Sequence[Expert], problem: Problem, generator: torch.Generator) -> Blend:
    """Greedy selection with replacement (Caruana et al., 2004), by likelihood out of fold.

    On a few hundred rows it would follow the noise, so it is repeated on bootstrap samples. Each
    fold's shares are chosen on the other folds' rows, so that they do not flatter its own.
    """
    likelihood, count = problem.likelihood, len(problem.validation)
    most = rows_to_keep(problem, 4 * _rows_at_once(likelihood))
    rows = problem.validation.take(torch.arange(0, count, -(-count // most)))
    fold, row = rows.weights.nonzero().T
    outputs = _outputs(experts, rows.inputs, likelihood)[:, fold, row]  # [expert, pair, output]
    targets, weights = rows.targets[row], rows.weights[fold, row]

    def nlls(blends: Tensor, pairs: Tensor, factors: Tensor | float = 1.0) -> Tensor:
        """[blend, pair, output] -> [blend]"""
        own = weights[pairs] * factors
        each = [-likelihood.log_prob(blends, targets[pairs], t) @ own for t in TEMPERATURES]
        return torch.stack(each).amin(0).nan_to_num(torch.inf, torch.inf) / own.sum()

    one_of_each, counts = torch.eye(len(experts)), torch.zeros(problem.members, len(experts))
    for i, total in enumerate(counts):
        others = ((fold != i) | (problem.members == 1)).nonzero()[:, 0]
        for _ in range(_BAGS):
            pairs = others[torch.randperm(len(others), generator=generator)]
            pairs = pairs[: max(_CELLS_OF_A_BAG // likelihood.n_outputs, problem.recipe.batch_size)]
            bag, factors = 0 * total, torch.empty(len(pairs)).exponential_(generator=generator)
            for _ in range(_BLEND_ROUNDS):
                blends = _blend(outputs[:, pairs], bag + one_of_each)
                bag += one_of_each[nlls(blends, pairs, factors).argmin()]
            total += bag

    # Some experts say nothing of the noise, so each fold keeps one that does.
    is_needed = one_of_each[(counts * ~outputs[:, 0, -1].isnan()).argmax(1)].bool()
    counts *= is_needed | (counts.sum(0) >= _LEAST_SHARE * counts.sum())
    shares, every = counts / counts.sum(1, keepdim=True), torch.arange(len(fold))
    nll = nlls(_blend(outputs, shares)[fold, every][None], every)
    return Blend(shares, float(nll), nlls(outputs, every))


def _rows_at_once(likelihood: Likelihood) -> int:
    """Every expert and fold has outputs for them, which with many classes would fill the memory."""
    return max(_CELLS_AT_ONCE // likelihood.n_outputs, _HELD_OUT // 4)


def _blend(outputs: Tensor, shares: Tensor) -> Tensor:
    """[expert, ...] and [blend, expert] -> [blend, ...]. An output of NaN has no say."""
    flat = outputs.flatten(1)
    means = (shares @ flat.nan_to_num(0.0)) / (shares @ (~flat.isnan()).float())
    return means.view(len(shares), *outputs.shape[1:])


@torch.no_grad()
def _outputs(experts: Sequence[Expert], batch: Batch, likelihood: Likelihood) -> Tensor:
    """[expert, fold, row, output], and NaN for the outputs that an expert lacks."""
    by_model = {model: model(batch) for model in dict.fromkeys(e.model for e in experts)}
    own = (by_model[expert.model][expert.variant] for expert in experts)
    width = likelihood.n_outputs
    return torch.stack([functional.pad(x, (0, width - x.shape[-1]), value=torch.nan) for x in own])


def _exits(network: Network, size: int, batch: Batch) -> Tensor:
    """A network as a `Model`, at the means of its weights."""
    chunks = map(batch.take, torch.arange(len(batch[0])).split(size))
    return torch.cat([network(chunk)[:, :, 0].transpose(0, 1) for chunk in chunks], dim=2)
