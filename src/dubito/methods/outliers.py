"""Out-of-distribution inputs from a VAE (Wang et al., 2022, section 3.3)."""

from dataclasses import replace
from typing import final

import torch

from dubito.fit.problem import Candidate, Problem
from dubito.fit.run import Run
from dubito.fit.training import Batches, Stage
from dubito.fit.trials import MAKING_TIME
from dubito.nn.augmentation import Augmentation
from dubito.nn.inputs import Batch, joined
from dubito.nn.objectives import TrainingLoss
from dubito.nn.outliers import OutlierMaker

_OUTLIERS = 2_000
_DRAWS = 4  # from which a step of training estimates a variance
_MOST_VALUES = 50_000_000  # made-up rows are kept as floats, so there are fewer of large images


def make_outliers(problem: Problem, run: Run) -> Batch:
    """Fit a VAE to the training rows, and decode z ~ N(mean, std + beta) around them."""
    recipe, run = problem.recipe, run.part("outlier model", MAKING_TIME)
    vae = run.stage(lambda generator: VAETraining(problem, generator), recipe.vae_steps).vae
    rows, generator = problem.training, run.generator("outliers")
    chosen = torch.randint(len(rows), (rows_to_keep(problem, _OUTLIERS),), generator=generator)
    batches = map(rows.inputs.take, chosen.split(4 * recipe.batch_size))
    return joined(*(vae.outliers(batch, recipe.beta, generator) for batch in batches))


def rows_to_keep(problem: Problem, wanted: int) -> int:
    """As many of the made-up rows that are wanted as fit in memory, and at least two batches."""
    values = sum(part.numel() for part in problem.training.inputs.take(torch.arange(1)))
    values += problem.members * problem.likelihood.n_outputs  # a teacher's answers
    return max(min(wanted, _MOST_VALUES // values), 2 * problem.recipe.batch_size)


def exposed(problem: Problem, candidate: Candidate, outliers: Batch | None) -> Candidate:
    """Trained against outliers too, if the recipe gives that any weight.

    `nas` teaches its draws to disagree on them, and `auto` teaches a flat answer.
    """
    weight = problem.recipe.outlier_weight
    if not (weight and outliers and isinstance(candidate.objective, TrainingLoss)):
        return candidate
    # Decoded images are blurred, and need blurred images with true labels beside them.
    maker = OutlierMaker(outliers[0] if "blur" in problem.augmentation.names else None)
    draws = _DRAWS if problem.options.method == "nas" else 1
    loss = replace(candidate.objective, outliers=maker, outlier_weight=weight, draws=draws)
    return replace(candidate, objective=loss)


@final
class VAETraining(Stage):
    """Climbs the VAE's evidence lower bound."""

    def __init__(self, problem: Problem, generator: torch.Generator) -> None:
        super().__init__(generator)
        recipe, self.rows = problem.recipe, problem.training.inputs
        self.vae, self.augmentation = problem.vae(generator), Augmentation(recipe.vae_augmentations)
        self.batches = Batches(len(problem.training), recipe.search_batch)
        self.optimisers = [torch.optim.Adam(self.vae.parameters(), recipe.vae_rate, fused=True)]

    def step(self, index: int, done: float) -> None:
        batch = self.augmentation(self.rows.take(self.batches.draw(self.generator)), self.generator)
        self.descend(self.vae.negative_elbo(batch, self.generator), *self.optimisers)
