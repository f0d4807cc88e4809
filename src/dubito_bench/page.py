"""A suite's results as Markdown and plots, and the page that holds those of every suite."""

import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from dubito.atomic import write_atomically
from dubito.report.style import house_style
from dubito_bench.report import NOT_RUN, paragraphs, table
from dubito_bench.results import NotRun, Results
from dubito_bench.suite import SCHEDULES, Claim, Schedule, Suite

_SCHEDULE_NAMES = {"reduced": "Reduced schedule", "paper": "Published schedule"}
_DOTS_PER_INCH = 80

_INTRODUCTION = """
# Figures

`dubito bench figures` writes this page from `results/`; do not edit it.
[Benchmarks](benchmarks.md) says how to run the suites. NLL is per row, in nats and the target's own
units; lower is better. A figure in [brackets] is the published one, and ± is the standard deviation
over seeds or splits. A `+` after a commit means that the code had changes that were not committed.
A figure is true of the commit that its section names. In the sections on toy problems,
classification tables, a backbone and cost, on UCI gap splits, and in the tables of overhead and of
latency budgets, `auto` on tables and on features is the papers' search, as with
`Config(controller="score")`. Only the section on the searches has `nas` with its race of three
finalists and its cap on the cost of draws.
"""
_ABOUT_CLAIMS = """
## The papers' claims

Wang is Wang, Zhao, Shumailov and Mullins (2022), and Antorán is the talk on Antorán, Allingham and
Hernández-Lobato (2020). Code decides each claim from the means below, by the rule in its row, with
no test of significance; a tie counts against the claim. The published schedule decides where it has
been run. A claim that fails at the reduced schedule may yet hold at the published one.
"""


def records_path(out: Path, name: str) -> Path:
    return out / f"{name}.jsonl"


def write_suite(out: Path, name: str, suite: Suite, schedule: Schedule) -> str:
    """Draw the plots that the results allow, and write the tables beside them. Returns those."""
    results = Results.read(records_path(out, name), schedule)
    for plot, draw in suite.plots.items():
        path, picture = _plot_path(out, name, schedule, plot), io.BytesIO()
        try:
            with house_style():
                draw(results).savefig(picture, format="png", dpi=_DOTS_PER_INCH)
        except NotRun:
            path.unlink(missing_ok=True)
            continue
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, picture.getvalue())
    text = paragraphs(f"## {suite.title}", _section(out, name, suite, results, out))
    write_atomically(out / f"{name}-{schedule}.md", f"{text}\n".encode())
    return text


def figures_page(out: Path, suites: Mapping[str, Suite], folder: Path) -> str:
    """The whole page, with links that work from `folder`."""
    claims, sections = [], []
    for name, suite in suites.items():
        reduced, paper = (Results.read(records_path(out, name), s) for s in SCHEDULES)
        claims += [
            [c.source, c.statement, *_verdict_cells(c, paper, reduced)] for c in suite.claims
        ]
        shown = [results for results in (paper, reduced) if results] or [reduced]
        sections += [f"## {suite.title}", *(_section(out, name, suite, r, folder) for r in shown)]
    claim_table = table(["Source", "Claim", "Here", "Evidence"], claims, text_columns=4)
    return paragraphs(_INTRODUCTION, _ABOUT_CLAIMS, claim_table, *sections) + "\n"


def _verdict_cells(claim: Claim, *preferred: Results) -> list[str]:
    for results in preferred:
        try:
            held, evidence = claim.decide(results)
        except NotRun:
            continue
        return ["held" if held else "**failed**", f"{evidence} ({results.schedule})"]
    return [NOT_RUN, ""]


def _section(out: Path, name: str, suite: Suite, results: Results, folder: Path) -> str:
    command = f"    dubito bench {name}" + " --schedule paper" * (results.schedule == "paper")
    if not results:
        return paragraphs(command, "Not run.")
    paths = {plot: _plot_path(out, name, results.schedule, plot) for plot in suite.plots}
    pictures = (
        f"![{plot}]({Path(os.path.relpath(path, folder)).as_posix()})"
        for plot, path in paths.items()
        if path.exists()
    )
    return paragraphs(
        command, " ".join(_provenance(suite, results)), suite.report(results), *pictures
    )


def _provenance(suite: Suite, results: Results) -> Iterator[str]:
    runs = list(suite.runs(results.schedule))
    finished = len(runs) - len(results.unfinished(runs))
    yield f"**{_SCHEDULE_NAMES[results.schedule]}**: {finished} of its {len(runs)} runs are done."
    if others := len(results) - finished:
        yield f"Records with other settings, shown until their runs are done: {others}."
    for hardware in sorted({record.hardware for record in results.records}):
        there = [record for record in results.records if record.hardware == hardware]
        commits = ", ".join(sorted({record.commit or "no commit" for record in there}))
        yield f"Measured on {hardware}: {len(there)}, at {commits}."


def _plot_path(out: Path, name: str, schedule: Schedule, plot: str) -> Path:
    return out / "plots" / f"{name}-{schedule}-{plot}.png"
