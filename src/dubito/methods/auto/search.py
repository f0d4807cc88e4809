"""The search for the shape of a table's student.

On a few hundred validation rows, architectures differ by less than the noise. A teacher labels any
number of rows, so a short training ranks them reliably.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

from dubito.architecture import Architecture, Layer
from dubito.fit.candidates import Candidate, Trained
from dubito.fit.cost import multiply_adds
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.tables import TableProblem
from dubito.fit.workers import run_each
from dubito.methods.auto.distillation import Lessons
from dubito.methods.auto.population import tails
from dubito.methods.auto.student import distil, lessons_from, student_steps
from dubito.methods.auto.teacher import Teacher
from dubito.runtime.record import Finalist

Position = tuple[int, ...]
"""For each decision, the number of the option taken."""

_USUAL_WIDTH = 64
_START = {"bins": 12, "width": 32, "depth": 2}
_SHARE_OF_STEPS = 0.17
_GAIN_OF_ALL_STEPS = 3.0  # the most by which they divide a candidate's divergence
_COST_WEIGHT = 0.0015  # a student twice as dear must be 0.001 nats closer
_FIXED_COST = 4_000  # multiply-adds that take as long as reading a row and mixing its answers
_ROUNDS = {"quick": 0, "standard": 2, "thorough": 4}
_TIME_SHARE = 0.15  # of what a time limit leaves, for each batch of candidates


@dataclass(frozen=True)
class StudentSpace:
    """The options of each decision, from cheap to dear."""

    options: Mapping[str, Sequence[Any]]
    template: Architecture
    cost_weight: float

    @classmethod
    def of(cls, problem: TableProblem, settings: Sequence[Candidate]) -> Self:
        get, shapes = problem.settings.get, [setting.architecture for setting in settings]
        is_stepped = any(shape.bins for shape in shapes)
        widths = get("widths", (0.125, 0.25, 0.5, 1.0, 2.0))
        options: dict[str, Sequence[Any]] = {
            "bins": (0, 4, 12, 48) if is_stepped else (0,),
            "repeats": (False, True) if is_stepped and problem.repeated_values else (False,),
            "width": sorted({max(1, round(_USUAL_WIDTH * factor)) for factor in widths}),
            "depth": range(1, 2 + shapes[0].depth),
            "activation": get("activations", ("relu", "silu")),
            "tail": tails(problem),
        }
        has_rounds = _ROUNDS[problem.options.effort] > 0
        # With no rounds it stays unread, so that the user is told that it has no effect.
        cost_weight = get("cost_weight", _COST_WEIGHT) if has_rounds else _COST_WEIGHT
        return cls(options, Architecture(noise=shapes[0].noise), cost_weight)

    @property
    def start(self) -> Position:
        def nearest(values: Sequence[Any], usual: int | None) -> int:
            distances = [0 if usual is None else abs(value - usual) for value in values]
            return distances.index(min(distances))

        return tuple(nearest(values, _START.get(name)) for name, values in self.options.items())

    def architecture(self, position: Position) -> Architecture:
        bins, repeats, width, depth, activation, tail = (
            values[i] for values, i in zip(self.options.values(), position, strict=True)
        )
        layers = (Layer(width, activation),) * max(depth, tail)  # the first layer is always shared
        return replace(
            self.template, layers=layers, bins=bins, repeats=repeats, bayesian_layers=tail
        )

    def moved(self, position: Position, steps: Iterable[tuple[int, int]]) -> Position:
        """By each (decision, number of options), as far as there are options."""
        moved, counts = list(position), [len(values) for values in self.options.values()]
        for decision, step in steps:
            moved[decision] = min(max(moved[decision] + step, 0), counts[decision] - 1)
        return tuple(moved)

    def steps(self) -> Iterator[tuple[int, int]]:
        return ((decision, step) for decision in range(len(self.options)) for step in (-1, 1))


@dataclass
class StudentSearch:
    """Minimises KL(teacher || student) + cost_weight * log(multiply-adds)."""

    problem: TableProblem
    run: Run
    space: StudentSpace
    teacher: Teacher
    divergences: dict[Architecture, float] = field(default_factory=dict)
    _inputs: dict[tuple[int, bool], int] = field(default_factory=dict)  # of each embedding

    @cached_property
    def lessons(self) -> Lessons:
        return self.run.once("lessons", lambda: lessons_from(self.teacher, self.problem, self.run))

    def best(self, allowed: float) -> Architecture | None:
        """Pattern search (Hooke and Jeeves, 1961). None if no student will diverge so little.

        It tries one step in each decision. From then on it takes all the steps that paid at once,
        and tries one more of each.
        """
        space, rounds = self.space, _ROUNDS[self.problem.options.effort]
        here, steps = space.start, list(space.steps())
        hopeless = _GAIN_OF_ALL_STEPS * allowed
        if allowed <= 0:
            return None
        if not rounds:
            return self._shape(here)
        for _ in range(rounds):
            tried = {step: space.moved(here, [step]) for step in steps}
            base, *losses = self.losses([here, *tried.values()])
            if min(self.divergences.values()) > hopeless:
                if self.run.is_shortened:  # then these trainings say little of the last one
                    break
                return None
            paid = sorted(
                (loss, step) for step, loss in zip(steps, losses, strict=True) if loss < base
            )
            steps = list({step[0]: step for _, step in reversed(paid)}.values())
            here = space.moved(here, steps)
        return min(self.divergences, key=self.loss)

    def losses(self, positions: Sequence[Position]) -> list[float]:
        """The objective of each after a short training, or infinity if its cost rules it out."""
        shapes = [self._shape(position) for position in positions]
        self._train([shape for shape in shapes if self.cost(shape) <= self.cost(shapes[0])])
        least = min(map(self.loss, self.divergences))
        self._train([shape for shape in shapes if self._penalty(shape) < least])
        return [self.loss(shape) if shape in self.divergences else math.inf for shape in shapes]

    def loss(self, shape: Architecture) -> float:
        return self.divergences[shape] + self._penalty(shape)

    def cost(self, shape: Architecture, draws: int | None = None) -> int:
        """Multiply-adds for one row, once frozen."""
        if (key := (shape.bins, shape.repeats)) not in self._inputs:
            self._inputs[key] = self.problem.embedding(shape).frozen_width
        inputs, outputs = self._inputs[key], self.problem.likelihood.n_outputs
        return multiply_adds(shape, (1, 1, inputs), outputs, draws or self.problem.members)

    def finalists(self, chosen: Architecture | None) -> tuple[Finalist, ...]:
        """Every student, with the chosen one first."""
        return tuple(
            self._finalist(shape, self.teacher.nll + self.divergences[shape], self.cost(shape))
            for shape in sorted(self.divergences, key=lambda s: (s != chosen, self.loss(s)))
        )

    def finalists_behind(self, served: Trained, nll: float) -> tuple[Finalist, ...]:
        shape = served.network.architecture
        return self._finalist(shape, nll, self.cost(shape, served.draws)), *self.finalists(None)

    def _train(self, shapes: Sequence[Architecture]) -> None:
        new = [shape for shape in dict.fromkeys(shapes) if shape not in self.divergences]
        steps = math.ceil(_SHARE_OF_STEPS * student_steps(self.problem))
        short = partial(_divergence, lessons=self.lessons, steps=steps)
        numbered = enumerate(new, start=len(self.divergences) + 1)
        if parts := {f"student {i}": partial(short, architecture=shape) for i, shape in numbered}:
            found = run_each(self.problem, self.run, parts, _TIME_SHARE)
            self.divergences |= zip(new, found, strict=True)

    def _penalty(self, shape: Architecture) -> float:
        return self.space.cost_weight * math.log(_FIXED_COST + self.cost(shape))

    def _finalist(self, shape: Architecture, nll: float, cost: int) -> Finalist:
        latency_ms = self.run.budget.expected_ms(shape) if self.run.budget else None
        return Finalist(nll, cost, latency_ms, shape.summary(), self.divergences.get(shape))

    def _shape(self, position: Position) -> Architecture:
        shape, budget = self.space.architecture(position), self.run.budget
        return budget.largest_allowed(shape) if budget else shape


def _divergence(problem: Problem, run: Run, name: str, time_share: float, **student: Any) -> float:
    return distil(problem, run, name, time_share, **student).divergence()
