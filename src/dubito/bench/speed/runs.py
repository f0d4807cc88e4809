"""The runs of the `speed` suite."""

from collections.abc import Callable, Iterator

from dubito.bench.harness.suite import Figures, Run, Schedule
from dubito.bench.public.images import FOREIGN
from dubito.bench.speed import compression, ensembles, fitting, tables

BATCHES = {"mnist": 128, "cifar10": 32}
PACED = ("mnist", "adult", "loan")
BUDGETED = (
    *(("cifar10", method) for method in ("auto", "nas", "dun", "ensemble", "bayes")),
    *(("mnist", method) for method in ("auto", "dropout")),
    *((table, "auto") for table in ("adult", "concrete", "loan")),
)

_FIT_MINUTES = {"mnist": 45, "cifar10": 70}  # of both models, unless they are kept


def effort_for(dataset: str, schedule: Schedule) -> str:
    """Of `auto` and the ensemble alike. Ten ResNets take four hours at the standard effort."""
    return "quick" if (dataset, schedule) == ("cifar10", "reduced") else "standard"


def runs(schedule: Schedule) -> Iterator[Run]:
    def run(
        part: str, case: str, measure: Callable[..., Figures], minutes: float, **settings: object
    ) -> Run:
        dataset = str(settings.setdefault("dataset", case.partition("-")[0]))
        needs = (dataset, FOREIGN[dataset]) if dataset in FOREIGN else (dataset,)
        labels = {"part": part, "case": case}
        return Run(measure, labels, 0, settings, needs, minutes, alone=part != "distilled")

    for name, batch in BATCHES.items():
        effort, minutes = effort_for(name, schedule), _FIT_MINUTES[name]
        yield run(
            "ensemble", name, ensembles.against_ensemble, minutes, effort=effort, batches=[1, batch]
        )
        yield run("int8", name, compression.static_int8, 0.5, effort=effort, batch=batch)
        for size in (1, batch):
            yield run(
                "overhead", f"{name}-{size}", ensembles.overhead, 0.1, effort=effort, batch=size
            )
    yield run("distilled", "mnist", compression.distilled, 3, effort="quick")
    yield run("catboost", "adult", tables.against_catboost, 4)
    yield run("process", "adult", tables.whole_process, 0.5)
    for size in (1, 128):
        yield run("overhead", f"adult-{size}", tables.overhead, 0.1, batch=size)
    for name in PACED:
        effort = "quick" if name in BATCHES else "standard"
        yield run("pace", name, fitting.training_pace, 1.5, effort=effort)
    for name, method in BUDGETED:
        yield run("budget", f"{name}-{method}", fitting.within_budget, 0.5, method=method)
