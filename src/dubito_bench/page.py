"""A page for each suite, with all its tables and plots, and the short page of their summaries."""

import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from dubito.atomic import write_atomically
from dubito.review.plots import house_style
from dubito_bench.report import NOT_RUN, paragraphs, table
from dubito_bench.results import NotRun, Results
from dubito_bench.suite import SCHEDULES, SEEDS, Claim, Schedule, Suite

_SCHEDULE_NAMES = {"reduced": "Reduced schedule", "paper": "Published schedule"}
_DOTS_PER_INCH = 80

_KEY = """
NLL is per row, in nats and the target's own units; lower is better. A figure in [brackets] is the
published one, unless a table says otherwise.
"""
_INTRODUCTION = """
# Figures

`dubito bench figures` writes this page from `results/`. Each section ends with its command and its
hardware, and [Benchmarks](benchmarks.md) says how to run it. NLL is per row, in nats, and lower is
better. *Delta certainty* is the drop in the mean top probability, from test rows to foreign ones.
No test row reaches a fit, but the defaults were chosen with these public sets in view.
All of dubito's figures are of this version. Most suites have done only their first seeds or splits,
as their counts of runs show.
"""
_ABOUT_CLAIMS = """
## The papers' claims

The claims are those of Wang et al. (2022), and of the talk on Antorán et al. (2020). A claim has
held or failed if its sides differ by two paired standard errors over three seeds. Otherwise it is
undecided. Each verdict links to its evidence, which has the published figure in brackets. Our
schedules are far shorter than the published ones, and have [our departures](methods.md#nas). Above
all, `nas` on images also trains against outliers, except in the claims of table 2 and figure 4.
"""


def records_path(out: Path, name: str) -> Path:
    return out / f"{name}.jsonl"


def write_suite(out: Path, name: str, suite: Suite, schedule: Schedule) -> str:
    """Draw the plots that the results allow, and write the tables beside them. Returns those."""
    results, pictures = Results.read(records_path(out, name), schedule), []
    for plot, draw in suite.plots.items():
        path, picture = out / "plots" / f"{name}-{schedule}-{plot}.png", io.BytesIO()
        try:
            with house_style():
                draw(results).savefig(picture, format="png", dpi=_DOTS_PER_INCH)
        except NotRun:
            path.unlink(missing_ok=True)
            continue
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, picture.getvalue())
        pictures.append(f"![{plot}](plots/{path.name})")
    text = paragraphs(suite_text(name, suite, results), *pictures)
    write_atomically(out / f"{name}-{schedule}.md", f"{text}\n".encode())
    return text


def suite_text(name: str, suite: Suite, results: Results) -> str:
    """All of a suite's tables, and its claims with their evidence."""
    head = paragraphs(f"## {suite.title}", " ".join(_provenance(name, suite, results)))
    if not results:
        return head
    claims = [[c.source, c.statement, *_decided(c, results)] for c in suite.claims]
    claim_table = table(["Source", "Claim", "Here", "Evidence"], claims, text_columns=4)
    of_claims = ("### Claims", claim_table) if claims else ()
    return paragraphs(head, _KEY, suite.report(results), *of_claims)


def figures_page(out: Path, suites: Mapping[str, Suite], folder: Path) -> str:
    """The reduced schedule's summaries and then every claim, with links that work from `folder`."""
    claims, sections, others = [], [], []
    for name, suite in suites.items():
        reduced, paper = (Results.read(records_path(out, name), s) for s in SCHEDULES)
        stem = Path(os.path.relpath(out / name, folder)).as_posix()
        claims += [[c.source, c.statement, _linked_verdict(c, stem, reduced)] for c in suite.claims]
        sources = [_source(name, suite, results, stem) for results in (reduced, paper) if results]
        if suite.summary and reduced:
            sections += [f"## {suite.title}", suite.summary(reduced), *sources]
        else:
            others += [f"- {suite.title}: {source}" for source in sources or [f"{NOT_RUN}."]]
    claim_table = table(["Source", "Claim", "Here"], claims, text_columns=3)
    rest = ("## Other results", "\n".join(others)) if others else ()
    return paragraphs(_INTRODUCTION, *sections, _ABOUT_CLAIMS, claim_table, *rest) + "\n"


def _source(name: str, suite: Suite, results: Results, stem: str) -> str:
    link = f"[All the tables]({stem}-{results.schedule}.md)."
    return " ".join([*_provenance(name, suite, results), link])


def _decided(claim: Claim, results: Results) -> tuple[str, str]:
    """The verdict in words, and its evidence."""
    try:
        held, evidence, seeds = claim.decide(results)
    except NotRun:
        return NOT_RUN, ""
    if held is None:
        return "undecided" + f": {seeds} of {SEEDS} seeds" * (seeds < SEEDS), evidence
    return "held" if held else "**failed**" + f": {claim.cause}" * bool(claim.cause), evidence


def _linked_verdict(claim: Claim, stem: str, results: Results) -> str:
    words, evidence = _decided(claim, results)
    return f"[{words}]({stem}-{results.schedule}.md#claims)" if evidence else words


def _provenance(name: str, suite: Suite, results: Results) -> Iterator[str]:
    yield f"`dubito bench {name}{' --schedule paper' * (results.schedule == 'paper')}`."
    if not results:
        yield "Not run."
        return
    runs = list(suite.runs(results.schedule))
    finished = len(runs) - len(results.unfinished(runs))
    schedule = _SCHEDULE_NAMES[results.schedule]
    yield f"{schedule}: {finished} of {len(runs)} runs, on {results.machines()}."
    if others := len(results) - finished:
        yield f"Records with other settings, shown until their runs are done: {others}."
