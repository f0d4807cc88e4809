"""What the fit adds to a bare training loop, and whether it keeps to `max_latency_ms`."""

import math
import time
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from dubito.config import Config, FitOptions
from dubito.data.targets import Labels, Quantity
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.estimators import Classifier, Regressor
from dubito.fitting.devices import torch_settings
from dubito.fitting.latency import HEADROOM
from dubito.fitting.pipeline import make_trainer
from dubito.fitting.plan import Candidate
from dubito.fitting.problem import Problem
from dubito.fitting.recipes.methods import make_plan
from dubito.fitting.runner import Runner
from dubito.fitting.shrinking import ladder
from dubito.fitting.stopwatch import untrained_model
from dubito.fitting.trainer import Trainer
from dubito.fitting.training import optimisers_for
from dubito.nn.stack import Sampling
from dubito.progress import Silent
from dubito_bench.harness.suite import Figures, Workspace
from dubito_bench.public.images import FOREIGN, load_images
from dubito_bench.public.tables import UCI, load_split
from dubito_bench.timing import interleaved

PROFILE_PARTS = ("convolutions", "matrix_products", "other_operators", "python")

_STEPS_A_TURN = 20
_BUDGETED_ROWS, _BUDGETED_EPOCHS = 1_000, 3  # latency does not depend on how long it trained


def training_pace(workspace: Workspace, seed: int, dataset: str, effort: str) -> Figures:
    """Steps a second in the whole final training of `auto`'s template, over two bare loops.

    `same` has our loss and optimisers, and `least` only cross-entropy and AdamW. Ours adds the
    schedule, averaged weights and validation. The bare loops take turns inside our training.
    """
    data = TrainingSet.prepare(*_training_rows(workspace, dataset), target_type=Labels)
    with torch_settings(torch.device("cpu"), 1):
        plan = make_plan(FitOptions(effort=effort), data)
        turns, candidate = _Turns(), plan.candidates[0]
        trainer = make_trainer(plan, Problem.of(data, may_bend_target=False), Runner(seed, turns))
        turns.loops = {kind: _BareLoop(trainer, candidate, kind) for kind in ("same", "least")}
        began = time.process_time()
        trainer.train("training", candidate, 1.0)
        ours = time.process_time() - began - sum(map(sum, turns.seconds.values()))
        profile = _profile(turns.loops["same"])
    figures = {"steps": turns.steps, "ours_ms": 1000 * ours / turns.steps}
    for kind, seconds in turns.seconds.items():
        figures[f"{kind}_ms"] = 1000 * float(np.mean(seconds)) / _BareLoop.STEPS
        figures[f"{kind}_ratio"] = figures[f"{kind}_ms"] / figures["ours_ms"]
    return figures | profile


def within_budget(workspace: Workspace, seed: int, dataset: str, method: str) -> Figures:
    """A fit under a budget half way between the least possible and the template's latency."""
    X, y = (part[:_BUDGETED_ROWS] for part in _training_rows(workspace, dataset))
    kind, target = (Regressor, Quantity) if dataset in UCI else (Classifier, Labels)
    data = TrainingSet.prepare(X, y, target_type=target)
    plan = make_plan(FitOptions(method=method), data)
    problem = Problem.of(data, may_bend_target=False)
    top, *_, bottom = ladder(plan.candidates[0].architecture)
    most, least = (
        untrained_model(shape, plan.draws, problem).latency_ms() for shape in (top, bottom)
    )
    budget = max(math.sqrt(most * least), least / HEADROOM)  # what a refusal would advise
    figures: Figures = {"template_ms": most, "least_ms": least, "budget_ms": budget}

    settings: dict[str, Any] = {
        "config": Config(epochs=_BUDGETED_EPOCHS),
        "random_state": seed,
        "verbose": False,
    }
    try:
        model = kind(method=method, max_latency_ms=budget, **settings).fit(X, y)
    except InputError as refusal:
        return figures | {"is_within": 0, "refusal": str(refusal)}
    rows = cycle([X[i : i + 1].copy() for i in range(len(X))])
    took = interleaved({"row": lambda: model.assess(next(rows))}).milliseconds("row")
    outcome = {
        "is_within": int(took.median <= budget),
        "nll": model._current().held_out_scores["nll"],
    }
    return figures | took.figures("took_ms") | outcome


def _profile(loop: "_BareLoop") -> Figures:
    """Shares of a step. The profiler's own work falls under `python`, which it overstates."""
    with torch.profiler.profile() as profiler, torch.profiler.record_function("python"):
        loop()
    times = dict.fromkeys(PROFILE_PARTS, 0.0)
    for event in profiler.key_averages():
        times[_part_of_profile(event.key)] += event.self_cpu_time_total
    return {part: took / sum(times.values()) for part, took in times.items()}


def _part_of_profile(event: str) -> str:
    if not event.startswith("aten::"):
        return "python"
    if "conv" in event:
        return "convolutions"
    return "matrix_products" if event.endswith("mm") else "other_operators"


def _training_rows(workspace: Workspace, dataset: str) -> tuple[Any, Any]:
    if dataset in FOREIGN:
        return load_images(workspace.data, dataset, "train")
    split = load_split(workspace.data, dataset, 0)
    return split.X_train, split.y_train


class _BareLoop:
    """Batch, loss, backward and step, on a network of its own."""

    STEPS = 4

    def __init__(self, trainer: Trainer, candidate: Candidate, kind: str) -> None:
        self.rows, self.generator = trainer.examples[0], torch.Generator().manual_seed(0)
        self.schedule, self.kind = candidate.schedule, kind
        likelihood = trainer.problem.likelihood
        self.network = trainer.inputs.network(candidate.architecture, likelihood, self.generator)
        self.optimisers = (
            optimisers_for(self.network, self.schedule)
            if kind == "same"
            else [torch.optim.AdamW(self.network.parameters(), fused=True)]
        )

    def __call__(self) -> None:
        network, rows, generator = self.network, self.rows, self.generator
        for _ in range(self.STEPS):
            shape = (min(self.schedule.batch_size, len(rows)),)
            batch = rows.take(torch.randint(len(rows), shape, generator=generator))
            if self.kind == "same":
                loss = self.schedule.loss(
                    network, network.architecture, batch, len(rows), generator
                )
            else:
                logits = network(batch.inputs, Sampling(generator)).flatten(0, 2).permute(1, 2, 0)
                targets = batch.targets[:, None].expand(-1, logits.shape[2])
                loss = functional.cross_entropy(logits, targets)
            network.zero_grad()
            loss.backward()
            for optimiser in self.optimisers:
                optimiser.step()


class _Turns(Silent):
    """Hears of each step of a training, and now and then gives the bare loops a turn."""

    def __init__(self) -> None:
        self.loops: dict[str, _BareLoop] = {}
        self.seconds: dict[str, list[float]] = {}
        self.steps = 0

    def update(self, stage: str, done: float) -> None:
        self.steps += done < 1
        if self.steps % _STEPS_A_TURN == 1:
            for kind, loop in self.loops.items():
                began = time.process_time()
                loop()
                self.seconds.setdefault(kind, []).append(time.process_time() - began)
