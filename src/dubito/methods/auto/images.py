"""`auto` on images: a teacher judges networks of every size, and then teaches the winner.

An easy task gets a tiny network, and a hard one a large network.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from dubito.architecture import Architecture
from dubito.config import PruningRule
from dubito.data.encoded import EncodedImages
from dubito.fit.candidates import (
    Candidate,
    Outcome,
    Trained,
    begin,
    restored,
    train_each,
    train_final,
)
from dubito.fit.cost import multiply_adds, stored_weights
from dubito.fit.images import ImageProblem
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.training import optimisers_for
from dubito.fit.workers import run_each
from dubito.methods import dun, nas
from dubito.methods.auto import joint
from dubito.methods.auto.distillation import Distillation, Lessons
from dubito.methods.auto.image_space import ImageSpace
from dubito.methods.nas.bilevel import SearchSettings
from dubito.nn.inputs import ImageStore, ImageTensors, as_images
from dubito.nn.objectives import Teaching
from dubito.runtime.record import Finalist, TeacherPart

_TEACHERS = {"thorough": (3, 0.33)}  # how many, and each one's share of the template's steps
_USUAL_TEACHER = (1, 0.15)
_HEAT_SHARE = 0.12  # of the template's work, at half its batch size; the final has twice that
_FEWEST_STEPS = 30  # fewer would not tell two networks apart
_FINALISTS = 3
_MOST_LESSONS, _LESSONS_TO_JUDGE, _MOST_BYTES, _CHUNK = 16_000, 1_000, 200_000_000, 250
_COST_WEIGHT = 0.02  # so twice the time must buy 0.014 nats
_MOST_WORK, _MOST_STEPS = 1.9, 1.3  # the winner's, over the template's
_LEARNING_EXPONENT = 0.1  # late in training, error falls about as this power of the steps
_LEAST_RESTRAINT, _WEIGHTS_TO_MEMORISE = 0.3, 2  # the second for each row
_TEACHER_TIME_SHARE, _ROUND_TIME_SHARE = 0.15, 0.09


def fit(problem: ImageProblem, run: Run) -> Trained:
    get, design = problem.settings.get, joint.design(problem)
    template = replace(design.space.template, bayesian_layers=min(design.space.bayesian_layers))
    space = ImageSpace.of(problem, template, design.draws)
    settings = SearchSettings(scale=problem.search_scale(template), beta=get("beta", design.beta))
    rule: PruningRule = get("prune", "mode")
    cost_weight = get("cost_weight", _COST_WEIGHT)
    usual = replace(design.candidates[0], architecture=space.start)
    shape = begin(problem, run, [usual], design.draws)[0].architecture

    outliers = nas.make_outliers(problem, run, settings)
    record = problem.outlier_record(outliers)

    teacher, work = None, _HEAT_SHARE * usual.schedule.steps  # in steps of the template
    if len(entrants := _affordable(space, work, run)) > 1:
        # 1. The teacher is the template, trained briefly; or with `thorough`, an ensemble.
        teacher, parts = _train_teacher(problem, run, usual)

        # 2. Successive halving, by each entrant's divergence from it and its running time.
        lessons = run.once("lessons", lambda: _lessons_from(teacher, problem, run, usual, work))
        race = Halving(space, run, usual, teacher, lessons, cost_weight)
        shape = race.winner(entrants, work)
        record |= {"teacher": parts, "finalists": () if run.fallbacks else race.finalists(shape)}

    # 3. The winner learns from the teacher, targets and outliers. Its depth posterior prunes it.
    winner = _suited(usual, shape, space, teacher)
    loss = joint.exposed(winner.schedule.loss, outliers, design.outlier_weight)
    winner = replace(winner, schedule=replace(winner.schedule, loss=loss))
    return dun.pruned(replace(train_final(problem, run, winner, design.draws), record=record), rule)


@dataclass
class Halving:
    """Successive halving (Jamieson and Talwalkar, 2016), in a heat and a final.

    Size shows its worth only after hundreds of steps, which only small networks can afford. So the
    heat compares entrants of one size, and the final the smallest sizes, whose trend goes on.
    """

    space: ImageSpace
    run: Run
    usual: Candidate
    teacher: Teaching
    lessons: Lessons
    cost_weight: float
    divergences: dict[Architecture, float] = field(default_factory=dict)  # in its last round
    nlls: dict[Architecture, float] = field(default_factory=dict)  # expected of a full training

    def winner(self, entrants: Sequence[Architecture], work: float) -> Architecture:
        space = self.space
        heat = self._round(dict.fromkeys(entrants), work, "heat")
        self._judge({shape: outcome.nll for shape, outcome in heat.items()})
        best_of = {space.level(s): s for s in sorted(entrants, key=self.loss, reverse=True)}
        behind = {s: self.nlls[s] - self.nlls[best_of[space.level(s)]] for s in entrants}

        sizes = sorted(best_of.values(), key=space.cost)
        if len(sizes) > 1:
            final = self._round({s: heat[s] for s in sizes[:_FINALISTS]}, 2 * work, "final")
            self._judge(self._with_trend([outcome.nll for outcome in final.values()], sizes))
            self.nlls = {s: self.nlls[best_of[space.level(s)]] + behind[s] for s in entrants}
        return min(sizes, key=self.loss)

    def loss(self, shape: Architecture) -> float:
        return self.nlls[shape] + self.cost_weight * math.log(self.space.cost(shape))

    def finalists(self, chosen: Architecture) -> tuple[Finalist, ...]:
        """Every entrant, with the chosen one first."""
        problem, budget = self.space.problem, self.run.budget
        sizes = (problem.images.shape, problem.likelihood.n_outputs, self.space.draws)
        return tuple(
            Finalist(
                self.nlls[shape],
                multiply_adds(shape, *sizes),
                budget.expected_ms(shape) if budget else None,
                shape.summary(),
                self.divergences[shape],
            )
            for shape in sorted(self.nlls, key=lambda shape: (shape != chosen, self.loss(shape)))
        )

    def _round(
        self, entrants: Mapping[Architecture, Outcome | None], work: float, name: str
    ) -> dict[Architecture, Outcome]:
        """Each takes as many more steps."""
        steps = math.ceil(work / sum(map(self.space.cost, entrants)))
        parts = {
            f"student {i} of the {name}": partial(
                _distilled, self._candidate(shape, before, steps), self.lessons
            )
            for i, (shape, before) in enumerate(entrants.items(), start=1)
        }
        results = run_each(self.space.problem, self.run, parts, _ROUND_TIME_SHARE)
        outcomes = dict(zip(entrants, results, strict=True))
        self.divergences |= {shape: outcome.nll for shape, outcome in outcomes.items()}
        return outcomes

    def _with_trend(
        self, divergences: Sequence[float], sizes: Sequence[Architecture]
    ) -> dict[Architecture, float]:
        """Those of the first sizes, continued to the others as a power of the cost."""
        x, n = np.log([self.space.cost(shape) for shape in sizes]), len(divergences)
        exponent = np.polyfit(x[:n], np.log(np.maximum(divergences, 1e-9)), 1)[0]
        further = divergences[-1] * np.exp(exponent * (x[n:] - x[n - 1]))
        return dict(zip(sizes, [*divergences, *further.tolist()], strict=True))

    def _judge(self, divergences: dict[Architecture, float]) -> None:
        """An entrant's NLL is now about the teacher's plus its divergence.

        Training will bring the best one to the teacher's. The NLL of classes falls towards zero,
        so the others fall in proportion; that of a number has no floor, and they fall as far.
        """
        nll, least = self.teacher.nll, min(divergences.values())
        has_floor = self.space.problem.strata is not None
        shrinkage, scale = (nll / (nll + least + 1e-9), nll) if has_floor else (1.0, 1.0)
        for shape, own in divergences.items():
            cut_short = -_LEARNING_EXPONENT * math.log(_step_share(shape, self.space) / _MOST_STEPS)
            self.nlls[shape] = nll + shrinkage * (own - least) + scale * cut_short

    def _candidate(self, shape: Architecture, before: Outcome | None, steps: int) -> Candidate:
        fresh = Candidate(shape, replace(self.usual.schedule, steps=steps))
        return replace(fresh, build=partial(restored, outcome=before)) if before else fresh


def _suited(
    usual: Candidate, shape: Architecture, space: ImageSpace, teacher: Teaching | None
) -> Candidate:
    """The template's training, for a network of another size."""
    problem, schedule = space.problem, usual.schedule
    # One with too few weights to memorise the rows needs less restraint.
    weights = stored_weights(shape, problem.images.shape, problem.likelihood.n_outputs, 1) / 2
    capacity = weights / (_WEIGHTS_TO_MEMORISE * len(problem.training))
    restraint = min(max(capacity, _LEAST_RESTRAINT), 1.0)
    loss = replace(schedule.loss, augmented_share=restraint, teacher=teacher)
    schedule = replace(schedule, loss=loss, weight_decay=restraint * schedule.weight_decay)
    suited = replace(usual, architecture=shape, schedule=schedule)
    return (
        suited
        if problem.settings.is_given("epochs")
        else suited.shortened(_step_share(shape, space))
    )


