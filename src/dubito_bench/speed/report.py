"""The `speed` suite's section of the figures page."""

from collections.abc import Callable, Iterator
from functools import partial

from dubito_bench.cifar10 import SHORT_EPOCHS
from dubito_bench.harness.markdown import NOT_RUN, cell, means, paragraphs, table
from dubito_bench.harness.results import NotRun, Results
from dubito_bench.speed.fitting import PROFILE_PARTS
from dubito_bench.speed.runs import BATCHES, BUDGETED, PACED, WIDER

_SPEED_UPS = {"mnist": 20, "cifar10": 9}
_ACCURACY_GAPS = {"mnist": 0.002, "cifar10": 0.02}
_SCORES = ("accuracy", "nll", "auroc", "entropy_auroc")
_BUDGET_CASES = tuple(map("-".join, BUDGETED))
_CONTENDERS = {
    "assess": ("auto", "`assess`"),
    "proba": ("auto", "`predict_proba`"),
    "grouped": ("ensemble", "as one grouped graph"),
    "separate": ("ensemble", "as ten graphs"),
    "eager": ("ensemble", "in eager PyTorch"),
}

_METHOD = """
Contenders take turns in one process, with the same threads (one, unless `--workers 0`), and a ratio
is taken within each round. A time is the median, with its quartiles in brackets.
"""
_ENSEMBLE = """
The ensemble is ten networks of the paper's template, each with the optimiser, augmentation and
calibration of `auto`. On MNIST a member takes half as many steps as `auto`, which is about the same
arithmetic. A speed-up is the time of the ensemble's probabilities alone, in the faster of its two
forms in ONNX Runtime, over that of `auto`. AUROC is against the foreign set, of `novelty_score` and
of entropy; the aim takes the ensemble's better one.
"""
_SHORT = f"""
**On CIFAR-10 both sides trained for only {SHORT_EPOCHS} epochs**, since the default ensemble
would take about seven hours of a core. The search keeps to the same band of cost, but pruning and
the gap in quality may differ at the default schedule, which `--schedule paper` runs. The later
tables time the default `auto`.
"""
_ABOUT_WIDER = """
Speed can be traded for accuracy. Below, `auto` has `Config(widths=(1.3,), outlier_weight=0.02)`.
"""
_DISTILLED = """
The student has the `quick` effort, as has the `auto` beside it. Its teacher is the ensemble above.
"""
_OVERHEAD = """
Milliseconds. `bare` reads the rows and runs one draw at one depth. `graph` adds the other draws and
depths and the features, `predict` their mixture, and `assess` novelty, decisions and the DataFrame.
"""
_PACE = """
Milliseconds of processor time for a step in the final training of `auto`'s template, validation
included. `same` is a bare loop with our loss, augmentation and optimisers, so it shows what the
fit's machinery costs. `least` has only cross-entropy and AdamW. A ratio is of steps a second.
"""
_BUDGET = """
Milliseconds for `assess` on one real row, after a short fit on 1,000 rows. Each budget lies half
way, on a log scale, between the least possible and the template, but not below what a refusal
would advise. Where the template is already within it, the case is easy. A refusal counts as a miss.
NLL is on the fit's held-out rows. One row's time can vary twofold on a virtual machine, even with
the other cores idle, and most of it is a fixed cost that no smaller network avoids.
"""


def report(results: Results) -> str:
    return paragraphs(
        _METHOD,
        table(["Figure", "Aim", "Outcome", "Here"], _aims(results), text_columns=3),
        "### Against a deep ensemble",
        _ENSEMBLE,
        _SHORT if results.schedule == "reduced" else "",
        *(_against_ensemble(results, name) for name in BATCHES),
        *(
            (_ABOUT_WIDER, _against_ensemble(results, WIDER))
            if results.schedule == "reduced"
            else ()
        ),
        "### Static int8, and distilling",
        _compression(results),
        "### Against CatBoost, on adult",
        _against_catboost(results.where(part="catboost")),
        "### `assess` over the bare network",
        _overheads(results.where(part="overhead")),
        "### Training",
        _PACE,
        means(
            results.where(part="pace").by("case", PACED),
            ("ours_ms", "same_ms", "least_ms", "same_ratio", "least_ratio"),
            2,
        ),
        "Where a step's time goes, by PyTorch's profiler, whose own work swells `python`:",
        means(results.where(part="pace").by("case", PACED), PROFILE_PARTS, 2),
        "### Under `max_latency_ms`",
        _BUDGET,
        _budgets(results),
    )


def _aims(results: Results) -> Iterator[list[str]]:
    def of(part: str, case: str, figure: str) -> Callable[[], float]:
        return lambda: results.mean(figure, part=part, case=case)

    for name, batch in BATCHES.items():
        yield from _ensemble_aims(results.where(part="ensemble", case=name), name)
        overhead = of("overhead", f"{name}-{batch}", "ratio")
        yield _aim(f"{name}: `assess` over the bare network, batch {batch}", overhead, most=1.2)
    for size, rows in (("one", "one row"), ("all", "all test rows")):
        over_catboost = of("catboost", "adult", f"{size}_ratio")
        yield _aim(f"adult: `predict_proba` over CatBoost's, {rows}", over_catboost, most=1)
    process = of("process", "adult", "ratio")
    yield _aim(
        "`dubito predict` on ten rows over importing pandas and onnxruntime", process, most=1.6
    )
    for name in PACED:
        pace = of("pace", name, "same_ratio")
        yield _aim(f"{name}: training steps a second over a bare loop's", pace, least=0.9)

    def within_budget() -> float:
        return sum(results.mean("is_within", part="budget", case=case) for case in _BUDGET_CASES)

    yield _aim(f"Fits within `max_latency_ms`, of {len(BUDGETED)}", within_budget, least=9)


