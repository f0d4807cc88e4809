"""What a recipe asks of the pipeline."""

from dataclasses import dataclass, replace

from dubito.architecture import Architecture
from dubito.config import PruningRule
from dubito.fitting.starts import Start, cold
from dubito.fitting.training import Schedule
from dubito.search.searcher import SearchSettings
from dubito.search.space import SearchSpace


@dataclass(frozen=True)
class Candidate:
    """A network, and a way to train it."""

    architecture: Architecture
    schedule: Schedule
    start: Start = cold


@dataclass(frozen=True, kw_only=True)
class SearchPlan:
    """A search, and the VAE that makes its outliers."""

    space: SearchSpace
    settings: SearchSettings
    vae_steps: int
    vae_width: int
    vae_rate: float
    beta: float
    train_against_outliers: bool = False  # else they only choose the architecture
    needs_trial: bool = False  # even of a lone candidate, for `paced_for`
    retrain_finalists: bool = False  # the path found, and that path with the shortest tail
    time_share: float = 0.3  # of what a time limit leaves

    def paced_for(self, useful_steps: float) -> "SearchPlan":
        """Slow the shared weights down, so that paths are not compared on how they overfit."""
        pace = min(1.0, max(0.1, 2 * useful_steps / self.settings.steps))
        rate = pace * self.settings.learning_rate
        return replace(self, settings=replace(self.settings, learning_rate=rate))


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
