"""The student of a table: one small network that learns the teacher's answers and doubts."""

import time
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dubito.architecture import Architecture
from dubito.arrays import Floats
from dubito.data.encoded import Encoded
from dubito.fit.candidates import Trained, final_time_share
from dubito.fit.problem import EFFORT_FACTORS, Problem
from dubito.fit.run import Run
from dubito.fit.workers import run_each
from dubito.methods.auto.distillation import Distillation, Lessons
from dubito.methods.auto.teacher import Teacher
from dubito.nn.embedding import StudentEmbedding
from dubito.nn.head import Dense, Particles
from dubito.nn.inputs import Batch, TableTensors, joined
from dubito.nn.muon import Muon
from dubito.nn.network import Network

STEPS = 1_000
"""Of the student that is served, at the standard effort."""

_BATCH = 256
_RATE, _USUAL_WIDTH = 0.025, 64
_MUON_RATE = 0.05
_MIXED_ROWS, _ROWS_TO_JUDGE = 24_000, 2_000
_MOST_CELLS = 20_000_000
_SWAPPED = (0.02, 0.4)  # the least and the most of a mixed row's cells
_SERVED_TIME_SHARE = 0.35  # the rest is for the students that calibrate it
_LABELLING_TIME_SHARE, _LABELLING_PARTS, _CHUNK = 0.15, 4, 8_192


