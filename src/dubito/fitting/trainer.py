"""Trains networks on one division of the rows, here or through an executor."""

import math
import time
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import torch

from dubito.architecture import Architecture
from dubito.arrays import Array
from dubito.fitting.devices import torch_settings
from dubito.fitting.partition import Partition
from dubito.fitting.plan import Candidate
from dubito.fitting.problem import Problem
from dubito.fitting.runner import Runner
from dubito.fitting.training import Training
from dubito.nn.inputs import default_device
from dubito.nn.networks import Network
from dubito.progress import Silent


@dataclass(frozen=True)
class Outcome:
    """What is left of a training, in a form that can cross to another process."""

    weights: dict[str, Array]
    nll: float  # on the validation rows
    useful_steps: float  # before it overfitted; infinite if it never did


class Trainer:
    """A stage's result depends on its name and the seed, and not on where it runs."""

    def __init__(
        self, problem: Problem, rows: Partition, runner: Runner, executor: Executor | None = None
    ) -> None:
        self.problem, self.rows, self.runner, self.executor = problem, rows, runner, executor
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

    def train_each(self, candidates: Mapping[str, Candidate], time_share: float) -> list[Outcome]:
        """Independent stages, which share `time_share` of the time left equally."""
        share = time_share / len(candidates)
        if self.executor is None:
            return [
                _outcome(self.train(stage, candidate, share / (1 - i * share)))
                for i, (stage, candidate) in enumerate(candidates.items())
            ]
        runner = self.runner
        errand = _Errand(
            self.problem,
            self.rows,
            replace(runner, progress=Silent(), notes=[]),
            share * (runner.deadline - time.monotonic()),
            default_device(),
            torch.get_num_threads(),
        )
        futures = [self.executor.submit(errand.run, *item) for item in candidates.items()]
        outcomes = []
        for stage, future in zip(candidates, futures, strict=True):
            outcome, notes = future.result()
            outcomes.append(outcome)
            for note in notes:
                runner.note(note)
            runner.progress.update(stage, 1.0)
        return outcomes

    def train_apart(self, stage: str, candidate: Candidate, time_share: float) -> Network:
        """Each member as a stage of its own, on batches of its own; then all as one network."""
        whole = candidate.architecture
        member = replace(candidate, architecture=replace(whole, members=1))
        stages = {f"{stage} of member {i + 1}": member for i in range(whole.members)}
        lone = Partition(self.rows.trains[:1], self.rows.validates[:1], self.rows.held_out)
        trainer = Trainer(self.problem, lone, self.runner, self.executor)
        return self._side_by_side(whole, trainer.train_each(stages, time_share))

    def _side_by_side(self, architecture: Architecture, members: list[Outcome]) -> Network:
        generator = self.runner.generator("members")
        network = self.inputs.network(architecture, self.problem.likelihood, generator)
        for name, tensor in network.state_dict().items():
            parts = [torch.as_tensor(member.weights[name]) for member in members]
            # Members lie along the first axis of whatever they do not share.
            tensor.copy_(parts[0] if parts[0].shape == tensor.shape else torch.cat(parts))
        return network.eval().requires_grad_(False)


@dataclass(frozen=True)
class _Errand:
    """All that another process needs to train a stage as this one would."""

    problem: Problem
    rows: Partition
    runner: Runner
    seconds: float  # not a deadline, since clocks differ between machines
    device: torch.device
    threads: int

    def run(self, stage: str, candidate: Candidate) -> tuple[Outcome, list[str]]:
        runner = replace(self.runner, deadline=time.monotonic() + self.seconds, notes=[])
        with torch_settings(self.device, self.threads):
            training = Trainer(self.problem, self.rows, runner).train(stage, candidate, 1.0)
        return _outcome(training), runner.notes


def _outcome(training: Training) -> Outcome:
    best_step = int(training.best_step)
    return Outcome(
        {name: tensor.cpu().numpy() for name, tensor in training.best.state_dict().items()},
        float(training.best_nll),
        best_step if best_step < training.schedule.steps / 2 else math.inf,
    )