def _step_share(shape: Architecture, space: ImageSpace) -> float:
    """A dear winner takes fewer steps, which bounds the time of a fit."""
    is_bounded = not space.problem.settings.is_given("epochs")
    return min(_MOST_WORK / space.cost(shape), _MOST_STEPS) if is_bounded else _MOST_STEPS


def _affordable(space: ImageSpace, work: float, run: Run) -> list[Architecture]:
    """The entrants within any latency budget, as far as a round's work gives each enough steps."""
    shapes, chosen = space.entrants(), list[Architecture]()
    for shape in dict.fromkeys(map(run.budget.largest_allowed, shapes) if run.budget else shapes):
        if not chosen or _FEWEST_STEPS * sum(map(space.cost, [*chosen, shape])) <= work:
            chosen.append(shape)
    return chosen


def _train_teacher(
    problem: ImageProblem, run: Run, usual: Candidate
) -> tuple[Teaching, tuple[TeacherPart, ...]]:
    count, share = _TEACHERS.get(problem.options.effort, _USUAL_TEACHER)
    members = {f"teacher {i + 1}": usual.shortened(share) for i in range(count)}
    trained = train_each(problem, run, members, _TEACHER_TIME_SHARE)
    outcomes = dict(zip(members, trained, strict=True))
    networks = [
        restored(problem, usual.architecture, run.generator(name), outcome).eval()
        for name, outcome in outcomes.items()
    ]
    # An ensemble is better than its members, and goes on teaching a student that is as good.
    nll = trained[0].nll if count == 1 else _validation_nll(Teaching(networks, 0.0), problem)
    parts = (TeacherPart(name, outcome.nll, 1 / count) for name, outcome in outcomes.items())
    # A taught student nears its teacher and seldom passes it, so a brief teacher must leave early.
    return Teaching(networks, nll, until=count * share), tuple(parts)


