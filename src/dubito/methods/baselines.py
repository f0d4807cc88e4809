"""The four baselines of Wang et al. (2022), on that paper's templates."""

from dataclasses import replace

from dubito.architecture import Architecture
from dubito.fit.candidates import DRAWS, Trained, chain_candidates, train_best
from dubito.fit.problem import Problem
from dubito.fit.run import Run


def plain(problem: Problem, run: Run) -> Trained:
    """One network with fixed weights."""
    return train_best(problem, run, chain_candidates(problem, template(problem)))


def ensemble(problem: Problem, run: Run) -> Trained:
    """A deep ensemble (Lakshminarayanan, Pritzel and Blundell, 2017)."""
    architecture = replace(template(problem), members=problem.settings.get("members", 10))
    return train_best(problem, run, chain_candidates(problem, architecture))


def dropout(problem: Problem, run: Run) -> Trained:
    """Monte Carlo dropout (Gal and Ghahramani, 2016)."""
    architecture = replace(template(problem), dropout=problem.settings.get("dropout", 0.1))
    draws = problem.settings.get("draws", DRAWS)
    return train_best(problem, run, chain_candidates(problem, architecture), draws)


def bayes(problem: Problem, run: Run) -> Trained:
    """Bayes by Backprop (Blundell et al., 2015), in all layers or in the last few."""
    fixed, settings = template(problem), problem.settings
    last_n = max(settings.bayesian_layers(range(len(fixed.hidden) + 2)))
    architecture = replace(fixed, bayesian_layers=last_n)
    candidates = chain_candidates(problem, architecture, kl_weight(problem))
    return train_best(problem, run, candidates, settings.get("draws", DRAWS))


def template(problem: Problem) -> Architecture:
    """The chain, with any width, activation and kernel size that the user named."""
    return problem.settings.unsearched(problem.chain_template())


def kl_weight(problem: Problem) -> float:
    """On a few hundred rows the true bound keeps a deep Bayesian tail at its prior."""
    return problem.settings.get("kl_weight", 0.1, published=1.0)
