"""The runs of the `speed` suite."""

from collections.abc import Callable, Iterator
from typing import Any

from dubito_bench.cifar10 import SHORT_EPOCHS
from dubito_bench.harness.suite import Figures, Run, Schedule
from dubito_bench.public.images import FOREIGN
from dubito_bench.speed import compression, ensembles, fitting, tables

BATCHES = {"mnist": 128, "cifar10": 32}
PACED = ("mnist", "adult", "loan")
BUDGETED = (
    *(("cifar10", method) for method in ("auto", "nas", "dun", "ensemble", "bayes")),
    *(("mnist", method) for method in ("auto", "dropout")),
    *((table, "auto") for table in ("adult", "concrete", "loan")),
)

WIDER = "cifar10-wider"

_WIDER = {"widths": [1.3], "outlier_weight": 0.02}
_FIT_MINUTES = {"mnist": 55, "cifar10": 450}  # of the default `auto` and ensemble, unless kept
_SHORT_FIT_MINUTES = 85


def runs(schedule: Schedule) -> Iterator[Run]:
    for name, batch in BATCHES.items():
        is_short = (name, schedule) == ("cifar10", "reduced")
        config = {"epochs": SHORT_EPOCHS} if is_short else None
        both = [1, batch]
        duel = {"config": config, "batches": both}
        minutes = _SHORT_FIT_MINUTES if is_short else _FIT_MINUTES[name]
        yield _run("ensemble", name, ensembles.against_ensemble, minutes, **duel)
        if is_short:
            yield _run("ensemble", WIDER, ensembles.against_ensemble, 12, **duel, for_auto=_WIDER)
        yield _run("int8", name, compression.static_int8, 0.5, batch=batch)
        for size in both:
            yield _run("overhead", f"{name}-{size}", ensembles.overhead, 0.1, batch=size)
    yield _run("distilled", "mnist", compression.distilled, 7, effort="quick")
    yield _run("catboost", "adult", tables.against_catboost, 4)
    yield _run("catboost", "adult-lone", tables.against_catboost, 1, members=1)
    yield _run("process", "adult", tables.whole_process, 0.5)
    for size in (1, 128):
        yield _run("overhead", f"adult-{size}", tables.overhead, 0.1, batch=size)
    for name in PACED:
        effort = "quick" if name in BATCHES else "standard"
        yield _run("pace", name, fitting.training_pace, 1.5, effort=effort)
    for name, method in BUDGETED:
        yield _run("budget", f"{name}-{method}", fitting.within_budget, 0.5, method=method)


def _run(
    part: str, case: str, measure: Callable[..., Figures], minutes: float, **settings: Any
) -> Run:
    dataset = case.partition("-")[0]
    needs = (dataset, FOREIGN[dataset]) if dataset in FOREIGN else (dataset,)
    labels, settings = {"part": part, "case": case}, {"dataset": dataset, **settings}
    return Run(measure, labels, 0, settings, needs, minutes, alone=part != "distilled")