def _ensemble_aims(results: Results, name: str) -> Iterator[list[str]]:
    mean, batch = results.mean, BATCHES[name]
    is_short = (name, results.schedule) == ("cifar10", "reduced")
    title = f"{name}, {SHORT_EPOCHS} epochs" if is_short else name
    for way in ("proba", "assess"):
        yield _aim(
            f"{title}: speed-up of {_CONTENDERS[way][1]} over the ensemble, batch {batch}",
            partial(mean, f"{way}_{batch}_ratio"),
            least=_SPEED_UPS[name],
        )
    yield _aim(
        f"{title}: accuracy behind the ensemble's",
        lambda: round(mean("ensemble_accuracy") - mean("auto_accuracy"), 6),
        most=_ACCURACY_GAPS[name],
    )
    if name == "mnist":
        yield _aim(
            f"{name}: NLL over the ensemble's",
            lambda: mean("auto_nll") / mean("ensemble_nll"),
            most=1.15,
        )
        yield _aim(
            f"{name}: AUROC ahead of the ensemble's",
            lambda: (
                mean("auto_auroc") - max(mean("ensemble_auroc"), mean("ensemble_entropy_auroc"))
            ),
            least=0,
        )


def _aim(
    name: str, measure: Callable[[], float], least: float | None = None, most: float | None = None
) -> list[str]:
    bar = f"at most {most:g}" if least is None else f"at least {least:g}"
    try:
        value = measure()
    except NotRun:
        return [name, bar, NOT_RUN, NOT_RUN]
    is_met = (least is None or value >= least) and (most is None or value <= most)
    return [name, bar, "met" if is_met else "**missed**", f"{value:.3g}"]


def _against_ensemble(results: Results, name: str) -> str:
    own, batches = results.where(part="ensemble", case=name), (1, BATCHES[name.partition("-")[0]])
    rows = [
        [
            f"{model}, {way}",
            *(_spread(own, f"{contender}_{batch}_ms") for batch in batches),
            *(cell(own, f"{model}_{score}", 4) for score in _SCORES),
        ]
        for contender, (model, way) in _CONTENDERS.items()
    ]
    speed_ups = [
        [f"speed-up of {_CONTENDERS[way][1]}"]
        + [_spread(own, f"{way}_{batch}_ratio") for batch in batches]
        + [""] * len(_SCORES)
        for way in ("assess", "proba")
    ]
    header = [name, *(f"ms, batch {n}" for n in batches), *(s.replace("_", " ") for s in _SCORES)]
    return table(header, [*rows, *speed_ups])


def _compression(results: Results) -> str:
    cases = [*(("int8", name) for name in BATCHES), ("distilled", "mnist")]
    rows = []
    for part, case in cases:
        own = results.where(part=part, case=case)
        scores = (
            f"{cell(own, f'changed_{s}', 4)} ({cell(own, f'usual_{s}', 4)})" for s in _SCORES[:3]
        )
        rows.append([f"{case}, {part}", _spread(own, "ratio") if part == "int8" else "", *scores])
    header = ["In brackets, `auto` as it is", "time over `auto`'s", *_SCORES[:3]]
    return paragraphs(table(header, rows), _DISTILLED)


def _against_catboost(results: Results) -> str:
    scores, usual = ("nll", "accuracy", "auroc"), results.where(case="adult")
    rows = (
        [
            name,
            *(_spread(own, f"{size}_{side}_ms") for size in ("one", "all")),
            *(cell(own, f"all_{side}_{score}", 4) for score in scores),
        ]
        for name, own, side in (
            ("`auto`", usual, "dubito"),
            ("`auto` with `members=1`", results.where(case="adult-lone"), "dubito"),
            ("CatBoost", usual, "catboost"),
        )
    )
    return paragraphs(
        table(["", "ms, one row", "ms, all test rows", *scores], rows),
        f"On all test rows, `auto` has read them after {cell(usual, 'all_encoding_ms', 0)} ms, and "
        f"has run its five networks after {cell(usual, 'all_graph_ms', 0)} ms.",
    )


def _overheads(results: Results) -> str:
    steps = ("bare", "graph", "predict", "assess")
    cases = sorted(record.labels["case"] for record in results.records)
    rows = (
        [
            case.replace("-", ", batch "),
            *(cell(own, f"{step}_ms", 2) for step in steps),
            _spread(own, "ratio"),
        ]
        for case, own in results.by("case", cases).items()
    )
    return paragraphs(_OVERHEAD, table(["", *steps, "ratio"], rows))


def _budgets(results: Results) -> str:
    before, after = ("template_ms", "least_ms", "budget_ms"), ("took_ms", "nll")
    rows = (
        [
            case,
            *(cell(own, figure, 2) for figure in before),
            *("refused" if own.has("refusal") else cell(own, figure, 2) for figure in after),
        ]
        for case, own in results.where(part="budget").by("case", _BUDGET_CASES).items()
    )
    return table(["", *(figure.replace("_", " ") for figure in (*before, *after))], rows)


def _spread(results: Results, figure: str) -> str:
    if not results.has(figure):
        return NOT_RUN
    median, lower, upper = (results.mean(figure + end) for end in ("", "_q1", "_q3"))
    return f"{median:.3g} ({lower:.3g} to {upper:.3g})"
