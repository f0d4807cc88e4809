"""What a recipe asks of the pipeline."""

from dataclasses import dataclass

from dubito.architecture import Architecture
from dubito.config import PruningRule
from dubito.fitting.training import Schedule
from dubito.search.searcher import SearchSettings
from dubito.search.space import SearchSpace


@dataclass(frozen=True)
class Candidate:
    """A network, and a way to train it."""

    architecture: Architecture
    schedule: Schedule


@dataclass(frozen=True, kw_only=True)
class SearchPlan:
    """A search, and the VAE that makes its outliers."""

    space: SearchSpace
    settings: SearchSettings
    vae_steps: int
    vae_rate: float
    beta: float


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Try the candidates, search around the best, train it afresh, prune it and freeze it."""

    candidates: tuple[Candidate, ...]
    trial_share: float = 1.0  # of a candidate's steps that its trial gets
    search: SearchPlan | None = None
    by_folds: bool = False  # each member leaves out its own fold
    exact_posterior: bool = False
    prune: PruningRule | None = None
    draws: int = 1
    may_bend_target: bool = False
    calibrate_spread: bool = True
