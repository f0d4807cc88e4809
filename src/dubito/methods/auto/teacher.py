"""The teacher: a hyper-deep ensemble (Wenzel et al., 2020), blended with a linear model and trees.

All are trained on the same folds, so each row has an answer from models that did not see it.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from dubito.architecture import Architecture
from dubito.config import PruningRule
from dubito.fit.candidates import Candidate, Outcome, Trained, restored, training_of
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.workers import Part, run_each
from dubito.methods import dun, nas, starts
from dubito.methods.auto import trees
from dubito.methods.nas.bilevel import SearchSettings
from dubito.nn.inputs import Batch, Examples
from dubito.nn.likelihoods import Likelihood
from dubito.nn.network import Network
from dubito.runtime.record import TeacherPart

# Shares of a setting's steps. Classes need fewer: they are noisy, and trees take the sharp edges.
_FIRST_ROUND, _SECOND_ROUND, _SECOND_ROUND_OF_CLASSES = 0.12, 0.95, 0.4
_SURVIVORS = {"thorough": 2}  # else one
_TIME_SHARES = (0.3, 0.45)  # of what a time limit leaves, for each round
_VAE_SHARE = 0.5  # of its usual steps: these outliers need only lie around the rows
_BLEND_ROUNDS, _BAGS = 6, 3  # for each fold
_LEAST_SHARE = 0.04  # an expert with less is not worth the time that it takes to answer
_TEMPERATURES = (0.8, 1.0, 1.25)
_CELLS_OF_A_BAG, _CELLS_AT_ONCE = 5_000, 100_000  # rows times outputs
_FEWEST_ROWS, _MOST_ROWS = 200, 8_192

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
    setting: Candidate  # the population's best
    networks: Network  # that setting's, one for each fold
    networks_nll: float
    outliers: Batch  # the VAE's
    record: dict[str, Any]  # fields of a `FitRecord`

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Tensor:
        """[fold, row, output]"""
        likelihood, blends = self.networks.likelihood, []
        for rows in torch.arange(len(batch[0])).split(_rows_at_once(likelihood)):
            outputs = _outputs(self.experts, batch.take(rows), likelihood)
            blends.append([_blend(outputs[:, i], s[None]) for i, s in enumerate(self.shares)])
        return torch.cat([torch.cat(by_fold) for by_fold in blends], dim=1)

    def served(self, problem: Problem, draws: int, rule: PruningRule) -> Trained:
        """The best setting's networks, to be served in place of a student."""
        networks = copy.deepcopy(self.networks)  # pruning would change the teacher
        return dun.pruned(Trained(networks, problem, self.setting, 0.0, draws), rule)


def train_teacher(
    problem: Problem, run: Run, settings: Sequence[Candidate], beta: float
) -> Teacher:
    """Every setting trains briefly, as one batched network over the folds; the best go on."""
    named = {f"setting {i}": candidate for i, candidate in enumerate(settings, start=1)}
    brief = {name: training_of(each.shortened(_FIRST_ROUND)) for name, each in named.items()}
    outcomes = dict(zip(brief, run_each(problem, run, brief, _TIME_SHARES[0]), strict=True))

    ranked = sorted(named, key=lambda name: outcomes[name].nll)
    survivors = {
        f"{name} continued": _continued(problem, named[name], outcomes[name])
        for name in ranked[: _SURVIVORS.get(problem.options.effort, 1)]
        if outcomes[name].useful_steps == math.inf  # else it has begun to overfit
    }
    parts: dict[str, Part[Any]] = {name: training_of(each) for name, each in survivors.items()}
    parts |= _other_models(problem) | {"outliers": partial(_outliers, beta=beta)}
    models = dict(zip(parts, run_each(problem, run, parts, _TIME_SHARES[1]), strict=True))
    outcomes |= {name: models.pop(name) for name in survivors}
    outliers, candidates = models.pop("outliers"), named | survivors

    networks = {
        name: restored(problem, candidates[name].architecture, run.generator(name), outcome)
        for name, outcome in outcomes.items()
    }
    experts = [
        Expert(f"{name}, depth {depth}", _Depths(network.eval().requires_grad_(False)), depth)
        for name, network in networks.items()
        for depth in range(network.architecture.depth + 1)
    ]
    experts += [Expert(name, model, 0) for name, model in models.items() if model]
    blend = blended(experts, problem, run.generator("blend"))
    best, is_used = min(outcomes, key=lambda name: outcomes[name].nll), blend.shares.any(0)
    told = (
        TeacherPart(expert.name, float(nll) if nll.isfinite() else None, float(share))
        for expert, nll, share in zip(experts, blend.own_nlls, blend.shares.mean(0), strict=True)
    )
    return Teacher(
        [expert for expert, used in zip(experts, is_used, strict=True) if used],
        blend.shares[:, is_used],
        blend.nll,
        candidates[best],
        networks[best],
        outcomes[best].nll,
        outliers,
        {"teacher": tuple(told)} | problem.outlier_record(outliers),
    )


class Blend(NamedTuple):
    shares: Tensor  # [fold, expert]
    nll: float  # out of fold, as are the others
    own_nlls: Tensor  # [expert]


