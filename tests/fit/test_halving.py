"""Successive halving, on planted learning curves."""

from dataclasses import replace

import numpy as np
import pytest

from dubito.architecture import Architecture, Layer
from dubito.fit import trials
from dubito.fit.run import Run
from dubito.progress import Silent


@pytest.fixture
def race(problem_of, labels, monkeypatch):
    """Candidates are their widths, and their weights count the steps that they have had."""

    def race(loss, widths, rungs, overfits=()):
        def train(problem, candidate, run):
            width = candidate.architecture.layers[0].width
            steps = (candidate.weights or {"steps": 0})["steps"] + candidate.schedule.steps
            useful = 1 if width in overfits else np.inf
            return trials.Trial(
                replace(candidate, weights={"steps": steps}), loss(width, steps), useful
            )

        monkeypatch.setattr(trials, "train", train)
        problem = problem_of(labels, method="plain")
        problem = replace(problem, recipe=replace(problem.recipe, steps=100))
        candidates = [problem.candidate(Architecture(layers=(Layer(width),))) for width in widths]
        ranked = trials.successive_halving(problem, Run(0, Silent()), "race", candidates, rungs)
        return [
            (t.candidate.architecture.layers[0].width, t.candidate.weights["steps"]) for t in ranked
        ]

    return race


def test_a_third_go_on_from_their_weights_and_a_late_bloomer_among_them_wins(race):
    ranked = race(lambda width, steps: abs(width - steps / 10 - 2.2), range(1, 10), (0.1, 0.2, 0.4))
    assert ranked[:3] == [(4, 70), (3, 30), (2, 30)]
    assert [steps for _, steps in ranked[3:]] == [10] * 6


def test_a_winner_that_has_begun_to_overfit_trains_no_further(race):
    assert race(lambda width, _: width, (2, 1, 3), (0.1, 0.5), overfits={1})[0] == (1, 10)
