"""How long a plan for images will take, from its arithmetic and a short timing."""

import time

import numpy as np
import torch

from dubito.fitting.plan import Plan
from dubito.nn.convolution import Conv
from dubito.nn.precision import mixed_precision
from dubito.search.cost import multiply_adds
from dubito.search.searcher import PATHS

_FORWARD_SHARE = 1 / 3  # of a training step
_PATHS_SAMPLED = 200


def forecast_hours(plan: Plan, shape: tuple[int, int, int]) -> float:
    """Rough: it takes the found network for an average path, and ignores what is not arithmetic."""
    first = plan.candidates[0]
    cost = float(multiply_adds(first.architecture, shape))
    images = first.schedule.steps * first.schedule.batch_size
    work = cost * images * plan.trial_share * len(plan.candidates) * (len(plan.candidates) > 1)
    if plan.search:
        space, settings = plan.search.space, plan.search.settings
        paths = np.random.default_rng(0).integers(
            space.option_counts, size=(_PATHS_SAMPLED, len(space.option_counts))
        )
        cost = float(np.mean([multiply_adds(space.architecture(p), shape) for p in paths.tolist()]))
        # Each path runs on a batch and a half; about half of the paths repeat it for every draw.
        judging = PATHS * 1.5 * _FORWARD_SHARE * settings.draws / 2 / settings.steps_per_update
        work += cost * settings.steps * settings.batch_size * (1 + (1 - settings.warm_up) * judging)
    return (work + cost * images) * _seconds_per_multiply_add() / 3600


def _seconds_per_multiply_add() -> float:
    """In training, so with the backward pass."""
    rows, channels, side, repeats = 64, 64, 16, 3
    x = torch.ones(rows, channels, side, side, requires_grad=True)
    conv = Conv(channels, channels, 3, generator=torch.Generator(x.device))
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        with mixed_precision(x.device, training=True):
            loss = conv(x).sum()
        float(torch.autograd.grad(loss, [x, conv.weight])[1].sum())  # waits for a GPU
        seconds.append(time.perf_counter() - began)
    return min(seconds) / (rows * side**2 * channels**2 * 9)