@torch.no_grad()
def blended(experts: Sequence[Expert], problem: Problem, generator: torch.Generator) -> Blend:
    """Greedy selection with replacement (Caruana et al., 2004), by likelihood out of fold.

    On a few hundred rows it would follow the noise, so it is repeated on bootstrap samples. Each
    fold's shares are chosen on the other folds' rows, so that they do not flatter its own.
    """
    likelihood, rows = problem.likelihood, _rows_to_judge(problem)
    fold, row = rows.weights.nonzero().T
    outputs = _outputs(experts, rows.inputs, likelihood)[:, fold, row]  # [expert, pair, output]
    targets, weights = rows.targets[row], rows.weights[fold, row]

    def nlls(counts: Tensor, pairs: Tensor, factors: Tensor | float = 1.0) -> Tensor:
        """[blend] at the best temperature, which calibration will find."""
        blends, own = _blend(outputs[:, pairs], counts), weights[pairs] * factors
        each = [-likelihood.log_prob(blends, targets[pairs], t) @ own for t in _TEMPERATURES]
        return torch.stack(each).amin(0).nan_to_num(torch.inf, torch.inf) / own.sum()

    one_of_each, counts = torch.eye(len(experts)), torch.zeros(problem.members, len(experts))
    for i, total in enumerate(counts):
        others = (fold != i).nonzero()[:, 0]
        for _ in range(_BAGS):
            pairs = others[torch.randperm(len(others), generator=generator)]
            pairs = pairs[: max(_CELLS_OF_A_BAG // likelihood.n_outputs, _FEWEST_ROWS)]
            bag, factors = 0 * total, torch.empty(len(pairs)).exponential_(generator=generator)
            for _ in range(_BLEND_ROUNDS):
                bag += one_of_each[nlls(bag + one_of_each, pairs, factors).argmin()]
            total += bag

    # Trees say nothing of the noise, so each fold keeps an expert that does.
    is_needed = one_of_each[(counts * ~outputs[:, 0, -1].isnan()).argmax(1)].bool()
    counts *= is_needed | (counts.sum(0) >= _LEAST_SHARE * counts.sum())
    shares = counts / counts.sum(1, keepdim=True)
    blends = _blend(outputs, shares)[fold, torch.arange(len(fold))]
    own_nlls = nlls(one_of_each, torch.arange(len(fold)))
    return Blend(shares, _least_nll(likelihood, blends, targets, weights), own_nlls)


def _rows_to_judge(problem: Problem) -> Examples[Batch]:
    count, most = len(problem.validation), _rows_at_once(problem.likelihood)
    return problem.validation.take(torch.arange(0, count, 1 + count // most))


def _least_nll(likelihood: Likelihood, outputs: Tensor, targets: Tensor, weights: Tensor) -> float:
    each = [-likelihood.log_prob(outputs, targets, t) @ weights for t in _TEMPERATURES]
    return float(min(each) / weights.sum())


def _rows_at_once(likelihood: Likelihood) -> int:
    """Every expert and fold has outputs for them, which with many classes would fill the memory."""
    return min(max(_CELLS_AT_ONCE // likelihood.n_outputs, _FEWEST_ROWS), _MOST_ROWS)


def _blend(outputs: Tensor, shares: Tensor) -> Tensor:
    """[expert, ...] and [blend, expert] -> [blend, ...]. An output of NaN has no say."""
    flat = outputs.flatten(1)
    means = (shares @ flat.nan_to_num(0.0)) / (shares @ (~flat.isnan()).float())
    return means.view(len(shares), *outputs.shape[1:])


def _outputs(experts: Sequence[Expert], batch: Batch, likelihood: Likelihood) -> Tensor:
    """[expert, fold, row, output], and NaN for the outputs that an expert lacks."""
    by_model = {model: model(batch) for model in dict.fromkeys(e.model for e in experts)}
    own = (by_model[expert.model][expert.variant] for expert in experts)
    padded = (
        torch.nn.functional.pad(x, (0, likelihood.n_outputs - x.shape[-1]), value=torch.nan)
        for x in own
    )
    return torch.stack(list(padded))


@final
@dataclass(frozen=True)
class _Depths:
    """A network at the means of its weights."""

    network: Network

    def __call__(self, batch: Batch) -> Tensor:
        outputs: Tensor = self.network(batch)
        return outputs[:, :, 0].transpose(0, 1)


def _other_models(problem: Problem) -> dict[str, Part[Model | None]]:
    if not trees.suit(problem):
        return {}
    return {"linear model": _linear_model, **dict.fromkeys(trees.forests_for(problem), trees.grow)}


def _linear_model(problem: Problem, run: Run, name: str, time_share: float) -> Model:
    """A network that has only its linear path, fitted by scikit-learn."""
    shape = Architecture(family="joint", stream_width=1, noise="constant", members=problem.members)
    return _Depths(starts.linear(problem, shape, run.generator(name)).eval())


def _outliers(problem: Problem, run: Run, name: str, time_share: float, *, beta: float) -> Batch:
    scale = problem.search_scale(Architecture(family="joint"))
    scale = scale._replace(vae_steps=math.ceil(_VAE_SHARE * scale.vae_steps))
    return nas.make_outliers(problem, run, SearchSettings(scale=scale, beta=beta))


def _continued(problem: Problem, candidate: Candidate, outcome: Outcome) -> Candidate:
    """From the first round's weights. The rate rises again, so it takes a while to beat them."""
    schedule = candidate.schedule
    patience = schedule.patience and schedule.patience + round(_FIRST_ROUND * schedule.steps)
    patient = replace(schedule, patience=patience)
    continued = replace(candidate, schedule=patient, build=partial(restored, outcome=outcome))
    return continued.shortened(
        _SECOND_ROUND if problem.strata is None else _SECOND_ROUND_OF_CLASSES
    )
