"""What a suite is: independent runs, a report of their results, and the claims they decide."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dubito_bench.results import Results

Schedule: TypeAlias = Literal["reduced", "paper"]
SCHEDULES: tuple[Schedule, ...] = ("reduced", "paper")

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
    """

    measure: Callable[..., Figures]
    labels: Mapping[str, str]
    seed: int = 0
    settings: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    minutes: float = 0.0
    alone: bool = False

    @property
    def name(self) -> str:
        """As in `yacht/auto/0`: the labels, then the seed."""
        return "/".join([*self.labels.values(), str(self.seed)])


class Verdict(NamedTuple):
    """Whether a claim held, and the figures that decided it."""

    held: bool
    evidence: str


class Claim(NamedTuple):
    """Something that a paper says. `decide` raises `NotRun` if a result is missing."""

    source: str
    statement: str
    decide: Callable[["Results"], Verdict]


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


def among_best(
    scores: Mapping[str, float], contender: str, places: int = 1, *, lowest: bool = False
) -> Verdict:
    """Whether the contender is within the first `places`. A tie counts against it."""
    sign = 1 if lowest else -1
    place = sum(sign * score <= sign * scores[contender] for score in scores.values())
    return Verdict(place <= places, listed(dict(sorted(scores.items(), key=lambda s: sign * s[1]))))


def leads(
    figure: str, label: str, contender: str, among: Sequence[str], places: int = 1, **where: str
) -> Callable[["Results"], Verdict]:
    """Decides whether one value of a label has the highest mean figure, or is within `places`."""
    values = (contender, *among)
    return lambda results: among_best(
        {value: results.mean(figure, **where, **{label: value}) for value in values},
        contender,
        places,
    )


def all_of(parts: Mapping[str, Callable[["Results"], Verdict]]) -> Callable[["Results"], Verdict]:
    def decide(results: "Results") -> Verdict:
        verdicts = {name: part(results) for name, part in parts.items()}
        evidence = "; ".join(f"{name}: {verdict.evidence}" for name, verdict in verdicts.items())
        return Verdict(all(verdict.held for verdict in verdicts.values()), evidence)

    return decide


def listed(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {score:.4g}" for name, score in scores.items())