def lessons_from(teacher: Teacher, problem: Problem, run: Run) -> Lessons:
    """Mixtures of training rows, the rows that some fold left out, and the VAE's outliers."""
    generator = run.generator("lessons")
    columns = problem.data.inputs.columns + problem.members * problem.likelihood.n_outputs
    usable = min(_MOST_CELLS // columns, _BATCH * student_steps(problem))
    count = min(round(_MIXED_ROWS * _effort(problem)), usable)
    everyone = problem.training.take(torch.randperm(len(problem.training), generator=generator))
    real = everyone.take((everyone.weights == 0).any(0).nonzero()[: count // 4, 0])
    mixed, sources = _mixed_rows(everyone.inputs, _ROWS_TO_JUDGE + count, generator)
    inputs = joined(mixed, teacher.outliers, real.inputs)
    assert isinstance(inputs, TableTensors)
    made_up = torch.ones(problem.members, len(inputs.numbers) - len(real))
    weights = torch.cat([made_up, (real.weights == 0) * problem.members], dim=1)

    of_outliers = torch.ones(problem.members, len(teacher.outliers[0]))
    parts_seen = [everyone.weights[:, sources] > 0, of_outliers, torch.zeros_like(real.weights)]
    blind_weights = torch.cat(parts_seen, dim=1)
    # In random order, so that a time limit may end the labelling anywhere.
    order = torch.arange(weights.shape[1])
    learnt = order[_ROWS_TO_JUDGE:]
    learnt[:] = learnt[torch.randperm(len(learnt), generator=generator)]
    shares = order.chunk(_LABELLING_PARTS)
    parts = {
        f"labelling {i}": partial(_labels, teacher, inputs.take(rows))
        for i, rows in enumerate(shares, start=1)
    }
    labels = run_each(problem, run, parts, _LABELLING_TIME_SHARE)
    done = torch.cat([rows[: own.shape[1]] for rows, own in zip(shares, labels, strict=True)])
    outputs = torch.cat(labels, dim=1)
    return Lessons(
        inputs.take(done), outputs, weights[:, done], _ROWS_TO_JUDGE, _BATCH, blind_weights[:, done]
    )


def _labels(
    teacher: Teacher, rows: TableTensors, problem: Problem, run: Run, name: str, time_share: float
) -> Tensor:
    """[fold, row, output] for as many of the rows as time allows."""
    chunks = run.in_time(name, torch.arange(len(rows.numbers)).split(_CHUNK), time_share, least=1)
    return torch.cat([teacher(rows.take(chunk)) for chunk in chunks], dim=1)


def _mixed_rows(rows: Batch, count: int, generator: torch.Generator) -> tuple[TableTensors, Tensor]:
    """Each is a real row with some of its cells taken from another. Then [row] those real rows."""
    first, second = (torch.randint(len(rows[0]), (count,), generator=generator) for _ in range(2))
    share = torch.empty(count, 1).uniform_(*_SWAPPED, generator=generator)
    mixed = (
        torch.where(torch.rand(ours.shape, generator=generator) < share, theirs, ours)
        for ours, theirs in zip(rows.take(first), rows.take(second), strict=True)
    )
    return TableTensors(*mixed), first


def distil(
    problem: Problem,
    run: Run,
    name: str,
    time_share: float,
    *,
    architecture: Architecture,
    lessons: Lessons,
    steps: int,
) -> Distillation:
    def make(slowdown: float, generator: torch.Generator) -> Distillation:
        network = problem.network(architecture, generator)
        layers = [dense.mean for dense in network.head if isinstance(dense, Dense)]
        for i in range(-architecture.bayesian_layers, 0):
            network.head[i] = Particles.like(layers[i], problem.members)
        if isinstance(embedding := network.embedding, StudentEmbedding):
            # A repeated value's weights are seldom trained, so they start with no effect.
            layers[0].weight.data[:, embedding.embedding.width :] = 0
        optimisers = _optimisers(network, slowdown)
        # All students see the same batches, so that only their shapes differ.
        return Distillation(network, lessons, optimisers, run.generator("batches"))

    return run.stage(name, make, steps, time_share, has_own_rate=True)


def _optimisers(network: Network, slowdown: float) -> list[torch.optim.Optimizer]:
    """Muon leaves the student a quarter nearer its teacher than Adam does, in fewer steps."""
    matrices = [dense.mean.weight for dense in network.head if isinstance(dense, Dense)]
    others = [p for p in network.parameters() if not any(p is each for each in matrices)]
    # At one rate, a narrow network would learn more slowly, and seem worse than it is.
    rate = _RATE * (_USUAL_WIDTH / network.architecture.layers[0].width) ** 0.5
    return [
        torch.optim.Adam(others, slowdown * rate, betas=(0.9, 0.95), fused=True),
        Muon(matrices, slowdown * _MUON_RATE, weight_decay=0.0),
    ]


def train_student(
    problem: Problem, run: Run, teacher: Teacher, lessons: Lessons, architecture: Architecture
) -> tuple[Trained, float]:
    """The student that may be served, and its divergence."""
    if run.fallbacks and run.fallbacks[-1].family == architecture.family:
        architecture = run.fallbacks[-1]
    began, name, steps = time.monotonic(), f"student's {run.final_stage}", student_steps(problem)
    stage = distil(
        problem,
        run,
        name,
        final_time_share(run)
        * (1.0 if problem.rows.held_out.members is None else _SERVED_TIME_SHARE),
        architecture=architecture,
        lessons=lessons,
        steps=steps,
    )
    trained = Trained(
        stage.network.eval().requires_grad_(False),
        problem,
        replace(teacher.setting, architecture=architecture),
        time.monotonic() - began,
        draws=problem.members,
    )
    return trained, stage.divergence()


def cross_fitted(student: Trained, run: Run, lessons: Lessons) -> Trained:
    """The student, with stand-ins of its shape that answer the rows which they have not learnt.

    Each of those learns from one fold's teacher, and from no lesson made of that fold's rows.
    """
    problem, shape = student.problem, student.network.architecture
    if problem.rows.held_out.members is None or lessons.blind_weights is None:
        return student  # no fold saw the rows that calibrate
    stage = distil(
        problem,
        run,
        f"cross-fitted students' {run.final_stage}",
        final_time_share(run),
        architecture=replace(shape, members=problem.members, bayesian_layers=0),
        lessons=lessons._replace(weights=lessons.blind_weights),
        steps=student_steps(problem),
    )
    return replace(student, stand_in=partial(_outputs, stage.network.cpu().eval()))


@torch.no_grad()
def _outputs(network: Network, rows: Encoded) -> Floats:
    """[fold, row, output]"""
    outputs: Tensor = network(network.batch_of(*map(torch.from_numpy, rows.feeds().values())))
    return outputs[:, 0, 0].numpy()


def student_steps(problem: Problem) -> int:
    """More for a table of more rows, whose teacher knows more."""
    growth = max(1.0, len(problem.data) / 4_000) ** 0.4
    return problem.steps(STEPS * growth * _effort(problem) / EFFORT_FACTORS[problem.options.effort])


def _effort(problem: Problem) -> float:
    """A student's steps are cheap, so the quick effort spares fewer of them."""
    return max(EFFORT_FACTORS[problem.options.effort], 0.4)