def _validation_nll(teacher: Teaching, problem: ImageProblem) -> float:
    rows = problem.validation
    total = sum(
        float(problem.likelihood.log_prob(teacher(chunk.inputs), chunk.targets) @ chunk.weights[0])
        for chunk in map(rows.take, torch.arange(len(rows)).split(_CHUNK))
    )
    return -total / float(rows.weights.sum())


def _lessons_from(
    teacher: Teaching, problem: ImageProblem, run: Run, usual: Candidate, work: float
) -> Lessons:
    """Augmented training images, labelled once for all the entrants."""
    rows, generator, size = problem.training, run.generator("lessons"), problem.batch_size // 2
    count = min(_MOST_LESSONS, round(work * size), _MOST_BYTES // math.prod(problem.images.shape))
    images, outputs = [], []
    for chunk in torch.randint(len(rows), (max(count, size),), generator=generator).split(_CHUNK):
        batch = usual.schedule.loss.augmentation(rows.inputs.take(chunk), generator)
        images.append(as_images(ImageTensors(*batch)).load())
        outputs.append(teacher(batch))
    labels = torch.cat(outputs)[None]
    inputs, judged = ImageStore(EncodedImages(np.concatenate(images))), labels.shape[1] // 4
    return Lessons(
        inputs, labels, torch.ones(labels.shape[:2]), min(judged, _LESSONS_TO_JUDGE), size
    )


def _distilled(
    candidate: Candidate, lessons: Lessons, problem: Problem, run: Run, name: str, time_share: float
) -> Outcome:
    """Its `nll` is the divergence."""
    schedule = candidate.schedule

    def make(slowdown: float, generator: torch.Generator) -> Distillation:
        network = candidate.build(problem, candidate.architecture, generator)
        slowed = replace(schedule, learning_rate=slowdown * schedule.learning_rate)
        # The entrants of a round see the same batches, so that only their shapes differ.
        batches = run.generator(f"batches of {schedule.steps} steps")
        return Distillation(network, lessons, optimisers_for(network, slowed), batches)

    stage = run.stage(name, make, schedule.steps, time_share)
    weights = {name: tensor.cpu().numpy() for name, tensor in stage.network.state_dict().items()}
    return Outcome(weights, stage.divergence(), math.inf)
