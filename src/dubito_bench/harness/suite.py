"""What a suite is: independent runs, and what to make of their results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dubito_bench.harness.results import Results

Schedule: TypeAlias = Literal["reduced", "paper"]
SCHEDULES: tuple[Schedule, ...] = ("reduced", "paper")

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


@dataclass(frozen=True, kw_only=True)
class Suite:
    """A module's `SUITE`, named in `dubito_bench.registry`.

    Attributes:
        title: The heading of its section on the figures page.
        runs: All the runs of a schedule.
        report: Markdown from the results so far, with headings from `###` down.
        plots: Figures by file name, from the results so far.
        claims: What the papers say of these experiments.
        remarks: On the committed results. Only the figures page has them.
    """

    title: str
    runs: Callable[[Schedule], Iterable[Run]]
    report: Callable[["Results"], str]
    plots: Mapping[str, Callable[["Results"], "Figure"]] = field(default_factory=dict)
    claims: Sequence[Claim] = ()
    remarks: str = ""
