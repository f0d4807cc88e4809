"""What a suite is: independent runs, a report of their results, and the claims they decide."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dubito_bench.results import Results

Schedule: TypeAlias = Literal["reduced", "paper"]
SCHEDULES: tuple[Schedule, ...] = ("reduced", "paper")
SEEDS = 3  # the fewest that decide a claim

# The methods that the suites compare. A new one needs runs, so it is not taken from the product.
CORE_METHODS = ("auto", "nas", "dun", "ensemble", "dropout", "bayes", "plain")
METHODS = (*CORE_METHODS, "laplace", "mimo")
WANG_METHODS = ("plain", "bayes", "dropout", "ensemble", "nas")  # the columns of their tables

Figures: TypeAlias = dict[str, Any]  # numbers, arrays of numbers, and text


@dataclass(frozen=True)
class Workspace:
    """The folders that a run reads and writes. On a cluster, every worker must see both."""

    data: Path  # the public sets
    work: Path  # fitted models and checkpoints


@dataclass(frozen=True)
class Run:
    """One task that any worker can do, in any order.

    Attributes:
        measure: Called as `measure(workspace, seed, **settings)`. It must pickle.
        labels: What tells this run from the suite's others, such as the table and the method.
        seed: The seed, and the number of the split where there are splits.
        settings: Values that JSON takes. A record with other settings does not finish this run.
        needs: The public sets that it reads.
        minutes: A rough cost on one core, for `--list`.
        alone: Whether it times something. Such runs come last, one at a time, on this machine.
        variable: Of the environment, without which this run is left out.
    """

    measure: Callable[..., Figures]
    labels: Mapping[str, str]
    seed: int = 0
    settings: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    minutes: float = 0.0
    alone: bool = False
    variable: str | None = None

    @property
    def name(self) -> str:
        """As in `yacht/auto/0`: the labels, then the seed."""
        return "/".join([*self.labels.values(), str(self.seed)])


class Verdict(NamedTuple):
    """Whether a claim held, or None if it is undecided, and the figures that say so."""

    held: bool | None
    evidence: str
    seeds: int  # that all its sides have


class Claim(NamedTuple):
    """Something that a paper says. `decide` raises `NotRun` if a result is missing."""

    source: str
    statement: str
    decide: Callable[["Results"], Verdict]
    cause: str = ""  # shown if it fails


@dataclass(frozen=True)
class Suite:
    """A module's `SUITE`, listed in `dubito_bench.suites`.

    Attributes:
        title: The heading of its section on the figures page.
        runs: All the runs of a schedule.
        report: Markdown from the results so far, with headings from `###` down.
        summary: The few of those figures that a user decides by, for the figures page.
        plots: Figures by file name, from the results so far.
        claims: What the papers say of these experiments.
    """

    title: str
    runs: Callable[[Schedule], Iterable[Run]]
    report: Callable[["Results"], str]
    summary: Callable[["Results"], str] | None = None
    plots: Mapping[str, Callable[["Results"], "Figure"]] = field(default_factory=dict)
    claims: Sequence[Claim] = ()


def prefixed(prefix: str, figures: Mapping[str, Any]) -> Figures:
    return {f"{prefix}_{name}": value for name, value in figures.items()}


def above_zero(margins: pd.Series, evidence: str = "") -> Verdict:
    """By two standard errors. The margins are by seed, and NaN where one side lacks that seed."""
    seeds, mean = int(margins.count()), float(margins.mean())
    is_clear = seeds >= SEEDS and abs(mean) > 2 * margins.std() / seeds**0.5
    return Verdict(mean > 0 if is_clear else None, evidence, seeds)


def together(verdicts: Iterable[Verdict], evidence: str, spare: int = 0) -> Verdict:
    """Whether all of them hold, but for `spare`."""
    held, _, seeds = zip(*verdicts, strict=True)
    is_held, is_failed = len(held) - held.count(True) <= spare, held.count(False) > spare
    is_clear = min(seeds) >= SEEDS and (is_held or is_failed)
    return Verdict(is_held if is_clear else None, evidence, min(seeds))


def among_best(
    scores: Mapping[str, pd.Series], contender: str, places: int = 1, *, lowest: bool = False
) -> Verdict:
    """Whether the contender is within the first `places`, from scores by seed."""
    sign, ours = -1 if lowest else 1, scores[contender]
    leads = (above_zero(sign * (ours - each)) for name, each in scores.items() if name != contender)
    in_order = dict(sorted(scores.items(), key=lambda item: -sign * item[1].mean()))
    return together(leads, listed(in_order), places - 1)


def leads(
    figure: str,
    label: str,
    contender: str,
    among: Sequence[str],
    places: int = 1,
    published: float | None = None,
    **where: str,
) -> Callable[["Results"], Verdict]:
    """Decides whether one value of a label has the highest figure, or is within `places`."""

    def decide(results: "Results") -> Verdict:
        scores = {v: results.by_seed(figure, **where, **{label: v}) for v in (contender, *among)}
        verdict, ours = among_best(scores, contender, places), scores[contender].mean()
        note = "" if published is None else f" [{contender} {published:g}]"
        if published is not None and published < ours and verdict.held is False:
            note += ": ours beats the published figure, and a stronger baseline beats ours"
        return verdict._replace(evidence=verdict.evidence + note)

    return decide


def all_of(parts: Mapping[str, Callable[["Results"], Verdict]]) -> Callable[["Results"], Verdict]:
    def decide(results: "Results") -> Verdict:
        verdicts = {name: part(results) for name, part in parts.items()}
        evidence = "; ".join(f"{name}: {verdict.evidence}" for name, verdict in verdicts.items())
        return together(verdicts.values(), evidence)

    return decide


def listed(scores: Mapping[str, pd.Series]) -> str:
    return ", ".join(f"{name} {score.mean():.4g}" for name, score in scores.items())
