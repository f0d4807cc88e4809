"""Trials, the search and the training, on one division of the rows."""

import math
from dataclasses import replace

import torch

from dubito.fitting.partition import Partition
from dubito.fitting.plan import Candidate, Plan
from dubito.fitting.problem import Problem
from dubito.fitting.runner import Runner
from dubito.fitting.searching import Finding, search_around
from dubito.fitting.training import Training

_TRIALS_TIME_SHARE = 0.3


class Trainer:
    """Trains candidates on one division of the rows."""

    def __init__(self, problem: Problem, rows: Partition, runner: Runner) -> None:
        self.problem, self.runner = problem, runner
        self.usable = (rows.trains | rows.validates).sum(axis=0) > 0
        self.inputs = problem.inputs.take(rows.trains.sum(axis=0) > 0)
        self.examples = problem.training_and_validation(rows.trains, rows.validates)

    def train(self, stage: str, candidate: Candidate, time_share: float) -> Training:
        architecture, schedule = candidate.architecture, candidate.schedule

        def make_job(slowdown: float, generator: torch.Generator) -> Training:
            network = self.inputs.network(architecture, self.problem.likelihood, generator)
            candidate.start(network, self.examples[0], generator)
            slowed = replace(schedule, learning_rate=slowdown * schedule.learning_rate)
            return Training(network, self.examples, slowed, generator)

        return self.runner.run(stage, make_job, schedule.steps, time_share)

    def find(self, plan: Plan) -> Finding:
        """Hold the plan's trials and its search."""
        chosen, useful_steps = self._best_of(plan)
        if plan.search is None:
            return Finding(chosen)
        search = plan.search.paced_for(useful_steps)
        return search_around(chosen, search, self.problem, self.usable, self.runner)

    def _best_of(self, plan: Plan) -> tuple[Candidate, float]:
        """The candidate that validates best in a trial, and the steps before it overfitted."""
        if len(plan.candidates) == 1:
            return plan.candidates[0], math.inf
        trials = []
        for i, candidate in enumerate(plan.candidates):
            steps = math.ceil(plan.trial_share * candidate.schedule.steps)
            trial = replace(candidate, schedule=replace(candidate.schedule, steps=steps))
            share = _TRIALS_TIME_SHARE / (len(plan.candidates) - i * _TRIALS_TIME_SHARE)
            job = self.train(f"trial {i + 1}", trial, share)
            useful_steps = int(job.best_step) if job.best_step < steps / 2 else math.inf
            trials.append((float(job.best_nll), i, useful_steps))
        _, best, useful_steps = min(trials)
        return plan.candidates[best], useful_steps
